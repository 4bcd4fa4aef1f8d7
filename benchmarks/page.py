"""The marked regions of the performance page, and the chart beside it."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import chart, table

PATH = Path(__file__).resolve().parent.parent / "docs" / "performance.md"


def _split(text: str, region: str) -> list[str]:
    """Return what is before a region, in it, and after it."""
    start, end = f"<!-- {region}: make bench -->", f"<!-- end of {region} -->"
    found = re.fullmatch(rf"(.*{start}\n\n)(.*)(\n\n{end}.*)", text, re.S)
    if not found:
        raise ValueError(f"the page lacks {start} and {end}, with a blank line inside each")
    return list(found.groups())


def read(path: Path) -> tuple[str, list[table.Row]]:
    """Return the page's account of the machine, and its rows."""
    text = path.read_text(encoding="utf-8")
    return _split(text, "machine")[1], table.read(_split(text, "table")[1])


def write(path: Path, machine: str, rows: Sequence[table.Row]) -> None:
    text = path.read_text(encoding="utf-8")
    for region, content in (("machine", machine), ("table", table.write(rows))):
        before, _, after = _split(text, region)
        text = before + content + after
    chart.save(rows, path.with_suffix(".svg"))
    chart.save_headlines(rows, path.with_name("headlines.svg"))
    path.write_text(text, encoding="utf-8")
