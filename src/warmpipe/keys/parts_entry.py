"""The entry that says that a module has no graph of its own, and is served in parts.

It is stored, shipped and signed like a graph. A machine that has this entry goes straight to the
parts' graphs, without tracing the whole module to find out that it must.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from warmpipe.keys import package
from warmpipe.keys.conditions import Expression
from warmpipe.keys.encoding import Strict, canonical
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Blobs, read_blob

SUFFIX = " in parts"


class _Note(Strict, frozen=True):
    reason: str


def key_for(key: Key) -> Key:
    """The key with a suffix on its component, so that no search for a graph finds this entry."""
    return replace(key, model=replace(key.model, component=key.model.component + SUFFIX))


def covering(key: Key, conditions: Sequence[Expression], *, any_size: bool) -> Key:
    """The key of an entry that covers every call like this one that meets the conditions."""
    tensors = {
        name: replace(tensor, shape=[None] * len(tensor.shape)) if any_size else tensor
        for name, tensor in key.call.tensors.items()
    }
    return replace(key_for(key), call=replace(key.call, tensors=tensors, conditions=[*conditions]))


def blobs_for(reason: str, structure: bytes) -> Blobs:
    interface = canonical(_Note(without_paths(reason)))
    return {"package": package.pack({}), "interface": interface, "structure": structure}


def without_paths(reason: str) -> str:
    """The reason up to the clause that has its first slash. It may quote any library's error.

    The rest goes too, because a path may have spaces, and nothing shows where it ends.
    """
    start, slash, _ = reason.partition("/")
    if not slash:
        return reason
    clauses, colon, _ = start.rpartition(": ")
    kept = clauses + colon or start[: start.rfind(" ") + 1]
    return f"{kept}(a text with a path is left out)"


def reason_in(blobs: Blobs) -> str:
    return printable(read_blob(blobs["interface"], _Note).reason)
