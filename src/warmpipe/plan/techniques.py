"""Reads a choice of quantization, casting, offload or step cache.

Each is a name, a table with `name` and parameters, or the text `name:parameter=value,...`.
"""

import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from warmpipe.integrations.plan_terms import QUANTIZATIONS, STEP_CACHES
from warmpipe.keys.explain import quoted, shortened, suggestion
from warmpipe.plan import bounded_toml, job, readers
from warmpipe.plan.job import Technique
from warmpipe.system import settings

MAX_PARAMETERS = 100
MAX_BLOCKS = 1024

_GGUF_MAGIC = b"GGUF"
_NAMES_LAYERS = re.compile("identifiers|modules")
_NUMBER = re.compile(r"[+-]?(?:(?P<whole>[0-9]+)|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?)")
_SYNONYMS = {"fp8": "float8", "bnb": "bitsandbytes", "8bit": "int8", "qint": "int"}
_QUANTIZATION_CLASSES = {
    cls: name for name, (cls, _) in QUANTIZATIONS.items() if name.startswith("torchao")
}
_STORAGE_DTYPES = {
    **dict.fromkeys(("true", "yes", "on", "float8"), "float8_e4m3fn"),
    **dict.fromkeys(("e4m3", "e4m3fn", "float8_e4m3"), "float8_e4m3fn"),
    "e5m2": "float8_e5m2",
}
_OFFLOADS = {"cpu": "model", "model-cpu": "model", "block": "group", "block-level": "group"}
_EAGER_OFFLOADS = ("sequential", "sequentialcpu", "leaf", "leaflevel")

_Parameters = dict[str, Any]


def read(resolve: Callable[[str, _Parameters], str], value: Any) -> Technique | None:
    """Reads a technique, or returns `None` if it is turned off.

    `resolve` is one of the next four functions. It checks and completes the parameters in place,
    and returns the standard spelling of the name.
    """
    table = value if isinstance(value, Mapping) else _as_table(value)
    parameters = {readers.key(name): item for name, item in table.items()}
    if len(parameters) < len(table):
        raise ValueError("A parameter is given twice, in two spellings")
    if len(parameters) > MAX_PARAMETERS:
        raise ValueError(f"Give at most {MAX_PARAMETERS} parameters")
    if "name" not in parameters:
        raise ValueError('Say which one, with name = "..."')
    name = readers.text(parameters.pop("name"))
    if name.lower() == "none" or readers.FLAGS.get(name.lower()) is False:
        return None
    name = resolve(name, parameters)
    components = parameters.pop("components", None)
    return Technique(
        name,
        tuple((key, _parameter(key, parameters[key])) for key in sorted(parameters)),
        None if components is None else readers.component_names(components),
    )


def quantization(folder: Path, name: str, parameters: _Parameters) -> str:
    if not name.lower().endswith(f".{job.GGUF}"):
        return _one_of(name, QUANTIZATIONS, _QUANTIZATION_CLASSES, ", or a .gguf file")
    _allow_only(parameters, ["components"])
    path = folder / settings.path(name, "quantization")
    try:
        with path.open("rb") as file:
            start = file.read(len(_GGUF_MAGIC))
    except OSError as error:
        raise ValueError(f"Can't read {shortened(str(path))}: {error.strerror}") from None
    if start != _GGUF_MAGIC:
        raise ValueError("That is no GGUF file. Download it again")
    parameters["file"] = str(path)
    return job.GGUF


def layerwise_casting(name: str, parameters: _Parameters) -> str:
    _allow_only(parameters, ["components", "skip_modules_pattern"])
    return _one_of(name.removeprefix("torch."), job.STORAGE_DTYPES, _STORAGE_DTYPES)


def offload(name: str, parameters: _Parameters) -> str:
    if _normalized(name) in _EAGER_OFFLOADS:
        raise ValueError('Layers that are offloaded one by one run eagerly. Write "group"')
    name = _one_of(name, job.OFFLOADS, _OFFLOADS)
    if name == "model":
        _allow_only(parameters, [])
        return name
    if "blocks" not in parameters:
        parameters["blocks"] = parameters.pop("num_blocks_per_group", 1)
    _allow_only(parameters, ["components", "blocks"])
    parameters["blocks"] = readers.count(parameters["blocks"], "blocks", MAX_BLOCKS)
    return name


def step_cache(name: str, parameters: _Parameters) -> str:
    aliases = {cls: short for short, cls in STEP_CACHES.items()}
    aliases |= {"pab": "pyramid-attention", "fb": "first-block"}
    return _one_of(name, STEP_CACHES, aliases)


def _as_table(value: Any) -> _Parameters:
    """Turns `name` or `name:parameter=value,...` into the table that means the same."""
    written = str(value) if isinstance(value, bool) else readers.text(value)
    if parts := re.fullmatch(r"(.*?):(\s*[\w-]+\s*=.*)", written, re.DOTALL):
        return {"name": parts[1], **_inline_table(parts[2])}
    return {"name": written}


def _inline_table(text: str) -> dict[str, Any]:
    """Reads `a=1,b=word`. A bare word is read as text, because a shell removes quotes."""

    def spelled(match: re.Match[str]) -> str:
        word = match["word"]
        if not word:
            return match[0]
        return word.lower() if word.lower() in ("true", "false") else f'"{word}"'

    words = r""""(?:[^"\\]|\\.)*"|'[^']*'|(?<![\w.-])(?P<word>[A-Za-z_][\w.-]*)"""
    try:
        table = bounded_toml.parse(f"value = {{{re.sub(words, spelled, text)}}}")["value"]
    except (bounded_toml.OverLimit, tomllib.TOMLDecodeError):
        raise ValueError("Write it as NAME:PARAMETER=VALUE,PARAMETER=[VALUE,VALUE]") from None
    return dict(table)


def _parameter(name: str, value: Any) -> Any:
    """Reads a parameter. Lists become tuples, and quoted numbers and flags lose their quotes."""
    if _NAMES_LAYERS.search(name):
        return tuple(map(readers.text, value if isinstance(value, list) else [value]))
    if isinstance(value, list):
        return tuple(_parameter(name, item) for item in value)
    if isinstance(value, str) and name != "file":
        word = readers.text(value).lower()
        if number := _NUMBER.fullmatch(word):
            return int(word) if number["whole"] else float(word)
        return readers.FLAGS.get(word, value.strip())
    if not isinstance(value, bool | int | float | str):
        raise ValueError(f"Make {shortened(name)} a number, a text, true, false or a list")
    return value


def _allow_only(parameters: Mapping[str, Any], known: list[str]) -> None:
    for name in parameters.keys() - {*known}:
        hint = suggestion(name, known) or f"It takes {' and '.join(known) or 'none'}"
        raise ValueError(f"It has no parameter {quoted(name)}. {hint}")


def _one_of(name: str, known: Collection[str], aliases: Mapping[str, str], more: str = "") -> str:
    spellings = {_normalized(alias): each for alias, each in aliases.items()}
    spellings |= {_normalized(each): each for each in known}
    if (found := spellings.get(_normalized(name))) is None:
        raise ValueError(suggestion(name.lower(), known) or f"Choose from {', '.join(known)}{more}")
    return found


def _normalized(name: str) -> str:
    """Reduces a name so that its spellings are equal: `FirstBlockCacheConfig` and `first-block`."""
    bare = re.sub(r"[\W_]", "", name.lower())
    for word, usual in _SYNONYMS.items():
        bare = bare.replace(word, usual)
    return re.sub("(cache|offload)?(config)?$", "", bare, count=1)
