"""Tells which entries of earlier releases may be wrong. They stay in a cache, and stop serving.

Commit aeeb06b did not check all that code can ask about a tensor or a process group. The models of
diffusers and transformers ask none of it on one rank, so their graphs go on serving. Any other
graph must have the condition `MARK`, which says that it was built with those checks.
"""

import re
from collections.abc import Iterator

from warmpipe.errors import Difference
from warmpipe.keys import conditions, parts_entry
from warmpipe.keys.key import CHECKS, Key

MARK = [">=", CHECKS, 2]

_EARLIER = Difference(CHECKS, "an earlier release's", "this release's")
_STOCK = {"torch", "numpy", "diffusers", "transformers", "peft", "accelerate", "huggingface_hub"}
_STOCK |= {"torchao", "bitsandbytes", "optimum", "gguf", "kernels", "packaging"}
_NO_RANKS = ["==", conditions.WORLD_SIZE, 0]
_USERS_CODE = "code "
_HELD_TWICE = re.compile(r"same as .*[.\[]")


def differences(key: Key, structure: bytes) -> Iterator[Difference]:
    """Yields a difference for a graph that may be wrong. `structure` is that of its module."""
    is_graph = not key.model.component.endswith(parts_entry.SUFFIX)
    if is_graph and MARK not in key.call.conditions and needs_mark(key, structure):
        yield _EARLIER


def doubts(in_parts: Key) -> list[Difference]:
    """A difference if an earlier comparison has sent a module to its parts, maybe wrongly.

    Such an entry is for one size. One for a fault of the model is for every size.
    """
    return [] if in_parts.call.dynamic or MARK in in_parts.call.conditions else [_EARLIER]


def needs_mark(key: Key, structure: bytes) -> bool:
    """Whether the graph has code that is not stock, works among ranks, or may fill an alias."""
    names = conditions.all_variables(key.call.conditions)
    packages = {*map(conditions.package_read, names)} - {None}
    packages.update(library.partition(".")[0] for library in key.module.libraries)
    values = key.call.values.values()
    return (
        not packages <= _STOCK
        or f'":"{_USERS_CODE}'.encode() in structure
        or any(value.startswith(_USERS_CODE) or _HELD_TWICE.match(value) for value in values)
        or (conditions.WORLD_SIZE in names and _NO_RANKS not in key.call.conditions)
    )
