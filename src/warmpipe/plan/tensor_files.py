"""Finds the call arguments that a job takes from safetensors files. It reads only the headers."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from warmpipe.keys.explain import printable, quoted, shortened, suggestion
from warmpipe.plan import readers
from warmpipe.plan.job import TensorArgument
from warmpipe.system import settings

MAX_ARGUMENTS = 100


def arguments(value: Any, folder: Path) -> tuple[TensorArgument, ...]:
    """Reads `FILE`, `ARGUMENT=FILE[:NAME]`, a table of `ARGUMENT = "FILE[:NAME]"`, or a list."""
    found: dict[str, TensorArgument] = {}
    for argument, place in _requests(value):
        for each in _find(argument, place, folder):
            if found.setdefault(each.argument, each) is not each:
                raise ValueError(f"{quoted(each.argument)} is given twice. Drop one")
            if len(found) > MAX_ARGUMENTS:
                raise ValueError(
                    f"That is over {MAX_ARGUMENTS} arguments. Write ARGUMENT=FILE:NAME for each"
                )
    return tuple(found.values())


def _requests(value: Any) -> Iterator[tuple[str | None, str]]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Mapping):
            yield from ((name.strip(), readers.text(place)) for name, place in item.items())
        elif named := re.fullmatch(r"(\w+)\s*=(.*)", readers.text(item)):
            yield named[1], readers.text(named[2])
        else:
            yield None, readers.text(item)


def _find(argument: str | None, place: str, folder: Path) -> Iterator[TensorArgument]:
    named = re.fullmatch(r"(.*\.safetensors):([^/]+)", place, re.IGNORECASE)
    written, name = (named[1], named[2].strip()) if named else (place, None)
    path = folder / settings.path(written, "tensors")
    contents = _contents(path)
    if argument is None and name is None:
        yield from (TensorArgument(each, str(path), names) for each, names in contents.items())
        return
    wanted = name or str(argument)
    if name is None and len(contents) == 1:
        (wanted,) = contents
    if wanted not in contents:
        hint = suggestion(wanted, contents) or f"It has {shortened(printable(', '.join(contents)))}"
        raise ValueError(f"{shortened(path.name)} has no tensor {quoted(wanted)}. {hint}")
    yield TensorArgument(argument or wanted, str(path), contents[wanted])


def _contents(path: Path) -> dict[str, str | tuple[str, ...]]:
    """Maps each argument in the file to its tensor's name. `x.0`, `x.1`... make the list `x`."""
    from safetensors import SafetensorError, safe_open

    shown = shortened(str(path))
    try:
        if not path.is_file():
            raise ValueError(f"There is no file {shown}")
        path.open("rb").close()  # safetensors would report an unreadable file as missing.
        with safe_open(path, "numpy") as file:
            names = {*file.keys()}
    except OSError as error:
        raise ValueError(f"Can't read {shown}: {error.strerror or error}") from None
    except SafetensorError as error:
        cause = shortened(printable(error))
        raise ValueError(
            f"It is damaged, or no safetensors file ({cause}). "
            "Write it with safetensors.torch.save_file"
        ) from None
    if not names:
        raise ValueError(f"{shown} has no tensors")
    contents: dict[str, str | tuple[str, ...]] = {name: name for name in sorted(names)}
    for stem in sorted({name[:-2] for name in names if name.endswith(".0")} - names):
        items: list[str] = []
        while (item := f"{stem}.{len(items)}") in contents:
            items.append(item)
            del contents[item]
        contents[stem] = tuple(items)
    return contents
