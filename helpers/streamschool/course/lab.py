"""`streamschool lab`: JupyterLab on the lessons."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from streamschool.course import catalogue

DEFAULT_FOLDER = Path("streamschool-lessons")


def copy_lessons(folder: Path) -> None:
    """Copy the lessons that `folder` lacks. One that is there may hold a reader's work, and stays."""
    folder.mkdir(parents=True, exist_ok=True)
    for entry in catalogue.lessons():
        if not os.path.lexists(folder / entry.path.name):
            (folder / entry.path.name).write_bytes(entry.path.read_bytes())


def lab(folder: Path | None, jupyter_options: list[str]) -> NoReturn:
    """Become JupyterLab, with its own defaults for the token and the address."""
    folder = folder or (DEFAULT_FOLDER if catalogue.FROM_WHEEL else catalogue.NOTEBOOKS)
    copy_lessons(folder)
    print(f"The lessons are in {folder.resolve()}", flush=True)
    options = [
        f"--ServerApp.root_dir={folder.resolve()}",
        "--ServerApp.kernel_spec_manager_class=streamschool.course.kernel.OwnKernelSpecs",
    ]
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *jupyter_options])
