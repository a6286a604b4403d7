"""Describes process groups and device meshes in terms that are the same on every rank.

A group is an input of a graph, as a weight is. It is named by the place where the module holds it,
and the key has its size. What differs between ranks is a variable, which a condition may name.
"""

import sys
from collections.abc import Callable, Set
from typing import Any

import torch
import torch.distributed as dist

from warmpipe.graph.errors import Unsupported
from warmpipe.keys.conditions import WORLD_SIZE as WORLD_SIZE
from warmpipe.keys.encoding import sha256

Group = Any
"""A `ProcessGroup`."""

WORLD = "the world"
"""The name of the default group."""

RANK = "rank"
RANK_IN, MEMBERS_OF, IDENTITY_OF = "rank in ", "members of ", "identity of "
BACK_END_OF = "back end of "

MANAGED_BY_FSDP = "_is_fsdp_managed_module"

_c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
_TENSORS = "torch.distributed.tensor."
_OF_A_GROUP: dict[str, Callable[[Group], int]] = {
    RANK_IN: lambda group: group.rank(),
    MEMBERS_OF: lambda group: _digest(_members(group)),
    BACK_END_OF: lambda group: _digest(_back_end(group)),
    IDENTITY_OF: id,
}


def world() -> Group | None:
    """The default group, or `None` if `torch.distributed` is not set up. It runs none of torch."""
    return _c10d._world._default_pg if _c10d else None


def world_size() -> int:
    """The number of ranks, or 0 if `torch.distributed` is not set up."""
    group = world()
    return int(group.size()) if group else 0


def uses_nccl() -> bool:
    """Whether this is one of several ranks that talk through NCCL."""
    return world_size() > 1 and "nccl" in dist.get_backend_config()


def is_variable(name: str) -> bool:
    return name in (WORLD_SIZE, RANK) or name.startswith((*_OF_A_GROUP,))


def rank_variable(group_name: str) -> str:
    return RANK if group_name == WORLD else RANK_IN + group_name


def value_of(variable: str, named: Callable[[str], Group]) -> int:
    """The value of a variable. `named` finds a group by its name."""
    if variable == WORLD_SIZE:
        return world_size()
    if variable == RANK:
        variable = RANK_IN + WORLD
    prefix = next(prefix for prefix in _OF_A_GROUP if variable.startswith(prefix))
    return _OF_A_GROUP[prefix](named(variable.removeprefix(prefix)))


def is_group(value: object) -> bool:
    return bool(_c10d) and issubclass(type(value), dist.ProcessGroup)


def is_distributed(cls: type) -> bool:
    """Whether it is the class of groups, of meshes, or of ways to spread a tensor over a mesh."""
    if not str(cls.__module__).startswith(("torch.distributed.", "torch._C._distributed")):
        return False
    return cls.__name__ in ("ProcessGroup", "DeviceMesh", "DTensorSpec") or _is_placement(cls)


def describe(value: Any, path: str) -> tuple[str, dict[str, Any]]:
    """The text of such a value, and by path the values of that kind inside it."""
    if world() is None:
        raise Unsupported(f"{path} belongs to torch.distributed, which is not initialized")
    if is_group(value):
        return f"{WORLD if value is world() else 'group'} of {value.size()}", {}
    if _is_placement(type(value)):
        return repr(value), {}
    if type(value).__name__ == "DTensorSpec":
        order = getattr(value, "shard_order", None)
        return f"{value.placements} in order {order}", {f"{path}.mesh": value.mesh}
    if value.get_coordinate() is None:
        raise Unsupported(f"{path} is a mesh that this rank is not in")
    names = value.mesh_dim_names or range(value.ndim)
    shape = ", ".join(f"{name}={value.size(axis)}" for axis, name in enumerate(names))
    inside = {f"{path}[{name}]": value.get_group(axis) for axis, name in enumerate(names)}
    return f"{value.device_type} mesh({shape})", inside


def is_spread(cls: type) -> bool:
    """Whether the class is `DTensor`, a tensor of which each rank has a piece."""
    return cls.__name__ == "DTensor" and cls.__module__ == _TENSORS.rstrip(".")


def parts_of_spread(tensor: Any) -> dict[str, Any]:
    return {"local": tensor._local_tensor, "spec": tensor._spec}


def spread_like(tensor: Any, parts: dict[str, Any]) -> torch.Tensor:
    """The reverse of `parts_of_spread`."""
    made: torch.Tensor = type(tensor)(parts["local"], parts["spec"], requires_grad=False)
    return made


def is_parallel_hook(hook: object) -> bool:
    """Whether it is a hook with which torch's tensor parallelism converts inputs or outputs."""
    return str(getattr(hook, "__globals__", {}).get("__name__")).startswith(_TENSORS)


def fsdp_state() -> Set[str]:
    """The attributes in which FSDP keeps its own state. Only its hooks read them."""
    contract = sys.modules.get("torch.distributed._composable.contract")
    return {contract.STATE_KEY, contract.REGISTRY_KEY} if contract else frozenset()


def _is_placement(cls: type) -> bool:
    return any(base.__name__ == "Placement" for base in cls.__mro__)


def _members(group: Group) -> list[int]:
    return [*_c10d._world.pg_group_ranks[group]]


def _back_end(group: Group) -> list[str]:
    return [dist.get_backend(group), dist.get_backend_config(group), group.group_desc]


def _digest(value: object) -> int:
    return int(sha256(str(value).encode())[:12], 16)
