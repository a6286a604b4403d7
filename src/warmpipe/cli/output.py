"""Output that the commands share. Data goes to stdout, messages to stderr."""

import json
import os
import sys
import time
from collections.abc import Iterable, Sequence

import click
import msgspec

from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable
from warmpipe.store.units import format_duration, format_size

_ENTRY_COLUMNS = (
    "ID,MODEL,REVISION,COMPONENT,DTYPE,INPUT,TORCH,DIFFUSERS,PEFT,DEVICE,MODE,SIZE,LAST USED,"
)
_WIDEST_CELL = 60


def say(message: str) -> None:
    lines = "".join(f"{printable(line)}\n" for line in message.split("\n"))
    print(lines, end="", file=sys.stderr, flush=True)  # One write, as processes share the stream.


def print_json(value: object) -> None:
    # ASCII only, so that no control character reaches a terminal.
    print(msgspec.json.format(json.dumps(msgspec.to_builtins(value))))


def print_table(rows: Iterable[Sequence[object]], heading: Sequence[str] = ()) -> None:
    """Prints plain columns. Rich's tables take seconds for thousands of rows."""
    columns = map(_aligned, zip(*([heading, *rows] if heading else rows), strict=True))
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if heading:
        forced = True if os.environ.get("FORCE_COLOR") else None
        click.secho(lines.pop(0), bold=True, color=False if os.environ.get("NO_COLOR") else forced)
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
            _shortened(entry.diffusers_version or "-"),
            _shortened(entry.peft_version or "-"),
            _shortened(entry.device),
            entry.mode,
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
    """The shape of the image or latents: the input that has the most dimensions."""
    shapes = [
        (text.count(","), name in ("sample", "hidden_states"), text[text.find("[") :])
        for name, text in entry.inputs.items()
    ]
    return max(shapes)[2].strip("[]").replace(", ", "x") if shapes else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _aligned(column: Sequence[object]) -> list[str]:
    """Pads a column's cells to one width."""
    cells = [printable(str(cell)) for cell in column]
    width = min(_WIDEST_CELL, max(map(_width, cells)))
    return [cell + " " * (width - _width(cell)) for cell in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
