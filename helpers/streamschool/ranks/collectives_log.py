"""The collectives that one rank issued during one call, read from PyTorch's flight recorder."""

import math
from typing import Any, NamedTuple

from streamschool.ranks.stacks import is_users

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
    site: tuple[str, ...]  # the user's lines that led to it, innermost first; a wrapper's line is not enough

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))


class Log(NamedTuple):
    groups: dict[ProcessGroup, dict[int, Collective]]  # by the group's running number
    complete: bool  # False if the ring buffer has dropped the call's first collectives


class LogReader:
    def __init__(self) -> None:
        self.backends = ["gloo"]
        self.first_record: dict[str, int] = {}  # of the running call
        self.next_record: dict[str, int] = {}

    def start_call(self) -> None:
        self.first_record = dict(self.next_record)

    def read(self, with_sites: bool) -> Log:
        from streamschool.internals.flight_recorder import flight_records, group_members

        groups: dict[ProcessGroup, dict[int, Collective]] = {}
        members, complete = group_members(), True
        for backend in self.backends:
            first = self.first_record.get(backend, 0)
            records = [
                record for record in flight_records(backend, with_sites) if record["record_id"] >= first
            ]
            if records:
                complete &= records[0]["record_id"] == first
                self.next_record[backend] = records[-1]["record_id"] + 1
            for record in records:
                name, description = record["process_group"]
                if name in members and description != PRIVATE_GROUP and not record["is_p2p"]:
                    group = groups.setdefault(ProcessGroup(name, backend, members[name]), {})
                    group.setdefault(record["collective_seq_id"], _collective(record))
        return Log(groups, complete)


def _collective(record: dict[str, Any]) -> Collective:
    kind = record["profiling_name"].partition(":")[2].strip("_").replace("all_reduce_barrier", "barrier")
    frames = [frame for frame in record.get("frames", ()) if is_users(frame["filename"])]
    site = tuple(f"{f['name']} ({f['filename'].rpartition('/')[2]}, line {f['line']})" for f in frames)
    if kind == "barrier":
        return Collective(kind, (), (), site)
    dtypes = tuple(_DTYPES.get(name, name.lower()) for name in record["input_dtypes"])
    return Collective(kind, dtypes, tuple(map(tuple, record["input_sizes"])), site)
