"""Reduces the differences between two structures to their causes.

One change, such as another LoRA, shows in hundreds of facts.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from warmpipe.errors import Difference
from warmpipe.keys.matching import ABSENT, is_other_release

STORAGE_FACTS = ("quantization", "layerwise casting")
"""Facts about how weights are stored. A change in one changes every layer it applies to."""

LORA = "LoRA"
"""How the field of an adapter's line begins."""

_RANK = re.compile(r"(?:(?P<layer>.*)\.)?r\[<adapter (?P<index>[0-9]{1,9})>\]")
_OF_WEIGHT = re.compile(r"(?:^|\.)(?:weight|bias)\b| hooks$")
_CLASS = ".__class__"
_MAX_TARGETS = 4
_MAX_VARIETIES = 3


class FactDifference(Difference):
    """A difference within the structure. Its field is a path from the module."""

    __slots__ = ()


def summarized(found: Sequence[Difference]) -> list[Difference]:
    """One difference for each cause, in this order: storage, key fields, adapters, other facts."""
    facts: list[Difference] = [each for each in found if isinstance(each, FactDifference)]
    fields = [each for each in found if not isinstance(each, FactDifference)]
    storage = [each for each in facts if each.field in STORAGE_FACTS]
    ranks = [(match, each) for each in facts if (match := _RANK.fullmatch(each.field))]

    rest = _without_adapters(facts, ranks)
    if storage:
        rest = _without_storage(rest)
        fields = [each for each in fields if not _is_cast(each)]
    rest = _without_insides(rest)
    if len(rest) < len(facts):  # Changed layers explain added or missing code and libraries.
        rest = [each for each in rest if not (each.field.startswith("<") and _is_one_sided(each))]
        fields = [e for e in fields if not (e.field.endswith(" version") and _is_one_sided(e))]
    rest = _without_code_of(filter(is_other_release, fields), rest)
    kept = [Difference(field, _or_none(old), _or_none(new)) for field, old, new in storage]
    return [*kept, *fields, *_adapter_lines(ranks), *_grouped(rest)]


def _adapter_lines(ranks: Iterable[tuple[re.Match[str], Difference]]) -> Iterator[Difference]:
    """Lines for each adapter: one for layers whose rank differs, one each for added and removed."""
    groups = defaultdict(list)
    for match, each in ranks:
        groups[int(match["index"]), each.cached == ABSENT, each.requested == ABSENT].append(
            (match["layer"] or "self", each)
        )
    for (index, is_new, is_gone), members in groups.items():
        targets = sorted({_layer_name(layer) for layer, _ in members})
        named = ", ".join(targets[:_MAX_TARGETS]) + (", ..." if targets[_MAX_TARGETS:] else "")
        count = f" ({len(members)} layers)" if len(members) > 1 else ""
        old = _span(each.cached for _, each in members)
        new = _span(each.requested for _, each in members)
        yield Difference(
            f"{LORA} {f'{index + 1} ' if index else ''}on {named}{count}",
            "none" if is_new else f"rank {old}",
            "none" if is_gone else f"rank {new}" if is_new else new,
        )


def _without_adapters(
    facts: list[Difference], ranks: Sequence[tuple[re.Match[str], Difference]]
) -> list[Difference]:
    resized = {match["layer"] or "" for match, _ in ranks}
    wrapped = {match["layer"] or "" for match, each in ranks if _is_one_sided(each)}
    return [
        each
        for each in facts
        if not _is_within(each.field, resized if "<adapter " in each.field else wrapped)
    ]


def _without_storage(facts: list[Difference]) -> list[Difference]:
    matches = [(each, _OF_WEIGHT.search(each.field)) for each in facts]
    layers = {each.field[: match.start()] for each, match in matches if match} - {""}
    return [
        each
        for each, match in matches
        if not (match or each.field.startswith(STORAGE_FACTS) or _is_one_sided(each))
        and not _is_within(each.field, layers)
    ]


def _without_code_of(releases: Iterable[Difference], facts: list[Difference]) -> list[Difference]:
    """Drops the facts about a library's own code, if that library has another version."""
    starts = tuple(f"<{each.field.removesuffix(' version')}." for each in releases)
    return [each for each in facts if not each.field.startswith(starts)]


def _without_insides(facts: list[Difference]) -> list[Difference]:
    """Drops the facts inside a submodule that is missing or of another class."""
    replaced = {each.field.removesuffix(_CLASS) for each in facts if each.field.endswith(_CLASS)}
    return [each for each in facts if not _is_within(each.field.removesuffix(_CLASS), replaced)]


def _grouped(facts: Iterable[Difference]) -> Iterator[Difference]:
    """Merges the lines for one attribute in many layers, and shows the first layer's path."""
    by_attribute: dict[str, dict[object, list[Difference]]] = defaultdict(lambda: defaultdict(list))
    for each in facts:
        by_attribute[each.field.rpartition(".")[2]][each.cached, each.requested].append(each)
    for varieties in by_attribute.values():
        groups, word = [*varieties.values()], "more"
        if len(groups) > _MAX_VARIETIES:
            groups, word = [[each for group in groups for each in group]], "similar"
        for first, *others in groups:
            more = f" and {len(others)} {word}" if others else ""
            yield first._replace(field=first.field + more)


def _is_within(field: str, modules: Collection[str]) -> bool:
    return "" in modules or any(
        field[: dot.start()] in modules for dot in re.finditer(r"\.", field)
    )


def _is_one_sided(difference: Difference) -> bool:
    return ABSENT in (difference.cached, difference.requested)


def _is_cast(difference: Difference) -> bool:
    return difference.field == "weights dtype" and "float8" in f"{difference[1:]}"


def _or_none(value: object) -> object:
    return "none" if value == ABSENT else value


def _layer_name(path: str) -> str:
    """The name that an adapter's config would target, such as `to_q` or `to_out.0`."""
    parts = path.split(".")
    return ".".join(parts[-2:]) if parts[-1].isdigit() else parts[-1]


def _span(ranks: Iterable[object]) -> str:
    ordered = sorted({*map(str, ranks)}, key=lambda rank: (len(rank), rank))
    return ordered[0] if len(ordered) == 1 else f"{ordered[0]} to {ordered[-1]}"
