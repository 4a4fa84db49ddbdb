"""Gather many tensors at once, and time collectives fairly."""

from streamschool.collectives.gather import all_gather_many
from streamschool.collectives.timing import Timing, time_methods
from streamschool.collectives.workload import Workload
from streamschool.internals.gather import all_gather_single

__all__ = ["Timing", "Workload", "all_gather_many", "all_gather_single", "time_methods"]
