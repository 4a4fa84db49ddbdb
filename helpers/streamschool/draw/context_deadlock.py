"""Which process holds a context on which GPU, and the cycle of waits if there is one."""

import textwrap
from typing import TYPE_CHECKING

from streamschool.draw import theme
from streamschool.draw.picture import Picture, themed
from streamschool.draw.sheet import SMALL, STRONG, Rect, Sheet

if TYPE_CHECKING:
    from streamschool.course.context_deadlock import Outcome

GRID_LEFT, GRID_TOP, GRID_SIZE = 84, 46, 208
TEXT_LEFT, TEXT_RIGHT = 380, 760
KEY = {
    "context and callback stream": theme.BLUE,
    "context only": theme.SKY,
    "stuck creating one": theme.ALERT,
}


def context_deadlock(outcome: "Outcome", *, title: str = "") -> Picture:
    """Draw the end of a run of `streamschool.course.context_deadlock.simulate`."""
    verdict = "Deadlock" if outcome.cycle else "Every process finishes"
    with themed():
        sheet = Sheet(title or verdict, outcome.label, GRID_TOP + GRID_SIZE + 44)
        _contexts(sheet, outcome)
        sheet.legend(GRID_TOP + GRID_SIZE + 24, KEY)
        if outcome.cycle:
            _cycle(sheet, outcome.cycle)
        else:
            sheet.text(TEXT_LEFT, GRID_TOP + 10, "What it costs", font=STRONG)
            lines = [f"{outcome.context_count} contexts in all.", *textwrap.wrap(outcome.cost, 64)]
            for row, line in enumerate(lines):
                sheet.text(TEXT_LEFT, GRID_TOP + 36 + 20 * row, line)
        return sheet.render(f"{verdict}. {', waits for '.join(outcome.cycle) or outcome.cost}")


def _contexts(sheet: Sheet, outcome: "Outcome") -> None:
    cell = GRID_SIZE / len(outcome.processes)
    sheet.text(GRID_LEFT + GRID_SIZE / 2, GRID_TOP - 30, "GPU", align="center", colour=theme.MUTED)
    for process in outcome.processes:
        top, middle = GRID_TOP + process.rank * cell, (process.rank + 0.5) * cell
        sheet.text(GRID_LEFT + middle, GRID_TOP - 11, str(process.rank), align="center")
        sheet.text(GRID_LEFT - 8, GRID_TOP + middle, f"process {process.rank}", align="right")
        for gpu in range(len(outcome.processes)):
            colour = theme.ALERT if gpu == process.needs else theme.BAND
            if gpu in process.contexts:
                colour = theme.BLUE if gpu in process.callback_streams else theme.SKY
            left = GRID_LEFT + gpu * cell
            sheet.box(Rect(left + 1, top + 1, left + cell - 1, top + cell - 1), colour)


def _cycle(sheet: Sheet, cycle: list[str]) -> None:
    centre, pitch = (TEXT_LEFT + TEXT_RIGHT) / 2, (GRID_SIZE - 36) / (len(cycle) - 1)
    rows = [GRID_TOP + 18 + pitch * row for row in range(len(cycle))]
    for y, text in zip(rows, cycle, strict=True):
        sheet.box(Rect(TEXT_LEFT, y - 18, TEXT_RIGHT, y + 18), theme.tint(theme.ALERT, 0.12), theme.ALERT)
        sheet.text(centre, y, text, align="center")
    for y in rows[:-1]:
        sheet.arrow((centre, y + 18), (centre, y + pitch - 18))
        sheet.text(centre + 8, y + pitch / 2, "waits for", font=SMALL, colour=theme.MUTED)
    bend = TEXT_RIGHT + 18
    sheet.line([(TEXT_RIGHT, rows[-1]), (bend, rows[-1]), (bend, rows[0])], width=1.3)
    sheet.arrow((bend, rows[0]), (TEXT_RIGHT, rows[0]))
    sheet.text(bend + 6, (rows[0] + rows[-1]) / 2, "waits for", font=SMALL, colour=theme.MUTED)
