"""The collectives that one rank issued during one call, read from PyTorch's flight recorder."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from streamschool.ranks.stacks import is_users

KEPT = 256  # the recorder's ring buffer; it is read whole after every call
PRIVATE_GROUP = "streamschool"

_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32"}
_DTYPES |= {"Short": "int16", "Char": "int8", "Byte": "uint8"}


class ProcessGroup(NamedTuple):
    name: str
    backend: str
    members: tuple[int, ...]


class Collective(NamedTuple):
    kind: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    site: str  # the user's line that called it

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


class Log(NamedTuple):
    groups: dict[ProcessGroup, dict[int, Collective]]  # by the group's running number
    complete: bool  # False if the ring buffer has dropped the call's first collectives


class LogReader:
    def __init__(
        self,
        records: Callable[[str], list[dict[str, Any]]],
        members: Callable[[], dict[str, tuple[int, ...]]],
    ) -> None:
        self.records, self.members = records, members
        self.backends = ["gloo"]
        self.next_record: dict[str, int] = {}

    def take(self) -> Log:
        """The collectives since the last `take`."""
        return self._read(self.next_record)

    def peek(self) -> Log:
        return self._read(dict(self.next_record))

    def _read(self, next_record: dict[str, int]) -> Log:
        groups: dict[ProcessGroup, dict[int, Collective]] = {}
        members, complete = self.members(), True
        for backend in self.backends:
            first = next_record.get(backend, 0)
            records = [record for record in self.records(backend) if record["record_id"] >= first]
            if records:
                complete &= records[0]["record_id"] == first
                next_record[backend] = records[-1]["record_id"] + 1
            for record in records:
                name, description = record["process_group"]
                if name in members and description != PRIVATE_GROUP and not record["is_p2p"]:
                    group = groups.setdefault(ProcessGroup(name, backend, members[name]), {})
                    group.setdefault(record["collective_seq_id"], _collective(record))
        return Log(groups, complete)


def _collective(record: dict[str, Any]) -> Collective:
    kind = record["profiling_name"].partition(":")[2].strip("_").replace("all_reduce_barrier", "barrier")
    frame = next((frame for frame in record.get("frames", ()) if is_users(frame["filename"])), None)
    site = f"{frame['filename'].rpartition('/')[2]}, line {frame['line']}" if frame else ""
    if kind == "barrier":
        return Collective(kind, (), (), site)
    dtypes = tuple(_DTYPES.get(name, name.lower()) for name in record["input_dtypes"])
    return Collective(kind, dtypes, tuple(map(tuple, record["input_sizes"])), site)
