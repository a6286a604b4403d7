"""Output that the commands share. Data goes to stdout, messages to stderr."""

import json
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec

from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable
from warmpipe.store.units import format_duration, format_size

_LINE_WIDTH = 100
_WIDEST_CELL = 60
_SHORTEST_NAME = 16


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


def print_entries(entries: Iterable[Entry], copies: Mapping[str, int] = {}) -> None:
    """Prints a table, with names cut to fit 100 columns. `show` and `--json` have the rest.

    `copies` says, by id, how many further entries a row stands for.
    """
    if not (entries := [*entries]):
        return
    now = time.time()
    columns = {
        "ID": [entry.id[:8] + "*" * entry.pinned for entry in entries],
        "MODEL": [_model(entry, copies.get(entry.id)) for entry in entries],
        "COMPONENT": [entry.component for entry in entries],
        "DTYPE": [entry.dtype for entry in entries],
        "FOR": [_purpose(entry) for entry in entries],
        "BUILT WITH": [_built_with(entry) for entry in entries],
        "SIZE": [format_size(entry.size_bytes) for entry in entries],
        "USED": [format_duration(now - entry.last_used.timestamp()) for entry in entries],
    }
    widths = {name: _column_width([name, *cells]) for name, cells in columns.items()}
    while sum(widths.values()) + 2 * (len(widths) - 1) > _LINE_WIDTH:
        widest = max("MODEL", "COMPONENT", key=widths.__getitem__)
        if widths[widest] <= _SHORTEST_NAME:
            break
        widths[widest] -= 1
    for name, cells in columns.items():
        cut = {cell: _cut(printable(cell), widths[name]) for cell in set(cells)}
        columns[name] = [cut[cell] for cell in cells]
    print_table(zip(*columns.values(), strict=True), [*columns])


def counted(number: int, one: str = "entry", many: str = "entries") -> str:
    return f"{number} {one if number == 1 else many}"


def _model(entry: Entry, copies: int | None) -> str:
    return f"{entry.model} +{copies}" if copies else entry.model


def _purpose(entry: Entry) -> str:
    text = entry.purpose
    if entry.guidance:
        text += " cfg"
    elif entry.width and entry.height and not entry.batch:  # A part shows guidance in its shape.
        text += f" {entry.main_shape}"
    return f"{text} LoRA {entry.lora}" if entry.lora else text


def _built_with(entry: Entry) -> str:
    tuned = "" if entry.mode == "default" else " tuned"
    return f"{entry.torch_version.partition('+')[0]} {entry.device}{tuned}"


def _cut(text: str, width: int) -> str:
    """Cuts a text in its middle, since names differ at either end."""
    cut, kept = text, width
    while _width(cut) > width:
        kept -= 1
        cut = f"{text[: kept // 2]}~{text[len(text) - (kept + 1) // 2 :]}"
    return cut


def _aligned(column: Sequence[object]) -> list[str]:
    """Pads a column's cells to one width."""
    cells = [*map(str, column)]
    width = _column_width(cells)
    shown = {cell: printable(cell) for cell in set(cells)}  # Most cells of a long table repeat.
    padded = {cell: text + " " * (width - _width(text)) for cell, text in shown.items()}
    return [padded[cell] for cell in cells]


def _column_width(cells: Iterable[str]) -> int:
    return min(_WIDEST_CELL, max(_width(printable(cell)) for cell in set(cells)))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
