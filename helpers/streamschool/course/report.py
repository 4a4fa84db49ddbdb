"""Results as a table for the terminal, and as JUnit XML for CI."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from streamschool.course.execute import Execution


def printable(text: str) -> str:
    """`text` without control characters, which terminals obey and XML forbids."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def write_junit(results: dict[str, Execution], path: Path) -> None:
    suite = ElementTree.Element(
        "testsuite",
        name="lessons",
        tests=str(len(results)),
        failures=str(sum(bool(result.failure) for result in results.values())),
        time=f"{sum(result.seconds for result in results.values()):.2f}",
    )
    for name, result in results.items():
        case = ElementTree.SubElement(
            suite, "testcase", classname="lessons", name=printable(name), time=f"{result.seconds:.2f}"
        )
        if result.failure:
            failure = ElementTree.SubElement(case, "failure", message=printable(result.failure))
            failure.text = printable(result.details)
    ElementTree.ElementTree(suite).write(path, encoding="utf-8", xml_declaration=True)
