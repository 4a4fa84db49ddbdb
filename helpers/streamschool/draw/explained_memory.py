"""The figures of an explanation of memory."""

from streamschool.draw.memory_plot import memory
from streamschool.draw.picture import Picture
from streamschool.evidence.memory.report import MemoryExplanation


def figures(explanation: MemoryExplanation) -> list[Picture]:
    """The history, with the moment that the report is about. A snapshot without one has no figure."""
    if len(explanation.memory) < 3:
        return []
    guides = {str(explanation.when): explanation.totals.time}
    title = f"Memory of {explanation.device} in the snapshot's history"
    return [memory(explanation.memory, title=title, label=explanation.label, guides=guides)]
