"""Puts differences into words."""

import difflib
from collections.abc import Collection, Iterable, Sequence

import msgspec

from warmpipe.errors import ArtifactMismatch, Difference
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import mapping_differences

BUILD_ADVICE = 'Build it with attach(on_miss="compile") or `cachectl build`.'
_MAX_LINES = 12


def printable(value: object) -> str:
    """Text from a manifest, with control characters spelled out so a terminal won't obey them."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int = 100) -> str:
    """The start and the end of a text that is too long for a message."""
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-(limit // 2) :]}"


def quoted(value: object) -> str:
    """A user's value, as a message shows it."""
    return shortened(repr(value))


def suggestion(name: str, known: Collection[str]) -> str | None:
    """A question that names the nearest of the known names, if one is near."""
    close = difflib.get_close_matches(name[:100], known, 1)
    return f"Did you mean {close[0]!r}?" if close else None


def structure_differences(cached: bytes, wanted: bytes) -> list[Difference]:
    """Compares two `structure` blobs by path. Finds nothing if either can't be read."""
    try:
        old, new = (msgspec.json.decode(blob, type=dict[str, str]) for blob in (cached, wanted))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []
    return list(mapping_differences(old, new))


def with_structure(found: Iterable[Difference], cached: bytes, wanted: bytes) -> list[Difference]:
    """Spells out the difference between two structure digests, after the other fields."""
    found = list(found)
    others = [difference for difference in found if difference.field != "structure"]
    if len(others) == len(found):
        return found
    details = structure_differences(cached, wanted)
    if not details:
        return found
    if any(difference.field == "weights dtype" for difference in others):
        details = [difference for difference in details if not difference.field.endswith(" dtype")]
    return others + details


def table(found: Sequence[Difference]) -> str:
    shown = [[printable(part) for part in difference] for difference in found[:_MAX_LINES]]
    width = max((len(field) for field, _, _ in shown), default=0)
    lines = [f"  {field:<{width}}    cached {old}, requested {new}" for field, old, new in shown]
    if len(found) > len(shown):
        lines.append(f"  and {len(found) - len(shown)} more")
    return "\n".join(lines)


def refusal(
    manifest: Manifest, found: Sequence[Difference], advice: str = BUILD_ADVICE
) -> ArtifactMismatch:
    component = printable(manifest.key.model.component)
    heading = f"refusing cached graph {manifest.id[:8]} for {component}:"
    return ArtifactMismatch(f"{heading}\n{table(found)}\n{advice}", found)
