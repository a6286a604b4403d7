"""The operators through which a graph asks for its rank, and makes collective calls.

A graph makes the same calls as eager code, in the same order, so compiled and eager ranks can work
together. It waits for each at once. It knows a group only by its position among those of `using`.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from warmpipe.graph.errors import Unrepeatable
from warmpipe.graph.ranks.groups import Group, is_group
from warmpipe.graph.torch_compat import internals, torch_versions

GROUP_ARGUMENT = "group_name"
"""The argument in which functional collectives, and the operators here, take their group."""

_native: Any = getattr(torch._C, "_distributed_c10d", None)
_FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd")
_ONLY_WAITING = ("wait_tensor", "_wrap_tensor_autograd")
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")

# The c10d operators that a graph can repeat, each with the group's method that calls it.
_METHODS = {
    "allreduce_": "allreduce",
    "broadcast_": "broadcast",
    "allgather_": "allgather",
    "_allgather_base_": "_allgather_base",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "alltoall_": "alltoall",
    "alltoall_base_": "alltoall_base",
    "barrier": "barrier",
}
# Functional collectives also use these.
_COALESCED = (
    "allreduce_coalesced_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)


class Collective(NamedTuple):
    """One call of a c10d operator, in terms that all of them share."""

    name: str
    group: Group
    received: list[torch.Tensor]
    sent: list[torch.Tensor]
    """It is empty if the operator sends the tensors that it then overwrites."""
    splits: list[int]
    """For an uneven all-to-all, the sizes that are received and then those that are sent."""
    option: int
    """The kind of reduction, or the root of a broadcast."""

    @classmethod
    def of(cls, operator: Any, args: Sequence[Any], kwargs: Any) -> "Collective":
        """Raises `Unrepeatable` for a call that is not made by all ranks alike, such as `send`."""
        name = operator.overloadpacket.__name__
        given = internals.arguments(operator, args, kwargs)
        reduction = torch_versions.reduction_kind(given["reduce_op"]) if "reduce_op" in given else 0
        if reduction is None:
            raise Unrepeatable(f"it calls {operator.name()}, whose reduction this torch hides")
        is_known = name in _METHODS or name in _COALESCED
        if not is_known or reduction >= len(_REDUCTIONS) or given.get("device_ids"):
            raise unrepeatable(operator)
        received, sent = ([*filter(torch.is_tensor, internals.leaves(each))] for each in args[:2])
        splits = [*given.get("output_split_sizes", ()), *given.get("input_split_sizes", ())]
        if len(given.get("output_split_sizes", ())) * 2 != len(splits):
            raise unrepeatable(operator)
        group = dist.ProcessGroup.unbox(given["process_group"])
        received = [] if name == "barrier" else received
        return cls(name, group, received, sent, splits, given.get("root_rank", reduction))

    def as_arguments(self) -> tuple[Any, ...]:
        """The arguments of `EXCHANGE` that repeat this call."""
        name = self.group.group_name
        return _METHODS[self.name], self.received, self.sent, self.splits, self.option, name


def finished(operator: Any, received: Any) -> Any:
    """What a c10d operator returns once it is done. `received` is its first argument."""
    future = torch.futures.Future[Any]()
    future.set_result(received)
    work = _native._create_work_from_future(future).boxed()
    by_count_of_results = {0: None, 1: work, 2: (received, work)}
    return by_count_of_results[len(operator._schema.returns)]


def unrepeatable(operator: Any) -> Unrepeatable:
    return Unrepeatable(f"it calls {operator.name()}, which a graph does not repeat")


def is_c10d(operator: Any) -> bool:
    return bool(operator.namespace == "c10d")


def is_repeatable(operator: Any) -> bool:
    return operator.overloadpacket.__name__ in _METHODS


def only_waits(operator: Any) -> bool:
    return operator.namespace in _FUNCTIONAL and operator.overloadpacket.__name__ in _ONLY_WAITING


def takes_group(operator: Any) -> bool:
    is_torchs = operator.namespace in (*_FUNCTIONAL, "_dtensor", "warmpipe")
    return is_torchs and GROUP_ARGUMENT in internals.argument_names(operator)


def resolved(group: Any) -> Group:
    """The group that an operator's argument stands for."""
    if isinstance(group, str):
        return _native._resolve_process_group(group)
    return group if is_group(group) else dist.ProcessGroup.unbox(group)


def waited(operator: Any, results: Any) -> Any:
    """Waits for the results of a functional collective. Those of other operators are ready."""
    if operator.namespace not in _FUNCTIONAL:
        return results
    return internals.map_leaves(torch.ops._c10d_functional.wait_tensor, results)


def arrived(tensor: Any) -> torch.Tensor:
    """The plain tensor, if a functional collective has wrapped it so as to wait on first use."""
    plain: torch.Tensor = tensor
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else plain


class _Thread(threading.local):
    groups: Sequence[Group] = ()


_thread = _Thread()


@contextlib.contextmanager
def using(groups: Sequence[Group]) -> Iterator[None]:
    """Gives these groups to the graphs that this thread runs."""
    outer, _thread.groups = _thread.groups, groups
    try:
        yield
    finally:
        _thread.groups = outer


def name_at(position: int) -> str:
    """The name under which this process knows a graph's group."""
    return str(_thread.groups[position].group_name)


def _exchange(
    method: str, received: Any, sent: Any, splits: list[int], option: int, group_name: str
) -> None:
    group, half = resolved(group_name), len(splits) // 2
    match method:
        case "allreduce":
            work = group.allreduce(received, _reducing(dist.AllreduceOptions(), option))
        case "broadcast":
            work = group.broadcast(received[0], option)
        case "allgather":
            work = group.allgather([received], sent)
        case "_allgather_base":
            work = group._allgather_base(*received, *sent)
        case "reduce_scatter":
            options = _reducing(dist.ReduceScatterOptions(), option)
            work = group.reduce_scatter(received, [sent], options)
        case "_reduce_scatter_base":
            options = _reducing(dist.ReduceScatterOptions(), option)
            work = group._reduce_scatter_base(*received, *sent, options)
        case "alltoall":
            work = group.alltoall(received, sent)
        case "alltoall_base":
            work = group.alltoall_base(*received, *sent, splits[:half], splits[half:])
        case _:
            work = dist.barrier(group)
    if work is not None:
        work.wait()


def _reducing(options: Any, reduction: int) -> Any:
    options.reduceOp = getattr(dist.ReduceOp, _REDUCTIONS[reduction])
    return options


def _rank(like: torch.Tensor, group_name: str) -> torch.Tensor:
    return like.new_full((), resolved(group_name).rank())


_library = torch.library.Library("warmpipe", "FRAGMENT")
_library.define(
    "exchange(str method, Tensor(a!)[] received, Tensor[] sent, SymInt[] splits, int option, "
    "str group_name) -> ()"
)
_library.impl("exchange", _exchange, "CompositeExplicitAutograd")
_library.define("rank(Tensor like, str group_name) -> Tensor")
_library.impl("rank", _rank, "CompositeExplicitAutograd")

EXCHANGE = torch.ops.warmpipe.exchange.default
RANK = torch.ops.warmpipe.rank.default


def make_traceable() -> None:
    torch.library.register_fake("warmpipe::exchange", lambda *_: None, lib=_library)
    torch.library.register_fake("warmpipe::rank", lambda like, _: like.new_empty(()), lib=_library)
