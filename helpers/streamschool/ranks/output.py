"""A rank's stdout or stderr, shown in whole lines that name the rank."""

import codecs
import os
import sys
import time
from collections import deque

BURST = 200_000  # characters that a stream may print at once
RATE = 10_000  # and each second after that; more would freeze the browser
LONGEST_LINE = 20_000
LAST_LINES = 5  # of a flood are shown when it ends


class Output:
    def __init__(self, rank: int, stream: str, pipe: int) -> None:
        os.set_blocking(pipe, False)
        self.label, self.stream, self.pipe = f"[rank {rank}] ", stream, pipe
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.unfinished = ""
        self.allowance, self.allowed_at = float(BURST), time.monotonic()
        self.held: deque[str] = deque(maxlen=LAST_LINES)
        self.held_count = 0

    def fileno(self) -> int:
        return self.pipe

    def close(self) -> None:
        os.close(self.pipe)

    def relay(self) -> bool:
        """Show the lines that have arrived. False once the rank's end is closed."""
        try:
            data = os.read(self.pipe, 1 << 20)
        except BlockingIOError:
            return True
        *lines, self.unfinished = (self.unfinished + self.decoder.decode(data)).split("\n")
        # A progress bar redraws its line after a carriage return; only the last drawing counts.
        self.unfinished = self.unfinished[self.unfinished.rfind("\r", 0, -1) + 1 :]
        if len(self.unfinished) > LONGEST_LINE:
            lines.append(self.unfinished)
            self.unfinished = ""
        self._show(lines)
        return bool(data)

    def finish(self) -> None:
        """Show all that is left of one call's output."""
        self.relay()
        self._show([self.unfinished] if self.unfinished else [])
        self._end_flood()
        self.unfinished, self.allowance = "", BURST

    def _show(self, lines: list[str]) -> None:
        now = time.monotonic()
        self.allowance = min(BURST, self.allowance + RATE * (now - self.allowed_at))
        self.allowed_at = now
        if self.allowance >= RATE:
            self._end_flood()
        count = 0
        while count < len(lines) and self.allowance > 0 and not self.held:
            self.allowance -= len(self.label) + len(lines[count])
            count += 1
        self._write(lines[:count])
        self.held.extend(lines[count:])
        self.held_count += len(lines) - count

    def _end_flood(self) -> None:
        if skipped := self.held_count - len(self.held):
            self._write([f"... {skipped:,} lines came too fast to show ..."])
        self._write(list(self.held))
        self.allowance -= sum(map(len, self.held))
        self.held.clear()
        self.held_count = 0

    def _write(self, lines: list[str]) -> None:
        if lines:
            drawn = (line.removesuffix("\r").rpartition("\r")[2] for line in lines)
            stream = getattr(sys, self.stream)
            stream.write("".join(f"{self.label}{line}\n" for line in drawn))
            stream.flush()
