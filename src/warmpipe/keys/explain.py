"""Words for messages: why a graph was refused, and how to show a user's values safely."""

import difflib
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from warmpipe.errors import ArtifactMismatch, Difference
from warmpipe.keys.key import CHECKS, CallKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import describe, mapping_differences
from warmpipe.keys.recipe import FINGERPRINT_VERSION
from warmpipe.keys.summary import STORAGE_FACTS, FactDifference, summarized

BUILD_ADVICE = 'Build it with attach(on_miss="compile") or `cachectl build`.'
_EARLIER = (
    "An earlier release of warmpipe built it, and such a graph may give wrong results. "
    "Rebuild it with `cachectl build MODEL` or `cachectl build --plan FILE`."
)
_NEWER = "A newer release of warmpipe built it. Upgrade warmpipe to use it."
_MAX_LINES, _MAX_IN_A_LINE = 12, 2
_MAX_INPUTS = 8


def printable(value: object) -> str:
    """The text with its control characters escaped, so that a terminal won't obey them."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int = 100) -> str:
    """The start and the end of a text that is too long for a message."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def quoted(value: object) -> str:
    """A user's value in quotes, shortened to fit in a message."""
    return shortened(repr(value))


def suggestion(name: str, known: Collection[str]) -> str | None:
    """Asks "Did you mean ...?" if one of the known names is close to this one."""
    close = difflib.get_close_matches(name[:100], known, 1)
    return f"Did you mean {close[0]!r}?" if close else None


def with_structure(found: Iterable[Difference], cached: bytes, wanted: bytes) -> list[Difference]:
    """Replaces a difference in the structure's digest with the facts that differ in its blobs.

    The facts follow the other fields, except that quantization and casting come first.
    """
    found = list(found)
    others = [difference for difference in found if difference.field != "structure"]
    details = _fact_differences(cached, wanted) if len(others) < len(found) else []
    if not details:
        return found
    if any(difference.field == "weights dtype" for difference in others):
        details = [difference for difference in details if not difference.field.endswith(" dtype")]
    return sorted(others + details, key=lambda difference: difference.field not in STORAGE_FACTS)


def _fact_differences(cached: bytes, wanted: bytes) -> list[Difference]:
    """Compares two `structure` blobs by path. Finds nothing if either can't be read."""
    try:
        old, new = (msgspec.json.decode(blob, type=dict[str, str]) for blob in (cached, wanted))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    return [FactDifference(*difference) for difference in mapping_differences(old, new)]


def inputs(call: CallKey) -> str:
    """A sentence that gives the dtypes and shapes of a call's tensors, the main ones first."""
    tensors = sorted(call.tensors.items(), key=lambda t: (_is_nested(t[0]), -len(t[1].shape)))
    named = [
        f"{name} {describe(replace(tensor, dtypes=tensor.dtypes[:1]))}"
        for name, tensor in tensors[:_MAX_INPUTS]
    ]
    more = f" and {len(tensors) - len(named)} more" if len(tensors) > len(named) else ""
    return printable(f"The call has {', '.join(named) or 'no tensors'}{more}.")


def is_of_shape(difference: Difference) -> bool:
    return difference.field.endswith(" shape") and not isinstance(difference, FactDifference)


def _is_nested(name: str) -> bool:
    """Whether an input is an item inside an argument, like the tensors of a frame cache."""
    return "[" in name


def table(found: Sequence[Difference]) -> str:
    """A table with a line for each cause. If it is cut short, it still shows a differing shape."""
    found = summarized(found)
    chosen = found[:_MAX_LINES]
    shape = min(filter(is_of_shape, found), key=lambda each: _is_nested(each.field), default=None)
    if shape and shape not in chosen:
        chosen[-1] = shape
    shown = [[printable(part) for part in difference] for difference in chosen]
    width = max((len(field) for field, _, _ in shown), default=0)
    lines = [f"  {field:<{width}}    cached {old}, requested {new}" for field, old, new in shown]
    if len(found) > len(shown):
        lines.append(f"  and {len(found) - len(shown)} more")
    return "\n".join(lines)


def in_one_line(found: Sequence[Difference]) -> str:
    """The first causes, and how many more there are."""
    found = summarized(found)
    short = ([shortened(str(part), 60) for part in each] for each in found[:_MAX_IN_A_LINE])
    shown = [f"{field} (cached {old}, requested {new})" for field, old, new in short]
    more = f" and {len(found) - len(shown)} more" if len(found) > len(shown) else ""
    return printable(", ".join(shown) + more)


def refusal(
    manifest: Manifest, found: Sequence[Difference], advice: str = BUILD_ADVICE
) -> ArtifactMismatch:
    component = printable(manifest.key.model.component)
    heading = f"refusing cached graph {manifest.id[:8]} for {component}:"
    if (version := manifest.key.recipe.fingerprint) != FINGERPRINT_VERSION:
        # The two releases describe a model in different ways, so other fields would mislead.
        found = [Difference("fingerprint version", version, FINGERPRINT_VERSION)]
        advice = f"{_EARLIER if version < FINGERPRINT_VERSION else _NEWER}\n{advice}"
    elif any(difference.field == CHECKS for difference in found):
        advice = f"{_EARLIER}\n{advice}"
    return ArtifactMismatch(f"{heading}\n{table(found)}\n{advice}", found)
