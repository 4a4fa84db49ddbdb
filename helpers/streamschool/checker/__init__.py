"""Ordering and lifetime analysis of a trace."""

from streamschool.checker.analysis import analyse, check
from streamschool.checker.findings import Finding
from streamschool.checker.report import Report
from streamschool.checker.script import check_script

__all__ = ["Finding", "Report", "analyse", "check", "check_script"]
