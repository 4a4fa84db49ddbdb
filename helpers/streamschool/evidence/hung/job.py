"""All ranks' records, lined up as one `Pairing`, although each buffer has wrapped at a point of its own."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from streamschool.evidence.calls import ANY_SOURCE, UNRECORDED, Channel, Pairing
from streamschool.evidence.hung.batches import reopen_batches
from streamschool.evidence.hung.groups import Roster, ids_of, rosters, world_of
from streamschool.evidence.hung.messages import line_up
from streamschool.evidence.hung.record import Key, Record, State, Track
from streamschool.evidence.waits import Row, Stuck, Waits

ONE_SIDED = ("broadcast", "reduce", "gather", "scatter", UNRECORDED.kind)  # can end before all have come
_SPREAD = 4  # buffers are compared over this many times the length of one


class Job:
    def __init__(self, ranks: Mapping[int, Sequence[Record]]) -> None:
        self.ranks, self.world = ranks, world_of(ranks)
        self.silent = {*self.world} - ranks.keys()
        self.pairing = Pairing({})
        self.states: dict[Channel, dict[int, bytearray]] = {}
        self.numbers: dict[Channel, dict[int, Sequence[int]]] = {}  # a message's among its rank's
        self.ended: dict[Channel, dict[int, int]] = {}  # how many of a rank's calls are over
        self.early: set[int] = set()  # dumped before a call that others have finished
        self.lagging: dict[int, Row] = {}  # still in a call that others have finished
        self.unpaired: set[int] = set()  # with messages that could not be lined up
        self.open: list[Channel] = []  # a call there may wait for a rank that can't be named
        self._meetings: dict[int, list[dict[int, int]]] = defaultdict(list)  # places of a finished collective
        self.rosters = rosters(ranks, self.world)
        for roster in self.rosters:
            self.silent.update({*roster.group.members} - roster.records.keys())
            self._add_collectives(roster)
        for roster in self.rosters:
            self._add_messages(roster)
        reopen_batches(self.pairing, self.states, self.ended)

    @property
    def is_hooked(self) -> bool:
        return any(record.hooked for records in self.ranks.values() for record in records)

    def _add(self, channel: Channel, tracks: Mapping[int, Track], ended: dict[int, int]) -> None:
        self.pairing.columns[channel] = {rank: track.calls for rank, track in tracks.items()}
        self.pairing.places[channel] = {rank: track.places for rank, track in tracks.items()}
        self.states[channel] = {rank: track.states for rank, track in tracks.items()}
        self.numbers[channel] = {rank: track.numbers for rank, track in tracks.items()}
        self.ended[channel] = ended

    def _add_collectives(self, roster: Roster) -> None:
        key, channel = Key(*roster.group[:2]), Channel(roster.group, roster.group.members)
        own = {rank: record.tracks[key] for rank, record in roster.records.items() if key in record.tracks}
        if not own:
            return
        numbers = sorted(set[int]().union(*(track.numbers for track in own.values())))
        numbers = numbers[-_SPREAD * max(len(track.calls) for track in own.values()) :]
        unfinished = (one.numbers[_over(one) :] for one in own.values())
        awaited = min((mine[0] for mine in unfinished if mine), default=numbers[-1] + 1)
        has_messages = any(key.group in record.with_messages for record in roster.records.values())
        is_hooked = any(record.hooked for record in roster.records.values())
        tracks = {}
        for rank, record in roster.records.items():
            status = None if has_messages else _status(record, key.group, is_hooked)
            track = own.get(rank, Track())
            tracks[rank] = _padded(track, numbers, *_progress(record, key, status, awaited))
        met = _last_meeting(list(tracks.values()))  # every member has made this many calls
        called = min(len(track.calls) for track in tracks.values())
        met = max(met, *(_outrun(track, called) for track in tracks.values()))
        is_whole = len(tracks) == len(channel.members)
        if roster.is_open:
            self.open.append(channel)
        ended = {}
        given_up = min(called, max(track.states.rfind(State.RETIRED) + 1 for track in tracks.values()))
        for rank, track in tracks.items():
            retired = given_up
            if retired == len(numbers) and (not is_whole or roster.is_open):  # it may have failed
                retired -= track.places[-1] == roster.records[rank].last_place
            ended[rank] = max(met, retired, track.states.rfind(State.FINISHED) + 1)
            if len(track.calls) < met:
                self.early.add(rank)
            elif met and track.states[met - 1] < State.RETIRED and key.backend != "gloo":
                self.lagging[rank] = channel, met - 1
        self._add(channel, tracks, ended)
        self.pairing.numbers[channel] = numbers
        meeting = {rank: one.places[met - 1] for rank, one in tracks.items() if 0 < met <= len(one.places)}
        for rank in meeting:
            self._meetings[rank].append(meeting)

    def _add_messages(self, roster: Roster) -> None:
        group, records = roster.group, roster.records
        pairs: dict[tuple[int, int], dict[int, Track]] = defaultdict(dict)
        open_receives = {}
        for rank, record in records.items():
            for key, track in record.tracks.items():
                if key[:2] != group[:2] or not key.kind:
                    continue
                if key.peer == ANY_SOURCE:
                    open_receives[rank] = track
                elif not group.is_exact or key.peer >= len(group.members):
                    self.unpaired.add(rank)
                elif (peer := group.members[key.peer]) != rank:
                    pairs[(rank, peer) if key.kind == "send" else (peer, rank)][rank] = track
        for (sender, receiver), own in pairs.items():
            sides = {rank: own.get(rank, Track()) for rank in (sender, receiver) if rank in records}
            is_whole = all(records[rank].is_whole for rank in sides)
            since = dict.fromkeys(sides, -1) if is_whole else self._last_meeting_of(sender, receiver)
            in_order = group.backend != "gloo"  # whose tags are not recorded
            lined = line_up(sides, sender, receiver, None if receiver in open_receives else since, in_order)
            if lined is None:
                self.unpaired.update(sides)
            else:
                self._add(Channel(group, (sender, receiver), 0), *lined)
        for rank, track in open_receives.items():
            if track.states[-1] != State.FINISHED:  # it waits, and for no rank in particular
                ended = track.states.rfind(State.FINISHED) + 1
                self._add(Channel(group, (rank, rank), 0), {rank: track}, {rank: ended})

    def _last_meeting_of(self, a: int, b: int) -> dict[int, int] | None:
        both = [one for one in self._meetings[a] if min(one[a], one.get(b, -1)) >= 0]
        return max(both, key=lambda one: one[a], default=None)

    def waits(self) -> Waits:
        """The unfinished calls that each rank has begun. On a GPU, later ones queue behind the first."""
        heads: dict[int, list[tuple[int, Channel, int]]] = defaultdict(list)
        for channel, ended in self.ended.items():
            for rank, row in ended.items():
                if row < len(places := self.pairing.places[channel][rank]):
                    heads[rank].append((places[row], channel, row))
        begun = {channel: dict(ended) for channel, ended in self.ended.items()}
        rows: dict[int, list[Row]] = defaultdict(list)
        for rank, mine in sorted(heads.items()):
            first = min((place for place, channel, _ in mine if channel.group.backend != "gloo"), default=0)
            for place, channel, row in sorted(mine, key=lambda head: head[0]):
                places, state = self.pairing.places[channel][rank], self.states[channel][rank][row]
                if channel.group.backend == "gloo":  # which begins every call at once
                    begun[channel][rank] = len(places)
                elif (
                    place == first
                    or state == State.STARTED
                    or (state == State.RETIRED and channel.tag is None)
                ):
                    begun[channel][rank] = bisect_right(places, place, row) if place >= 0 else row + 1
                else:
                    continue
                rows[rank] += [(channel, at) for at in range(row, begun[channel][rank])]
        absent: dict[Row, list[int]] = {}
        waits = {}
        for rank, mine_begun in rows.items():
            stuck: dict[Channel, Stuck] = {}
            for channel, row in mine_begun:
                if (channel, row) not in absent:
                    absent[channel, row] = [r for r in channel.members if begun[channel].get(r, 0) <= row]
                if channel not in stuck or (absent[channel, row] and not stuck[channel].absent):
                    call = self.pairing.columns[channel][rank][row]
                    stuck[channel] = Stuck(channel, row, call, absent[channel, row])
            waits[rank] = [one for one in stuck.values() if one.absent] or [*stuck.values()][:1]
        return waits


def _over(track: Track) -> int:
    return max(track.states.rfind(State.FINISHED), track.states.rfind(State.RETIRED)) + 1


def _status(record: Record, group: str, is_hooked: bool) -> tuple[int, int] | None:
    """The numbers of the group's last enqueued and last completed calls, which outlive their entries."""
    if (pg_id := ids_of(record).get(group)) is None:
        return None
    if pg_id not in record.status:
        return (0, 0) if record.status else None
    enqueued, completed = record.status[pg_id]
    return enqueued + is_hooked, completed + is_hooked


def _progress(record: Record, key: Key, status: tuple[int, int] | None, awaited: int) -> tuple[int, int]:
    """The number of the rank's latest collective in a group, and of the latest that is over."""
    if key in record.reached:
        reached = record.reached[key]
        if key in record.tracks and _over(record.tracks[key]):
            return reached, reached
        return reached, status[1] if status else awaited - 1
    if record.is_whole:
        return 0, 0
    return status or (awaited - 1, awaited - 1)  # or the awaited call would be among its last


def _padded(track: Track, numbers: list[int], reached: int, over: int) -> Track:
    """`track`, with a row for each of `numbers` that the rank has reached."""
    length = bisect_right(numbers, max([reached, *track.numbers[-1:]]))
    start = bisect_left(numbers, track.numbers[0]) if track.calls else length
    lost = bytearray(State.FINISHED if number <= over else State.ISSUED for number in numbers[:start])
    if numbers[start:length] == track.numbers.tolist():
        places = array("q", [-1]) * start + track.places
        return Track([UNRECORDED] * start + track.calls, lost + track.states, places=places)
    padded, at = Track(), {number: index for index, number in enumerate(track.numbers)}
    for number in numbers[:length]:
        index = at.get(number)
        padded.calls.append(UNRECORDED if index is None else track.calls[index])
        padded.states.append(State.RETIRED if index is None else track.states[index])
        padded.places.append(-1 if index is None else track.places[index])
    return padded


def _last_meeting(tracks: Sequence[Track]) -> int:
    """One past the last finished call that can't finish without every member."""
    for row in reversed(range(max(track.states.rfind(State.FINISHED) + 1 for track in tracks))):
        calls = (track.calls[row] for track in tracks if row < len(track.calls))
        if (kinds := {call.kind for call in calls if call is not UNRECORDED}) and kinds.isdisjoint(ONE_SIDED):
            return row + 1
    return 0


def _outrun(track: Track, called: int) -> int:
    """The same for the old Gloo, which retires a failed call too: those that the rank plainly got past.

    After a failure every call fails at once, and a loop ends. But DDP's buckets all fail together.
    """
    retired = track.states.rfind(State.RETIRED) + 1
    if retired <= called or track.calls[called].kind in ONE_SIDED:
        return 0
    if called + 2 <= retired == len(track.calls) - 1:
        return retired
    first = track.calls[called]
    if first not in track.calls[called + 1 :]:
        return 0
    is_burst = track.places[-1] - track.places[called] == len(track.calls) - 1 - called  # nothing in between
    return 0 if is_burst and (first.batched or not first.site) else retired
