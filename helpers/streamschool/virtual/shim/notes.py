"""Tell a recording, if there is one, where virtual GPUs ran something other than CUDA would."""

from streamschool.virtual.machine.machine import current_machine


def note_gap(what: str) -> None:
    """It could hide a finding."""
    if tracer := current_machine().tracer:
        tracer.log.unseen(what)


def note_remark(text: str) -> None:
    if tracer := current_machine().tracer:
        tracer.log.remark(text)
