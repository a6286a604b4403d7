"""Words for messages: why a graph was refused, and how to show a user's values safely."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from warmpipe.errors import ArtifactMismatch, Difference
from warmpipe.keys.conditions import CODE
from warmpipe.keys.key import CHECKS, CallKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import describe, is_reading, mapping_differences
from warmpipe.keys.recipe import FINGERPRINT_VERSION
from warmpipe.keys.summary import LORA, STORAGE_FACTS, FactDifference, summarized

BUILD_ADVICE = 'Build it with attach(on_miss="compile") or `cachectl build`.'
MAY_NEED_NO_COMPILER = "If the model still computes the same, a build needs no compiler."
INSTALLED, NOT_INSTALLED = "installed", "not installed"
"""The two sides of a difference whose field is a package."""
WITHOUT_NEAREST = {
    "no entry": "The cache had no graph for a module of this class.",
    "damaged entry": "Its graph in the cache was damaged.",
    "newer entry": "Its graph in the cache was written by a newer release.",
    "untrusted entry": "A remote had its graph, but not with a trusted signature.",
    "remote fault": "The cache had no graph for it, and a remote failed.",
    "hung cache": "The cache did not answer.",
}
"""The reasons for a miss that is not explained by how an entry differs."""

_DIGEST = re.compile(r"\b(?:[0-9a-f]{64}|(?=[0-9]*[a-f])[0-9a-f]{16})\b")
_OF_GROUP = ("members of ", "back end of ")  # These variables hold digests too.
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


def adapters(structure: bytes) -> dict[str, object]:
    """A module's adapters, as in `{"LoRA on to_q (2 layers)": "rank 4"}`."""
    causes = summarized(_fact_differences(b"{}", structure))
    return {field: rank for field, _, rank in causes if field.startswith(LORA)}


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
    width = max((len(printable(each.field)) for each in chosen if not _in_words(each)), default=0)
    lines = []
    for each in chosen:
        values = (
            f"{printable(each.field):<{width}}    cached {each.cached}, requested {each.requested}"
        )
        lines.append(printable(f"  {_in_words(each) or values}"))
    if len(found) > len(chosen):
        lines.append(f"  and {len(found) - len(chosen)} more")
    return "\n".join(lines)


def in_one_line(found: Sequence[Difference]) -> str:
    """The first causes, and how many more there are."""
    found = summarized(found)
    shown = []
    for each in found[:_MAX_IN_A_LINE]:
        field, old, new = (shortened(str(part), 60) for part in each)
        shown.append(_in_words(each) or f"{field} (cached {old}, requested {new})")
    more = f" and {len(found) - len(shown)} more" if len(found) > len(shown) else ""
    return printable(", ".join(shown) + more)


def reason(cause: Difference) -> str:
    """What `cachectl stats` calls a miss, given the first of its summarized differences."""
    if NOT_INSTALLED in (cause.cached, cause.requested):
        return f"{cause.field} is {cause.requested}"
    if cause.field.startswith(LORA):
        return LORA
    return cause.field


def _in_words(difference: Difference) -> str | None:
    """A sentence for a difference whose two values would tell a reader nothing."""
    field, cached, requested = difference
    if requested == NOT_INSTALLED:
        return f"{field} is not installed here, but was at the build"
    if cached == NOT_INSTALLED:
        return f"{field} is installed here, but was not at the build"
    if is_reading(difference) and field.startswith(CODE):
        return f"the {field} is not the build's: it is patched, not imported or of another version"
    if is_reading(difference):
        return f"the {field} is not the same here as at the build"
    if field.startswith(_OF_GROUP):
        return f"the {field} must be the same as at the build"
    old, new = str(cached), str(requested)
    is_digest = old != new and _DIGEST.sub("", old) == _DIGEST.sub("", new)
    if is_digest and field not in ("content", "revision"):  # `cachectl list` can filter by those.
        return f"{field} is not the same here as at the build"
    return None


def refusal(
    manifest: Manifest,
    found: Sequence[Difference],
    advice: str = BUILD_ADVICE,
    cited_id: str | None = None,
) -> ArtifactMismatch:
    """The error for an entry that does not fit. `cited_id` takes the place of the entry's own."""
    component = printable(manifest.key.model.component)
    heading = f"refusing cached graph {(cited_id or manifest.id)[:8]} for {component}:"
    if (version := manifest.key.recipe.fingerprint) != FINGERPRINT_VERSION:
        # The two releases describe a model in different ways, so other fields would mislead.
        found = [Difference("fingerprint version", version, FINGERPRINT_VERSION)]
        advice = f"{_EARLIER if version < FINGERPRINT_VERSION else _NEWER}\n{advice}"
    elif any(difference.field == CHECKS for difference in found):
        advice = f"{_EARLIER}\n{advice}"
    causes = summarized(found) or list(found)
    error = ArtifactMismatch(f"{heading}\n{table(causes)}\n{advice}", found)
    error.causes = causes
    return error
