"""This process's place in a torchrun, Open MPI or Slurm job."""

import os
from typing import NamedTuple


class Job(NamedTuple):
    launcher: str
    rank: int
    world_size: int
    local_rank: int


# For each launcher: a variable that only its processes have, then rank, world size and rank on the node.
# torchrun and mpirun come first because they may themselves run inside a Slurm step.
_VARIABLES = {
    "torchrun": ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "mpirun": (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}


def current_job() -> Job | None:
    """The enclosing job, if it has more than one process."""
    for launcher, (sign, *names) in _VARIABLES.items():
        if sign in os.environ:
            job = Job(launcher, *(int(os.environ[name]) for name in names))
            return job if job.world_size > 1 else None
    return None
