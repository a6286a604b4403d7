"""Says how far an entry is from a request, so that a miss is explained by the right entry.

Counting differences would mislead. A missing package breaks several conditions of the graph that
was built for this very call, while a graph for another size differs in one shape.
"""

from typing import Literal, NamedTuple

from warmpipe.errors import Difference
from warmpipe.keys import explain
from warmpipe.keys.key import MachineKey, Request
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import differences, is_other_release, is_reading

_OF_MODEL = {"component", "force_upcast", "class", "weights dtype", "structure"}
_OF_MACHINE = {name.replace("_", " ") for name in MachineKey.__struct_fields__} | {"mode"}


class Distance(NamedTuple):
    """The least is the nearest. Each field breaks the ties of those before it."""

    kinds: int
    """How many of these three differ: the model, the call, and the machine with its packages."""
    is_other_model: bool
    is_other_call: bool
    is_other_shape: bool
    differences: int
    structure_bytes: int
    """A structure of similar length is likely to be the more similar one."""


def distance(manifest: Manifest, request: Request, structure_bytes: int) -> Distance:
    found = differences(manifest.key, request)
    if any(map(is_other_release, found)):  # It describes the same model in another way.
        found = [each for each in found if each.field != "structure"]
    kinds = set(map(_kind, found))
    return Distance(
        kinds=len(kinds),
        is_other_model="model" in kinds,
        is_other_call="call" in kinds,
        is_other_shape=any(map(explain.is_of_shape, found)),
        differences=len(found),
        structure_bytes=abs(manifest.blobs["structure"].size - structure_bytes),
    )


def _kind(difference: Difference) -> Literal["model", "call", "machine"]:
    field = difference.field
    if field in _OF_MACHINE or field.startswith("option "):
        return "machine"
    if is_reading(difference) or is_other_release(difference):
        return "machine"
    if field in _OF_MODEL or field.endswith(" version"):
        return "model"
    return "call"
