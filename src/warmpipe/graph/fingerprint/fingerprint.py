"""A module's part of the key, and the live weights and numbers that its graphs take."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Mapping
from operator import getitem
from typing import Any

import torch

from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.fingerprint.modules import Conventions, ModuleWalker
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.fingerprint.parameters import Parameters
from warmpipe.graph.fingerprint.passthrough import Forward, patch_of, patched
from warmpipe.graph.fingerprint.patches import MEMOIZED
from warmpipe.graph.fingerprint.readings import Readings
from warmpipe.graph.fingerprint.snapshot import Snapshot
from warmpipe.graph.fingerprint.values import is_inside_weight
from warmpipe.graph.ranks import groups
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.key import ModuleKey


class Undescribable(Unsupported):
    """The module can't be fingerprinted. That stays so for as long as the snapshots hold."""

    snapshots: tuple[Snapshot, Snapshot]


class Fingerprint:
    """A module's description at one moment. It keeps neither the module nor a weight alive.

    `live_weights` checks quickly that the description is still true.
    """

    def __init__(self, module: torch.nn.Module, forward: Forward, conventions: Conventions) -> None:
        walker = conventions.walker()
        try:
            walker.walk_root(module, forward)
        except (Unsupported, RecursionError) as error:
            too_deep = "the module's attributes are nested too deeply"
            refusal = Undescribable(too_deep if isinstance(error, RecursionError) else str(error))
            refusal.snapshots = _snapshots(walker, module)
            raise refusal from None
        self._module = weakref.ref(module)
        self._patch = patch_of(forward, module)
        self.conventions = conventions
        self.parameters = Parameters(forward, walker.packages)
        self.shares_state = walker.shares_state
        self.mentioned = walker.mentioned
        self.described_code = {*walker.described_code, *walker.user_classes}
        """The user's functions and classes that are in the key."""
        self.scopes = walker.scopes
        self.readings = Readings(
            walker.packages, {f"self.{p}": g for p, g in walker.groups.items()}
        )
        self.has_lent_weights = groups.MANAGED_BY_FSDP in walker.facts
        """Whether the weights' memory is freed after each call, as FSDP does."""
        self.has_memoized_helper = any(type(s) is MEMOIZED for s in walker.watched.scopes.values())
        self._weight_norms = walker.weight_norms
        self._holders_by_id = {id(each): path for path, each in walker.holding.items()}
        # By their names in conditions.
        self.number_places = {f"self.{path}": place for path, place in walker.numbers.items()}
        self.numbers = {name: place.read() for name, place in self.number_places.items()}
        self.weight_names = sorted(walker.tensors)
        self._holders = [walker.tensors[name].holder for name in self.weight_names]
        self._keys = [walker.tensors[name].key for name in self.weight_names]
        self._snapshots = _snapshots(walker, module)
        found: list[Any] = [*map(getitem, self._holders, self._keys)]
        self.with_own_bytes = [i for i, t in enumerate(found) if type(t) not in packed.PLAIN]
        """The indexes of the weights that are the raw bytes of a quantized tensor."""
        inside = (i for i, holder in enumerate(self._holders) if is_inside_weight(holder))
        self.in_packed_weights = {*self.with_own_bytes, *inside}
        trees = [place.read() for place in walker.packed.values()]
        schemes = {walker.scheme(tree) for tree in trees if not groups.is_spread(type(tree))}
        if schemes:
            walker.facts["quantization"] = ", ".join(sorted({each.name for each in schemes}))
        self.activation_dtypes = {each.activations for each in schemes if each.activations}
        """What quantized layers round their inputs to."""
        self.packing_libraries = {package_of(type(tree).__module__) for tree in trees} & {
            *walker.libraries
        }

        weights = self.weights()
        self._same_layouts = internals.layout_check(weights)
        self.needs_gradients = any(weight.requires_grad for weight in (*weights, *trees))
        self.devices = {weight.device for weight in weights}
        for name, weight in zip(self.weight_names, weights, strict=True):
            walker.facts[f"{name} dtype"] = dtype_name(weight.dtype)
            walker.facts[f"{name} layout"] = _layout(weight, len(self.devices) > 1)
        self.structure = canonical(walker.facts)
        self.key = ModuleKey(
            class_name=walker.packages.qualified_name(type(module)),
            libraries=walker.libraries,
            dtype=_main_dtype(_as_loaded(walker) if trees else weights),
            structure=sha256(self.structure),
        )

    @property
    def module(self) -> torch.nn.Module:
        module = self._module()
        assert module is not None
        return module

    @property
    def forward(self) -> Forward:
        return patched(self.module, self._patch)

    def weights(self) -> list[torch.Tensor]:
        """Every tensor that the module holds now, in the order of their names."""
        weights: list[Any] = list(map(getitem, self._holders, self._keys))
        for index in self.with_own_bytes:
            weights[index] = packed.own_bytes(weights[index])
        return weights

    def live_weights(self) -> list[torch.Tensor] | None:
        """The weights, or `None` if anything but their values has changed."""
        if not (all(snapshot.holds() for snapshot in self._snapshots) and self.readings.hold()):
            return None
        weights = self.weights()
        return weights if self._same_layouts(*weights) else None

    def paths_of(self, values: Mapping[str, object]) -> dict[str, str]:
        """Finds those values that are the module's own tensors or holders, with their paths."""
        own = self._holders_by_id
        weights = [*map(id, map(getitem, self._holders, self._keys))]
        if not {*map(id, values.values())}.isdisjoint(weights):
            own = own | dict(zip(weights, self.weight_names, strict=True))
        return {name: own[id(value)] for name, value in values.items() if id(value) in own}

    def renew_normed_weights(self) -> None:
        """Sets each `weight_norm` layer's `weight`, as its hook would have in an eager call."""
        for layer, hook in self._weight_norms:
            with torch.inference_mode(False), torch.no_grad():
                # In place, since another tensor would look like a change of the module.
                getattr(layer, hook.name).data = hook.compute_weight(layer)

    def normed_weights(self) -> list[torch.Tensor]:
        return [getattr(layer, hook.name) for layer, hook in self._weight_norms]

    def still_describes_module(self) -> bool:
        """Whether the key is still right. Unlike `live_weights`, it accepts an equal new value."""
        return (
            self.live_weights() is not None
            or Fingerprint(self.module, self.forward, self.conventions).key == self.key
        )


def _snapshots(walker: ModuleWalker, module: torch.nn.Module) -> tuple[Snapshot, Snapshot]:
    walker.watched.hold_weakly(module)
    return Snapshot(walker.watched), Snapshot(walker.library_code)


def _layout(weight: torch.Tensor, with_device: bool) -> str:
    text = str(list(weight.shape))
    if weight.stride() != row_major_strides(weight.shape):
        # `is_contiguous` overlooks the strides of size-1 dimensions, which steer convolutions.
        text += f" strides {list(weight.stride())}"
    return f"{text} on {weight.device.type}" if with_device else text


@functools.lru_cache(maxsize=1024)
def row_major_strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _as_loaded(walker: ModuleWalker) -> list[torch.Tensor]:
    """The weights that show a quantized module's dtype, which its packed bytes do not."""
    trees = [place.read() for place in walker.packed.values()]
    whole = [at.read() for at in walker.tensors.values() if not is_inside_weight(at.holder)]
    return [t for t in (*trees, *whole) if t.is_floating_point()] or whole


def _main_dtype(weights: list[torch.Tensor]) -> str:
    """The dtype of most of the weights' elements. The structure lists each weight's own."""
    elements: Counter[torch.dtype] = Counter()
    for weight in weights:
        elements[weight.dtype] += weight.numel()
    return dtype_name(elements.most_common(1)[0][0]) if elements else "none"
