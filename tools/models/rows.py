"""What was found for each model: kept in a file, and printed as a table."""

import dataclasses
import json
from collections import Counter
from pathlib import Path

RIGHT, WRONG, CRASHED, TIMED_OUT = "right", "WRONG", "CRASHED", "TIMED OUT"
LOADS, NOT_TRIED = "loads", "not tried"
WHOLE, IN_PARTS, EAGER = "whole", "in parts", "eager"

_MAX_NOTE = 200


@dataclasses.dataclass
class Row:
    model: str
    result: str
    served: str = ""
    share: float | None = None
    """Of the calls of linear and convolution layers, those that ran in graphs."""
    graphs: int | None = None
    note: str = ""
    seconds: float = 0.0
    reused: int = 0
    """Of its graphs, those that took the library of an earlier entry."""

    @property
    def failed(self):
        return self.result in (WRONG, CRASHED, TIMED_OUT)

    @property
    def mostly_compiled(self):
        return self.result == RIGHT and self.share > 0.5

    def __str__(self):
        share = "" if self.share is None else f"{int(self.share * 100 + 1e-6)}%"
        graphs = "" if self.graphs is None else str(self.graphs)
        note = " ".join(self.note.split()).replace("|", "\\|")
        note = note if len(note) <= _MAX_NOTE else f"{note[: _MAX_NOTE - 3]}..."
        return f"| {' | '.join((self.model, self.result, self.served, share, graphs, note))} |"


def read(path: Path):
    """The newest row of each model."""
    rows = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        try:
            row = Row(**json.loads(line))
        except (ValueError, TypeError):  # The run was cut off here. That model is tried again.
            continue
        rows[row.model] = row
    return rows


def append(path: Path, row):
    with path.open("a") as file:
        file.write(f"\n{json.dumps(dataclasses.asdict(row))}")


def table(rows):
    head = ["| model | result | served | layers in graphs | graphs | why |", "| --- " * 6 + "|"]
    return "\n".join([*head, *map(str, rows), "", *_totals(rows)])


def _totals(rows):
    yield f"{len(rows)} models: {_counts(row.result for row in rows)}."
    if tried := [row for row in rows if row.result == RIGHT or row.failed]:
        most = sum(row.mostly_compiled for row in tried)
        yield f"Served: {_counts(row.served for row in tried if row.served) or 'none'}."
        share = most / len(tried)
        yield f"Right, with most layers in graphs: {most} of {len(tried)} ({share:.1%})."
    if spared := [row.model for row in tried if row.graphs and row.reused == row.graphs]:
        yield f"Needed no compile: {len(spared)} of {len(tried)} ({', '.join(spared)})."


def _counts(words):
    return ", ".join(f"{count} {word}" for word, count in Counter(words).most_common())
