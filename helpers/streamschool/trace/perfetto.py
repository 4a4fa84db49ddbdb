"""Export a trace as Trace Event JSON, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from streamschool.trace.model import Alloc, Free, Lane, Mark, Op, RecordStream, Step, Trace, Wait

Event = dict[str, Any]


def write_perfetto(trace: Trace, path: str | PathLike[str]) -> None:
    document = {
        "traceEvents": list(_events(trace)),
        "otherData": {"source": trace.label, "unseen": trace.unseen},
    }
    Path(path).write_text(json.dumps(document), encoding="utf-8")


def _events(trace: Trace) -> Iterator[Event]:
    """A process for each device and a thread for each lane, with an arrow from each mark to its waits."""
    lanes = trace.lanes
    devices = dict.fromkeys([*(lane.device for lane in lanes), *(sample.device for sample in trace.memory)])
    pids = {device: number for number, device in enumerate(devices, 1)}
    tracks: dict[Lane, Event] = {
        lane: {"pid": pids[lane.device], "tid": number} for number, lane in enumerate(lanes, len(pids) + 1)
    }
    for device, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{device}, {trace.label}"}}
    for lane, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": lane.name}}
    for number, step in enumerate(trace.steps):
        (start, end), source = _microseconds(step), step.source
        details = {"source": f"{source.file}:{source.line}", "code": source.text} if source else {}
        track = tracks[step.lane if isinstance(step, (Op, Mark, Wait)) else step.host]
        duration = round(end - start, 3)
        yield {
            "ph": "X",
            "name": _name(step),
            "cat": type(step).__name__,
            "ts": start,
            "dur": duration,
            **track,
            "args": details,
        }
        if isinstance(step, Wait) and step.mark.lane in tracks:
            arrow = {"name": step.via, "cat": "Wait", "id": number}
            yield {"ph": "s", **arrow, "ts": _microseconds(step.mark)[1], **tracks[step.mark.lane]}
            yield {"ph": "f", "bp": "e", **arrow, "ts": end, **track}
    for time, device, allocated, pending, reserved in trace.memory:
        sizes = {"allocated": allocated, "pending": pending, "reserved": reserved}
        yield {"ph": "C", "name": "bytes", "ts": round(time * 1e6, 3), "pid": pids[device], "args": sizes}


def _microseconds(step: Step) -> tuple[float, float]:
    start = step.issued if step.start is None else step.start
    return round(start * 1e6, 3), round((start if step.end is None else step.end) * 1e6, 3)


def _name(step: Step) -> str:
    match step:
        case Op():
            return step.name
        case Wait():
            return f"{step.via}: waits for {step.mark.lane.name}"
        case Mark():
            return step.via
        case Alloc():
            return f"allocate {step.nbytes:,} bytes on {step.lane.name}"
        case RecordStream():
            return f"record_stream({step.lane.name})"
        case Free():
            return f"free {step.block.nbytes:,} bytes"
    raise TypeError(f"unknown step {step!r}")
