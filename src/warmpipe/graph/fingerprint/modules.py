"""Describes a tree of modules."""

from collections.abc import Callable, Set
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.utils.weight_norm import WeightNorm

from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.code import CodeWalker
from warmpipe.graph.fingerprint.literals import has_path, literal
from warmpipe.graph.fingerprint.passthrough import Forward, is_class_forward, see_through
from warmpipe.graph.fingerprint.values import Place
from warmpipe.graph.ranks import groups
from warmpipe.graph.torch_compat import internals


class ModuleWalker(CodeWalker):
    """Describes modules as torch alone knows them. A subclass adds what other libraries do."""

    bookkeeping = internals.MODULE_BOOKKEEPING | {"forward"}

    def __init__(self) -> None:
        super().__init__()
        self.holders: dict[str, Any] = {}
        """By path, the dicts and lists in which a call may leave state."""
        self.holding: dict[str, object] = {}
        """By the same paths, the objects that those belong to."""
        self.stand_ins: dict[int, Forward] = {}
        """For each `forward` that would change the weights, by its id, what a copy runs instead."""
        self.weight_norms: list[tuple[torch.nn.Module, WeightNorm]] = []
        self.code_reaches_holder = False
        """Whether a function refers to one of the holders, so that it would not see a copy."""
        self._skipped = self.bookkeeping | groups.fsdp_state()

    def is_new(self, value: object, path: str) -> bool:
        if not super().is_new(value, path):
            self.code_reaches_holder |= (
                self._inside_code and self._seen[id(value)][0] in self.holders
            )
            return False
        if not (self._inside_code or self.renames or isinstance(value, torch.Tensor)):
            if type(value) in (dict, list):
                self.holders[path] = value
            elif isinstance(value, torch.nn.Module):
                self.holders[path] = vars(value)
                self.holders[f"{path}._buffers"] = vars(value)["_buffers"]
            elif hasattr(value, "__dict__") and not isinstance(value, dict | list):
                self.holders[path] = vars(value)
            if path in self.holders:
                self.holding[path] = value
        return True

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
            self._module(value, path)
            self.walk_forward(value, vars(value).get("forward"), path)
        else:
            super().walk_object(value, path)

    def walk_forward(self, module: torch.nn.Module, forward: Forward | None, path: str) -> None:
        """Describes what a submodule has in the place of its class's `forward`."""
        if forward is not None and not is_class_forward(see_through(forward), module):
            self.walk(forward, f"{path}.forward")

    def walk_hook(self, hook: object, path: str) -> Set[str]:
        """Describes a submodule's hook, and returns the attributes that it sets for each call."""
        if groups.is_parallel_hook(hook):
            self._parallel_hook(hook, f"{path} hook")
            return set()
        if type(hook) is not WeightNorm:
            raise Unsupported(f"{path} has a forward hook, which a graph would not call")
        self.walk(hook, f"{path} hook of {hook.name}")
        return {hook.name}

    def walk_contents(self, module: torch.nn.Module, path: str, skipped: Set[str]) -> None:
        """Describes a module's attributes, but for the skipped ones, and then its members."""
        prefix = f"{path}." if path else ""
        self.walk_attributes(module, prefix, skipped)
        for kind in internals.MODULE_MEMBERS:
            labels = self._members(vars(module)[kind], prefix)
            if len(labels) > 1 and kind == "_modules":
                self.facts[f"{prefix}children"] = " ".join(labels)

    def _module(self, module: torch.nn.Module, path: str) -> None:
        try:
            recomputed = self._hooks(module, path) if path else ()
            self.watched.objects.append(module)
            self.facts[f"{path}.__class__" if path else "__class__"] = self.describe_class(
                type(module)
            )
            skipped = self._skipped.union(recomputed) if recomputed else self._skipped
            self.walk_contents(module, path, skipped)
        except Unsupported:
            self.watch_attributes(module)  # The cause may be among them.
            raise

    def _hooks(self, module: torch.nn.Module, path: str) -> list[str]:
        attributes, recomputed = vars(module), list[str]()
        for kind in internals.MODULE_HOOKS:
            self.watched.add(attributes[kind])
            for hook in list(attributes[kind].values()):
                recomputed += self.walk_hook(hook, path)
                self.weight_norms += [(module, hook)] if type(hook) is WeightNorm else []
        if internals.is_dynamo_wrapper(attributes.get(internals.CALL_SLOT)):
            raise Unsupported(f"{path} went through torch.compile. Use it or warmpipe, not both")
        return recomputed

    def _parallel_hook(self, hook: object, path: str) -> None:
        while path in self.facts:
            path += "'"
        shares_state, users_code = self.shares_state, len(self.described_code)
        self.walk(hook, path)
        if len(self.described_code) == users_code:  # torch's own hooks write to nothing.
            self.shares_state = shares_state

    def _members(self, members: dict[str, Any], prefix: str) -> list[str]:
        self.watch(members)
        labels = []
        for name, member in list(members.items()):
            if (label := self.renames.get(name, name) if self.renames else name) is not None:
                label = str(literal(label)) if has_path(label) else label
                self.walk(member, prefix + label, Place(members, name))
                if member is not None:  # A removed child reads as a plain `None` does.
                    labels.append(label)
        return labels


class Conventions(NamedTuple):
    """The rules that a model's libraries add to torch's. `graph/` knows them only through this."""

    walker: type[ModuleWalker]
    timestep_arguments: tuple[str, ...]
    """Arguments that change at every step, and so are always inputs of a graph."""
    switches: Callable[[], dict[str, str]]
    """Returns those of the libraries' global settings that are off their default."""
    skips_scaling_by_one: Callable[[FrameType], bool] = lambda frame: False
    """Whether this code tests a factor for 1 only to skip a product, which a graph can do."""
