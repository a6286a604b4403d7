"""The notation of a plan's `setup` and `needs`. It looks like Python, and is only ever parsed.

A value is a literal, a tensor such as `float32[1, 4, 8, 8]`, or a name with arguments such as
`SlicedAttnProcessor(slice_size=2)`. Each class here writes itself with `repr` or `str`.
"""

import ast
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

MAX_LENGTH = 32_000
STAND_INS = (-0.61, 0.61, 1.61)
"""What a record has in place of a scale that is negative, below 1 or above 1."""

METHODS = (
    *("add_lora", "enable_attention_slicing", "enable_freeu", "enable_slicing", "enable_tiling"),
    *("enable_forward_chunking", "fuse_qkv_projections", "register_to_config"),
    *("set_attention_backend", "to"),
)
"""What a step may call. Steps come from other machines, so none may touch a file."""

PAG_LAYERS = "pag_applied_layers"
"""The one setting of a pipeline itself that changes its components."""

_PATH = r"[A-Za-z*][\w*]*(?:\.[A-Za-z0-9*][\w*]*)*"
_STEP = re.compile(rf"({_PATH})\s*(?:=(.*)|(\(.*))", re.DOTALL)
_NEED = re.compile(
    rf"({_PATH})(\(.*?\))\s*#((?: [0-9a-f]{{8}})+)"
    r"(?: zeros ([0-9a-f]+))?(?: revision ([0-9a-f]+))?(?: in parts: (.*))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Shape:
    """A tensor without its values. One that is on the CPU beside a GPU is inside `cpu(...)`."""

    dtype: str
    sizes: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.sizes)) or '()'}]"


@dataclass(frozen=True)
class Called:
    """A class, a method or a component, with its arguments."""

    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        named = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"{self.name}({', '.join([*map(repr, self.args), *named])})"


@dataclass(frozen=True)
class Step:
    """One change to a loaded pipeline: `owner.name = value`, or `owner.name(...)`."""

    text: str
    owner: str = field(compare=False)
    """A path from the pipeline, in which `*` stands for any text. It is empty for the pipeline."""
    name: str = field(compare=False)
    value: Any = field(compare=False)
    is_call: bool = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        text = _limited(text)
        parts = _STEP.fullmatch(text)
        if not parts:
            raise ValueError("Write each step like vae.enable_tiling() or vae.use_slicing = True")
        owner, _, name = parts[1].rpartition(".")
        if parts[3] and name not in METHODS:
            raise ValueError(f"A step may call {', '.join(METHODS)}. For more, use prepare")
        value = _value(name + parts[3] if parts[3] else parts[2])
        if not (owner or isinstance(value, Called) or name == PAG_LAYERS):
            raise ValueError("Give a component as its class and config, like vae = AutoencoderKL()")
        return cls(text, owner, name, value, is_call=bool(parts[3]))

    @property
    def makes_up_weights(self) -> bool:
        if self.is_call:
            return self.name == "add_lora"
        # Of the attention processors, only an IP-Adapter's has weights.
        is_plain_processor = self.name == "processor" and "IPAdapter" not in self.text
        return isinstance(self.value, Called) and not is_plain_processor


@dataclass(frozen=True)
class Need:
    """One call of a component, and the graphs that it asked for."""

    call: str
    """Such as `vae.decoder(float32[1, 4, 8, 8])`."""
    keys: tuple[str, ...]
    """Digests of the keys, less the machine and the versions. A call in parts has several."""
    zeros: int = 0
    """A bit for each of the module's scales, which is set if that scale was 0."""
    revision: str = field(default="", compare=False)
    """A digest of the revision, if the program takes no graph of another one."""
    why_in_parts: str = field(default="", compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (parts := _NEED.fullmatch(_limited(text))):
            raise ValueError("Leave each need as `cachectl plan` wrote it, or remove it")
        keys, zeros = tuple(parts[3].split()), int(parts[4] or "0", 16)
        need = cls(parts[1] + parts[2], keys, zeros, parts[5] or "", parts[6] or "")
        need.arguments()
        return need

    @property
    def component(self) -> str:
        return self.call.partition("(")[0]

    def arguments(self) -> Called:
        called = _value("call" + self.call.removeprefix(self.component))
        if not isinstance(called, Called):
            raise ValueError("Leave each need as `cachectl plan` wrote it, or remove it")
        return called

    def __str__(self) -> str:
        zeros = f" zeros {self.zeros:x}" if self.zeros else ""
        revision = f" revision {self.revision}" if self.revision else ""
        why = f" in parts: {self.why_in_parts}" if self.why_in_parts else ""
        return f"{self.call} # {' '.join(self.keys)}{zeros}{revision}{why}"


def stand_in(number: float) -> float:
    """A number that code treats like this one, as long as it compares it only with 0 and 1."""
    if number in (0, 1):
        return abs(number)
    negative, small, large = STAND_INS
    if number > 1:
        return large
    return small if number > 0 else negative


def is_literal(value: object) -> bool:
    """Whether `repr` writes the value in this notation."""
    if type(value) is dict:
        return is_literal([*value.items()])
    if type(value) is list or type(value) is tuple:
        return all(map(is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _limited(text: object) -> str:
    if not isinstance(text, str) or len(text) > MAX_LENGTH:
        raise ValueError(f"Write each as text of at most {MAX_LENGTH} characters")
    return text.strip()


def _value(text: str) -> Any:
    try:
        return _read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(
            "Write its values as in Python, such as True, None, 0.5, 'text' or [1, 2]"
        ) from None


def _read(node: ast.expr | None) -> Any:
    match node:
        case ast.Call(ast.Name(name), args, keywords) if all(each.arg for each in keywords):
            kwargs = {str(each.arg): _read(each.value) for each in keywords}
            return Called(name, tuple(map(_read, args)), kwargs)
        case ast.Subscript(ast.Name(dtype), index):
            sizes = _read(index)
            return Shape(dtype, tuple(map(int, sizes if isinstance(sizes, tuple) else [sizes])))
        case ast.List(items):
            return [*map(_read, items)]
        case ast.Tuple(items):
            return tuple(map(_read, items))
        case ast.Dict(keys, values):
            return dict(zip(map(_read, keys), map(_read, values), strict=True))
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ValueError(node)
