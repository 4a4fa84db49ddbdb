"""The event log of a run, and how to get one."""

from streamschool.trace.model import Trace
from streamschool.trace.recording import record, recording

__all__ = ["Trace", "record", "recording"]
