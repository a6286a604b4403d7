"""What `Attachment.report` says of each component."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmpipe.integrations.components import Component, is_layer
from warmpipe.serving.misses.outcomes import InParts, Outcome, Pending, Ready, Refused
from warmpipe.serving.misses.refusals import rule_for

_SHOWN_PATHS = 3
_LONE_LAYER = "it is a single layer between the parts"
_PENDING_ADVICE = "Call wait(), or go on: the graph serves once it is built."


class Uncompiled(NamedTuple):
    """A module whose own code runs in Python. Parts inside it may be compiled."""

    path: str
    reason: str
    advice: str


@dataclass(frozen=True)
class ComponentReport:
    """How a component's last call was served. `str` gives it in a few lines."""

    name: str
    state: Literal["whole", "parts", "eager", "unused"]
    compiled: list[str]
    """The paths of the modules that run as graphs."""
    uncompiled: list[Uncompiled]
    """The component's own reason comes first."""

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
        return "\n".join(lines)

    def _listed(self, paths: list[str]) -> str:
        shown = ", ".join(path.removeprefix(f"{self.name}.") for path in paths[:_SHOWN_PATHS])
        return f"{shown} and {len(paths) - _SHOWN_PATHS} more" if paths[_SHOWN_PATHS:] else shown


def describe(
    component: Component, last: Outcome | None, parts: Mapping[int, Outcome | None]
) -> ComponentReport:
    """Reports on the outcome of the last call. `parts` has the parts', by their modules' ids."""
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
