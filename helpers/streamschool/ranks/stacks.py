"""Turn what faulthandler writes, even from a rank stuck in native code, into a readable stack."""

import linecache
import re
import signal
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from streamschool.cells import shorten_paths

STACK_SIGNAL = signal.SIGUSR2

_OURS = str(Path(__file__).parent)
_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib"), "<frozen", "<string>")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and "-packages/" not in filename


def format_stack(dump: str, sources: Mapping[str, list[str]]) -> str:
    """The main thread's frames, and those of other threads that are in the user's code."""
    threads = [_FRAME.findall(block)[::-1] for block in re.split(r"^(?:Current t|T)hread ", dump, flags=re.M)]
    lines = []
    for frames in reversed(threads):
        ours = [index for index, (file, _, name) in enumerate(frames) if file.startswith(_OURS)]
        is_main = any(frames[index][2] == "become_rank" for index in ours)
        if is_main:
            serving = max(index for index in ours if frames[index][2] in ("become_rank", "main", "serve"))
            frames = [frame for frame in frames[serving:] if not frame[0].startswith(_OURS)]
        elif any(is_users(file) for file, _, _ in frames):
            lines.append("  and another thread:")
        else:
            continue
        for file, number, name in frames:
            if not file.endswith("c10d_logger.py"):  # a decorator on every collective
                source = sources.get(file) or linecache.getlines(file)
                lines.append(f'  File "{file}", line {number}, in {name}')
                lines += [f"    {line.strip()}" for line in source[int(number) - 1 : int(number)]]
    return shorten_paths("\n".join(lines))
