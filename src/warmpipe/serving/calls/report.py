"""What `Attachment.report` says of each component."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from warmpipe.integrations.components import Component, is_layer
from warmpipe.serving.misses.outcomes import InParts, Outcome, Pending, Ready, Refused
from warmpipe.serving.misses.refusals import rule_for
from warmpipe.store.contents.counters import CallOutcome
from warmpipe.system import forks

_SHOWN_PATHS = 3
_MAX_REASONS = 32
_OUTCOMES = {"parts": "in parts"}
_LONE_LAYER = "it is a single layer between the parts"
_PENDING_ADVICE = "Call wait(), or go on: the graph serves once it is built."


class Uncompiled(NamedTuple):
    """A module whose own code runs in Python. Parts inside it may be compiled."""

    path: str
    reason: str
    advice: str


class Calls(NamedTuple):
    """A number of calls that had one outcome, for one reason."""

    outcome: CallOutcome
    reason: str
    times: int


class History:
    """How all of a component's calls were served."""

    def __init__(self) -> None:
        self._lock = forks.ChildSafeLock()
        self._counts: Counter[tuple[CallOutcome, str]] = Counter()

    def add(self, outcome: CallOutcome, why: InParts | Pending | Refused | None) -> None:
        reason = str(why.reason) if isinstance(why, InParts | Refused) else label(why)
        with self._lock():
            if (outcome, reason) not in self._counts and len(self._counts) >= _MAX_REASONS:
                reason = label(why)  # Each size that misses has a message of its own.
            self._counts[outcome, reason] += 1

    def calls(self) -> list[Calls]:
        with self._lock():
            return [Calls(*kind, times) for kind, times in self._counts.most_common()]


def label(why: InParts | Pending | Refused | None) -> str:
    """The kind of reason for having no graph, as `cachectl stats` calls it."""
    if isinstance(why, InParts | Refused):
        return rule_for(why.reason).label
    return "building" if why else ""


@dataclass(frozen=True)
class ComponentReport:
    """How a component's calls were served: the last in detail, and all of them in numbers.

    `str` gives it in a few lines.
    """

    name: str
    state: Literal["whole", "parts", "eager", "unused"]
    compiled: list[str]
    """The paths of the modules that run as graphs."""
    uncompiled: list[Uncompiled]
    """The component's own reason comes first."""
    calls: list[Calls] = field(default_factory=list, compare=False)
    """All calls since `attach`, the most frequent kind first."""

    def __str__(self) -> str:
        heading = {"whole": "compiled whole", "parts": "compiled in parts", "unused": "not called"}
        lines = [f"{self.name}: {heading.get(self.state, self.state)}"]
        if self.state == "parts":
            lines.append(f"  compiled: {self._listed(self.compiled)}")
        alike = defaultdict(list)
        for path, reason, advice in self.uncompiled:
            alike[reason, advice].append(path)
        for (reason, advice), paths in alike.items():
            why = reason.replace("\n", "\n    ")
            lines += [f"  in Python: {self._listed(paths)}", f"    why: {why}"]
            lines.append(f"    to do: {advice}")
        if len(self.calls) > 1:
            lines[0] += ", in its last call"
            lines.append(f"  of all {sum(each.times for each in self.calls)} calls:")
            for outcome, reason, times in self.calls:
                why = reason and f": {reason}".replace("\n", "\n      ")
                lines.append(f"    {times} {_OUTCOMES.get(outcome, outcome)}{why}")
        return "\n".join(lines)

    def _listed(self, paths: list[str]) -> str:
        shown = ", ".join(path.removeprefix(f"{self.name}.") for path in paths[:_SHOWN_PATHS])
        return f"{shown} and {len(paths) - _SHOWN_PATHS} more" if paths[_SHOWN_PATHS:] else shown


def describe(
    component: Component, last: Outcome | None, parts: Mapping[int, Outcome | None], calls: History
) -> ComponentReport:
    """`last` is the outcome of the last call. `parts` has the parts', by their modules' ids."""
    return replace(_of_last_call(component, last, parts), calls=calls.calls())


def _of_last_call(
    component: Component, last: Outcome | None, parts: Mapping[int, Outcome | None]
) -> ComponentReport:
    name = component.name
    if last is None:
        return ComponentReport(name, "unused", [], [])
    if isinstance(last, Ready):
        return ComponentReport(name, "whole", [name], [])
    compiled, uncompiled = list[str](), [_uncompiled(name, component.kind, last)]
    in_parts = isinstance(last, InParts)
    for path, module in component.module.named_modules(prefix=name) if in_parts else ():
        own = parts.get(id(module))
        if path == name or (compiled and path.startswith(f"{compiled[-1]}.")):
            continue
        if isinstance(own, Ready):
            compiled.append(path)
        elif own is not None:
            uncompiled.append(_uncompiled(path, f"{component.kind}.{type(module).__name__}", own))
        elif is_layer(module):
            uncompiled.append(Uncompiled(path, _LONE_LAYER, "Nothing: a graph would gain nothing."))
    if not compiled:
        return ComponentReport(name, "eager", [], [u for u in uncompiled if u[1] != _LONE_LAYER])
    return ComponentReport(name, "parts", compiled, uncompiled)


def _uncompiled(path: str, kind: str, outcome: InParts | Pending | Refused) -> Uncompiled:
    if isinstance(outcome, Pending):
        return Uncompiled(path, f"{kind} is being compiled", _PENDING_ADVICE)
    advice = rule_for(outcome.reason).advice
    return Uncompiled(path, str(outcome.reason).removesuffix(f"\n{advice}"), advice)
