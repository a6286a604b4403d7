"""The key of a graph: everything that its code depends on, as named fields."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Self, cast

from msgspec.structs import replace

from warmpipe.keys.conditions import Expression
from warmpipe.keys.encoding import Strict, canonical, sha256
from warmpipe.keys.recipe import RecipeKey

CHECKS, _OWN_CHECKS = "level of checks", 2
"""The variable that says which checks a release makes. See `retired.py`."""


ANY_FLOAT, ANY_SIZE = "any float", "any size"
"""In the text of an argument's value, these stand for the numbers that a graph takes as inputs."""


def _folder_name(value: object) -> str:
    return sha256(canonical(value))[:16]


class ModelKey(Strict, frozen=True):
    revision: str
    component: str
    force_upcast: bool | None


class ModuleKey(Strict, frozen=True):
    class_name: str
    libraries: dict[str, str]
    dtype: str
    structure: str
    """The digest of the entry's `structure` blob: submodules, attributes, code and weights."""

    @property
    def family(self) -> str:
        """The folder that holds the manifests of all modules of this class."""
        return _folder_name(self.class_name)

    @property
    def folder(self) -> str:
        """The folder, `family/structure`, that holds all of this module's manifests."""
        return f"{self.family}/{_folder_name(self)}"


class TensorKey(Strict, frozen=True):
    dtypes: list[str]
    """The graph's own dtype, then any that convert to it exactly."""
    shape: list[int | None]
    """A size of `None` is dynamic: it may be any size that meets the conditions."""
    device: str


class CallKey(Strict, frozen=True):
    tensors: dict[str, TensorKey]
    values: dict[str, str]
    switches: dict[str, str]
    conditions: list[Expression]

    @property
    def dynamic(self) -> bool:
        return any(None in tensor.shape for tensor in self.tensors.values())


class MachineKey(Strict, frozen=True):
    torch_version: str
    device: str
    platform: str
    cpu_level: str
    libc: str
    libstdcxx: str
    gpu_capability: str | None = None
    """Such as `9.0`. For a machine or a tuned graph, such as `9.0 with 132 multiprocessors`."""
    cuda_version: str | None = None

    @property
    def compute_capability(self) -> str | None:
        """The capability without the number of multiprocessors."""
        return self.gpu_capability and self.gpu_capability.partition(" ")[0]


class Key(Strict, frozen=True):
    model: ModelKey
    module: ModuleKey
    call: CallKey
    machine: MachineKey
    recipe: RecipeKey

    @property
    def id(self) -> str:
        return sha256(canonical(self))

    @property
    def folder(self) -> str:
        """The folder of this key's manifest, `family/structure/slot`, locally and on remotes."""
        return self.slot_folder(dynamic=self.call.dynamic)

    def slot_folder(self, *, dynamic: bool) -> str:
        """Names the slot by the fields that must match exactly, so a search reads one folder."""
        shapes = {
            name: len(tensor.shape) if dynamic else tensor.shape
            for name, tensor in self.call.tensors.items()
        }
        slot = [
            self.model.component,
            self.model.force_upcast,
            shapes,
            self.call.values,
            self.call.switches,
            self.machine.torch_version,
            self.machine.device,
            self.machine.platform,
            self.recipe,
        ]
        return f"{self.module.folder}/{_folder_name(slot)}"

    def tuned(self) -> Self:
        return replace(self, recipe=self.recipe.tuned())

    def without_onednn(self) -> Self:
        return replace(self, recipe=self.recipe.without_onednn())

    def with_revision(self, revision: str) -> Self:
        return replace(self, model=replace(self.model, revision=revision))


class Pattern(Strict, frozen=True):
    """The text of an argument's value, without the numbers that a graph takes as inputs."""

    exact: str
    """For an exact graph, which takes the floats, as in `(any float, 32)`."""
    dynamic: str
    """For a dynamic graph, which also takes the ints, as in `(any float, any size)`."""


class Request(Strict, frozen=True):
    """One call on one machine: a key with every size known, and its run-time numbers."""

    key: Key
    numbers: dict[str, float] = {}  # noqa: RUF012
    readings: Mapping[str, float] = {}
    """Digests of what the call may read outside its module. Each is computed when it is needed."""
    ints: dict[str, int] = {}  # noqa: RUF012
    """The ints in the arguments that a dynamic graph takes as sizes."""
    patterns: dict[str, Pattern] = {}  # noqa: RUF012
    """For each of the key's values that has such ints or floats, how a graph's key writes it."""

    def general_key(self, *, dynamic: bool) -> Key:
        """The key with patterns in the place of the values that have them."""
        texts = {name: p.dynamic if dynamic else p.exact for name, p in self.patterns.items()}
        call = replace(self.key.call, values=self.key.call.values | texts)
        return replace(self.key, call=call)

    def folders(
        self, *, only_dynamic: bool = False, only_own_mode: bool = False, only_fastest: bool = False
    ) -> list[str]:
        """The folders to search, best first.

        Graphs that use oneDNN come first. Then exact is before dynamic, and tuned before untuned.
        """
        slots = []
        for kind in [True] if only_dynamic else [False, True]:
            # Earlier releases' graphs and the "in parts" entries have values, and not patterns.
            keys = [self.general_key(dynamic=kind), self.key] if self.patterns else [self.key]
            tuned = [] if only_own_mode else [key.tuned() for key in keys]
            slots += [(key, kind) for key in (*tuned, *keys)]
        if not only_fastest:
            slots += [(key.without_onednn(), kind) for key, kind in slots]
        return [*dict.fromkeys(key.slot_folder(dynamic=kind) for key, kind in slots)]

    @property
    def variables(self) -> Mapping[str, float]:
        """The value of each variable that a condition may name."""
        sizes = {
            size_variable(name, axis): size
            for name, tensor in self.key.call.tensors.items()
            for axis, size in enumerate(tensor.shape)
            if size is not None
        }
        known: dict[str, float] = {**self.numbers, **self.ints, **sizes, CHECKS: _OWN_CHECKS}
        return ChainMap(known, cast(dict[str, float], self.readings))


def size_variable(tensor: str, axis: int) -> str:
    return f"{tensor}.shape[{axis}]"
