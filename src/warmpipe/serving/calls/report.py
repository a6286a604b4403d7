"""What `Attachment.report` says of each component."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from warmpipe.errors import CacheMiss, WarmpipeError
from warmpipe.graph.errors import Disagreement, ModelFault, Opaque, Unsupported
from warmpipe.integrations.components import Component, is_layer
from warmpipe.keys.explain import BUILD_ADVICE
from warmpipe.serving.misses.builder import StillBuilding

COMPILED: Literal["compiled"] = "compiled"

Fate = Literal["compiled"] | WarmpipeError | None
"""How a module's last call went: in a graph, or not and why. `None` before the first."""

_SHOWN_PATHS = 3
_LONE_LAYER = "it is a single layer between the parts"
_ADVICE = {
    StillBuilding: "Call wait(), or go on: the graph serves once it is built.",
    CacheMiss: BUILD_ADVICE,
    Opaque: "Nothing, if you need that. Without it, this would be one graph.",
    Unsupported: "Undo that for the calls that should be compiled.",
    ModelFault: "Change that code to get one graph. retry=True tries again as it is.",
    Disagreement: "Try another version of torch, and report it with the file that is named.",
    WarmpipeError: "Remove that cause; `cachectl doctor` checks the machine.",
}


class Regional(WarmpipeError):
    """The component is served in parts because the user asked for that."""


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


def describe(component: Component, fate: Fate, parts: Mapping[int, Fate]) -> ComponentReport:
    """`parts` are by the ids of their modules, and count only if the last call used them."""
    name = component.name
    if fate is None:
        return ComponentReport(name, "unused", [], [])
    if fate == COMPILED:
        return ComponentReport(name, "whole", [name], [])
    compiled, uncompiled = list[str](), [_uncompiled(name, fate)]
    for path, module in component.module.named_modules(prefix=name) if parts else ():
        own = parts.get(id(module))
        if path == name or (compiled and path.startswith(f"{compiled[-1]}.")):
            continue
        if own == COMPILED:
            compiled.append(path)
        elif own is not None:
            uncompiled.append(_uncompiled(path, own))
        elif is_layer(module):
            uncompiled.append(Uncompiled(path, _LONE_LAYER, "Nothing: a graph would gain nothing."))
    if not compiled:
        return ComponentReport(name, "eager", [], [u for u in uncompiled if u[1] != _LONE_LAYER])
    return ComponentReport(name, "parts", compiled, uncompiled)


def _uncompiled(path: str, error: WarmpipeError) -> Uncompiled:
    if isinstance(error, Regional):
        return Uncompiled(path, str(error), "Leave it out to get one graph.")
    advice = next(text for cls, text in _ADVICE.items() if isinstance(error, cls))
    return Uncompiled(path, str(error).removesuffix(f"\n{advice}"), advice)
