"""Describes a tree of modules."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from warmpipe.graph import internals
from warmpipe.graph.failures import Unsupported
from warmpipe.graph.interception import Forward, is_class_forward, see_through
from warmpipe.graph.state import ecosystem
from warmpipe.graph.state.code import CodeWalker
from warmpipe.graph.state.ecosystem import AdapterSlots
from warmpipe.graph.state.values import Slot

_SKIPPED = (
    internals.MODULE_BOOKKEEPING
    | ecosystem.IGNORED_ATTRIBUTES
    | ecosystem.PLACEMENT_ATTRIBUTES
    | {ecosystem.HOOK_REGISTRY, ecosystem.CONFIG_ATTRIBUTE, "forward"}
)


class ModuleWalker(CodeWalker):
    def walk_root(self, module: torch.nn.Module, forward: Forward) -> None:
        """Describes what `forward` may use. The root's own hooks run outside it."""
        self.is_new(module, "")
        self._module(module, "")
        if not is_class_forward(forward, module):
            self.walk(forward, "forward")
        self.walk_operator_modules()
        self.walk_remainder()

    def walk_object(self, value: Any, path: str) -> None:
        if isinstance(value, torch.nn.Module):
            self._refuse_observers(value, path)
            self._module(value, path)
            forward = vars(value).get("forward")
            if forward is not None and not is_class_forward(see_through(forward), value):
                self.walk(forward, f"{path}.forward")
        else:
            super().walk_object(value, path)

    def walk_attribute(self, owner: object, name: str, path: str) -> None:
        value = vars(owner)[name]
        if self.adapters and name in AdapterSlots.NAME_LISTS:
            if isinstance(value, list):
                self.watch(value)
            self.facts[path] = self.adapters.describe_names(value)
        elif (self.adapters and name == AdapterSlots.NUMBERS) or (
            name == "scale" and ecosystem.is_processor(owner)
        ):
            with self._floats_as_inputs():
                super().walk_attribute(owner, name, path)
        else:
            super().walk_attribute(owner, name, path)

    def _refuse_observers(self, module: torch.nn.Module, path: str) -> None:
        attributes = vars(module)
        for kind in internals.MODULE_HOOKS:
            if attributes[kind]:
                raise Unsupported(f"{path} has a forward hook, which a graph would not call")
            self.watched.containers.append(attributes[kind])
        if internals.is_dynamo_wrapper(attributes.get(internals.CALL_SLOT)):
            raise Unsupported(f"{path} went through torch.compile. Use it or warmpipe, not both")

    def _module(self, module: torch.nn.Module, path: str) -> None:
        attributes, prefix = vars(module), f"{path}." if path else ""
        ecosystem.refuse_hooks(module, path or "the module", is_root=not path)
        if registry := attributes.get(ecosystem.HOOK_REGISTRY):
            self.watched.containers.append(registry.hooks)
        self.facts[f"{prefix}__class__"] = self.describe_class(type(module))
        self.watched.objects.append(module)
        if ecosystem.CONFIG_ATTRIBUTE in attributes:
            self._config(attributes[ecosystem.CONFIG_ATTRIBUTE], f"{prefix}config")

        outer = self.adapters
        if ecosystem.is_adapter_layer(module):
            self.adapters = AdapterSlots(module)
        leftovers = ecosystem.leftovers(module)
        self.walk_attributes(module, prefix, _SKIPPED.union(leftovers) if leftovers else _SKIPPED)
        for kind in internals.MODULE_MEMBERS:
            labels = self._members(attributes[kind], prefix)
            if len(labels) > 1 and kind == "_modules":
                self.facts[f"{prefix}children"] = " ".join(labels)
        self.adapters = outer

    def _members(self, members: dict[str, Any], prefix: str) -> list[str]:
        self.watch(members)
        labels = []
        for name, member in list(members.items()):
            if self.adapters and self.adapters.is_idle(name):
                continue
            label = (self.adapters and self.adapters.slot(name)) or name
            self.walk(member, prefix + label, Slot(members, name))
            if member is not None:  # A removed child reads as a plain `None` does.
                labels.append(label)
        return labels

    def _config(self, config: Any, path: str) -> None:
        """Leaves out the bookkeeping, and takes lists for tuples, as saving a config does."""
        attributes = self.watch_attributes(config) if hasattr(config, "__dict__") else {}
        self.watch(config)
        for name, value in config.items():
            if not name.startswith("_"):
                self.walk(self._frozen(value), f"{path}.{name}")
        for name, value in attributes.items():
            # `config.name = value` sets the attribute and leaves the item.
            if not name.startswith("_") and self._frozen(value) != self._frozen(config.get(name)):
                self.walk(self._frozen(value), f"{path}.{name} attribute")

    def _frozen(self, value: Any) -> Any:
        if isinstance(value, list):
            self.watch(value)
        return tuple(map(self._frozen, value)) if isinstance(value, list | tuple) else value

    @contextlib.contextmanager
    def _floats_as_inputs(self) -> Iterator[None]:
        before, self.floats_are_inputs = self.floats_are_inputs, True
        try:
            yield
        finally:
            self.floats_are_inputs = before


def leads_to_interceptor(forward: Forward, module: torch.nn.Module) -> bool:
    """Whether a `forward` that someone else installed wraps one of ours."""
    walker = ModuleWalker()
    with contextlib.suppress(Unsupported, RecursionError):
        walker.walk_root(module, forward)
        return any(found.module is module and found.handler for found in walker.interceptors)
    return True
