"""The new NCCL doesn't record the end of a batch of messages. Work out which batches can't have ended."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

from streamschool.evidence.calls import BUFFERED_BYTES, Call, Channel, Pairing
from streamschool.evidence.hung.record import State
from streamschool.evidence.waits import Row

States = Mapping[Channel, Mapping[int, bytearray]]
Ended = Mapping[Channel, dict[int, int]]
_ITEM_BYTES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2}


def is_buffered(call: Call) -> bool:
    return call.kind == "send" and call.elements * _ITEM_BYTES.get("".join(call.dtypes), 1) <= BUFFERED_BYTES


def reopen_batches(pairing: Pairing, states: States, ended: Ended) -> None:
    """`ended` counts each batch whose partners were issued. Take back those whose partners never began."""
    first_open, queues = unsure(pairing, states, ended)

    def has_begun(rank: int, channel: Channel, row: int) -> bool:
        places, queue = pairing.places[channel][rank], queues.get((rank, channel.group.name))
        if row >= len(places):
            return False
        front = min(first_open[rank], queue[0][0] if queue else math.inf)
        return places[row] <= front or states[channel][rank][row] in (State.STARTED, State.FINISHED)

    def can_end(rank: int, channel: Channel, row: int) -> bool:
        needed = [rank] if is_buffered(pairing.columns[channel][rank][row]) else ended[channel]
        return all(has_begun(one, channel, row) for one in needed)

    moved = True
    while moved:
        moved = False
        for (rank, _), queue in queues.items():
            while queue and can_end(rank, *queue[0][1]):
                queue.popleft()
                moved = True
    for (rank, _), queue in queues.items():
        for _, (channel, row) in queue:
            if not can_end(rank, channel, row):
                ended[channel][rank] = min(ended[channel][rank], row)


def unsure(
    pairing: Pairing, states: States, ended: Ended
) -> tuple[dict[int, float], dict[tuple[int, str], deque[tuple[int, Row]]]]:
    """Each rank's first place that has not ended; and by group, its messages since its last finished call."""
    first_open: dict[int, float] = defaultdict(lambda: math.inf)
    last_finished: dict[int, int] = defaultdict(lambda: -1)
    messages: dict[tuple[int, str], list[tuple[int, Row]]] = defaultdict(list)
    for channel, counts in ended.items():
        for rank, count in counts.items() if channel.group.backend == "nccl" else ():
            places, finished = pairing.places[channel][rank], states[channel][rank].rfind(State.FINISHED)
            if count < len(places):
                first_open[rank] = min(first_open[rank], places[count])
            if finished >= 0:
                last_finished[rank] = max(last_finished[rank], places[finished])
            if channel.tag is not None:
                received = states[channel].get(channel.members[1], b"").rfind(State.FINISHED)
                rows = range(max(finished, received) + 1, count)
                messages[rank, channel.group.name] += [(places[row], (channel, row)) for row in rows]
    return first_open, {
        key: deque(sorted((one for one in mine if one[0] > last_finished[key[0]]), key=lambda one: one[0]))
        for key, mine in messages.items()
    }
