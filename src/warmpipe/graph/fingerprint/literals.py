"""The text of an immutable value, as it stands in a key."""

import enum
import functools
import pathlib
import re
from collections.abc import Callable
from typing import Any

import torch

from warmpipe.keys.encoding import sha256

_WORD = re.compile(r"(?!(None|True|False|absent|nan|inf)$)[A-Za-z_][\w-]{0,39}", re.ASCII)
_SHORT = re.compile(r"[\w.+-]{0,40}", re.ASCII)
_HOST = re.compile(r"[\w-]+(\.[\w-]+)*\.[a-z]{2,}|[0-9]{1,3}(\.[0-9]{1,3}){3}", re.ASCII)
_KNOWN_TOKEN = re.compile(r"(hf_|gh[pousr]_|glpat-|sk-|xox[a-z]-|A[KS]IA|AIza)[\w-]{16}", re.ASCII)
_PATH = re.compile(r"(?<!\w)/\w|\w/[\w.-]+/\w")
_LONG_RUN = re.compile("[A-Za-z0-9]{24,}")
_CAPITALIZED = re.compile("[A-Z][a-z]{2,}")


def _digest(kind: str, data: bytes) -> str:
    return f"<{kind} {sha256(data)[:16]}>"


@functools.lru_cache(maxsize=1024)
def _string(text: str) -> str:
    """The text if it is a short word, else its digest. Keys get published, and prompts must not."""
    if _SHORT.fullmatch(text) and not _may_be_private(text):
        return text if _WORD.fullmatch(text) else repr(text)
    return _digest("text", text.encode(errors="surrogatepass"))


def _may_be_private(text: str) -> bool:
    """Whether it looks like a host's name or a token. A long name of a class is mostly words."""
    runs = _LONG_RUN.findall(text)
    is_random = any(len("".join(_CAPITALIZED.findall(run))) < 0.55 * len(run) for run in runs)
    return is_random or bool(_HOST.fullmatch(text) or _KNOWN_TOKEN.match(text))


def has_path(value: object) -> bool:
    """Whether it is a text that may hold a path, which no entry may show."""
    return type(value) is str and bool(_PATH.search(value))


def _tuple(items: tuple[object, ...]) -> str | None:
    texts = [literal(item) for item in items]
    return None if None in texts else f"({', '.join(map(str, texts))})"


_BY_TYPE: dict[type, Callable[[Any], str | None]] = {
    **dict.fromkeys((type(None), bool, int, float, complex, range, type(...)), repr),
    **dict.fromkeys((torch.dtype, torch.layout, torch.memory_format, torch.Size), str),
    str: _string,
    bytes: functools.partial(_digest, "bytes"),
    tuple: _tuple,
    slice: lambda value: (
        (parts := _tuple((value.start, value.stop, value.step))) and f"slice{parts}"
    ),
    re.Pattern: lambda value: f"pattern({literal(value.pattern)}, {value.flags})",
    pathlib.PosixPath: lambda value: _digest("path", bytes(value)),
    torch.device: lambda value: f"device({value.type})",  # One graph serves every GPU index.
}


def literal(value: object) -> str | None:
    """The value's text, or `None` if it or a part of it can change."""
    to_text = _BY_TYPE.get(type(value))
    if to_text:
        return to_text(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}={literal(value.value)}"
    return None
