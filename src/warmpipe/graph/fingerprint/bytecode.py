"""Reads a function's code: a digest of what it does, and the outer names that it uses."""

import dis
import functools
import itertools
import types
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from warmpipe.keys.encoding import sha256

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", *_ATTRIBUTE_LOADS)


class Code(NamedTuple):
    digest: str
    """A digest of the code, without its file, its line numbers and its name."""
    globals: tuple[str, ...]
    names: frozenset[str]
    """Every attribute and global that it mentions."""
    strings: frozenset[str]
    """Its string constants, which it may pass to `getattr` as names."""
    handed_on: frozenset[str]
    """The names whose values it uses as a whole, and not just to read an attribute."""
    imports: tuple[str, ...]
    assigns: tuple[str, ...]
    """The global and enclosing variables that it assigns to."""


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> Code:
    return _summary(code, [step for block in blocks(code) for step in dis.get_instructions(block)])


def on_lines(code: types.CodeType, lines: Container[int | None]) -> Code:
    """Like `read`, for just those lines, and without the functions that they define."""
    steps = dis.get_instructions(code)
    return _summary(code, [s for s in steps if s.positions and s.positions.lineno in lines])


def _summary(code: types.CodeType, steps: list[dis.Instruction]) -> Code:
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]

    def operands(*opnames: str) -> list[str]:
        return sorted({step.argval for step in steps if step.opname in opnames})

    enclosing = [name for name in operands("STORE_DEREF") if name in code.co_freevars]
    return Code(
        digest=digest(code),
        globals=tuple(operands("LOAD_GLOBAL", "LOAD_NAME")),
        names=frozenset(step.argval for step in steps if step.opcode in dis.hasname),
        strings=frozenset(_strings(step.argval for step in steps if step.opcode in dis.hasconst)),
        handed_on=frozenset(
            step.argval
            for step, following in itertools.pairwise(steps)
            if step.opname in _NAMED_LOADS and not _reads_attribute(following)
        ),
        imports=tuple(operands("IMPORT_NAME")),
        assigns=(*operands("STORE_GLOBAL", "DELETE_GLOBAL"), *enclosing),
    )


def digest(code: types.CodeType) -> str:
    return sha256(_text(code).encode())[:16]


def names(code: types.CodeType) -> set[str]:
    """The same as `read(code).names`, without the cost of reading the instructions."""
    return {name for block in blocks(code) for name in block.co_names}


def _strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def _reads_attribute(step: dis.Instruction) -> bool:
    return step.opname in _ATTRIBUTE_LOADS and not step.argval.startswith("__")


def blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from blocks(constant)


def _text(value: object) -> str:
    if isinstance(value, types.CodeType):
        arguments = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount)
        names = (value.co_names, value.co_varnames, value.co_freevars)
        body = (value.co_code, value.co_exceptiontable, value.co_consts)
        return _text((arguments, value.co_flags, names, body))
    if isinstance(value, tuple):
        return f"({','.join(map(_text, value))})"
    if isinstance(value, frozenset):  # Its order depends on the hash seed.
        return f"{{{','.join(sorted(map(_text, value)))}}}"
    return repr(value)
