"""Plumbing for the lesson on DDP's reducer: models, timed steps and profiles."""

from streamschool.course.ddp.outline import outline
from streamschool.course.ddp.profiles import profile_step
from streamschool.course.ddp.timing import Measurement, time_hooks
from streamschool.course.ddp.toy import Toy, is_average
from streamschool.course.ddp.workload import Workload

__all__ = ["Measurement", "Toy", "Workload", "is_average", "outline", "profile_step", "time_hooks"]
