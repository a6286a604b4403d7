"""Options and output that the commands share. Data goes to stdout, messages to stderr."""

import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.cells import cell_len
from rich.console import Console

from warmpipe.entry import Entry
from warmpipe.explain import printable
from warmpipe.units import format_duration, format_size

CacheDir = Annotated[
    Path | None,
    typer.Option(
        "--cache-dir",
        metavar="DIR",
        help="The cache. Default: WARMPIPE_CACHE_DIR, else the user's cache folder.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Filter = Annotated[
    list[str] | None,
    typer.Option(
        "--filter",
        "-f",
        metavar="TEST",
        help="Only entries that pass, such as dtype=float16, 'model=acme/*', 'size>10MB', "
        "'last_used>30d' or 'torch_version<2.13'. Repeatable.",
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen; change nothing.")]

# Text comes from manifests and users, so Rich must not interpret it.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_ENTRY_COLUMNS = "ID,MODEL,REVISION,COMPONENT,DTYPE,INPUT,TORCH,DEVICE,SIZE,LAST USED,"
_WIDEST_CELL = 60


def say(message: str) -> None:
    stderr.print("\n".join(map(printable, message.split("\n"))))


def print_json(value: object) -> None:
    # ASCII only, so that no control character reaches a terminal.
    print(msgspec.json.format(json.dumps(msgspec.to_builtins(value))))


def print_table(rows: Iterable[Sequence[object]], heading: Sequence[str] = ()) -> None:
    """Plain columns, a line a row. Rich's tables take seconds for thousands of rows."""
    cells = [[printable(cell) for cell in row] for row in ([heading, *rows] if heading else rows)]
    widths = [min(_WIDEST_CELL, max(map(_width, column))) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
    if heading:
        stdout.print(lines.pop(0), style=None if stdout.no_color else "bold")
    if lines:
        print("\n".join(lines))


def print_entries(entries: Iterable[Entry]) -> None:
    now = time.time()
    rows = [
        (
            entry.id[:12],
            _shortened(entry.model),
            entry.revision[:12],
            _shortened(entry.component),
            _shortened(entry.dtype),
            _shortened(_main_shape(entry)),
            _shortened(entry.torch_version),
            _shortened(entry.device),
            format_size(entry.size_bytes),
            f"{format_duration(now - entry.last_used.timestamp())} ago",
            "pinned" if entry.pinned else "",
        )
        for entry in entries
    ]
    if rows:
        print_table(rows, _ENTRY_COLUMNS.split(","))


def counted(number: int, one: str = "entry", many: str = "entries") -> str:
    return f"{number} {one if number == 1 else many}"


def _main_shape(entry: Entry) -> str:
    """Of the image or latents: the input that has the most dimensions."""
    shapes = [
        (text.count(","), name in ("sample", "hidden_states"), text[text.find("[") :])
        for name, text in entry.inputs.items()
    ]
    return max(shapes)[2].strip("[]").replace(", ", "x") if shapes else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)
