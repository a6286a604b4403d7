"""Sees what a traced call asks of `torch.distributed`, so that ranks can share a graph safely.

A rank is traced as a run-time number. Scaling by it, or picking a slice with it, happens in the
graph. Any other use becomes a condition, such as `rank == 0`.
"""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from warmpipe.graph.call import Call
from warmpipe.graph.eager.numbers import NumberTable, RuntimeNumber, pinned
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.ranks import collectives, groups
from warmpipe.graph.ranks.groups import Group
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.patching import Patch, original, refuse
from warmpipe.graph.tracing.isolation import by_thread
from warmpipe.graph.tracing.slices import Slices

_COORDINATE = "_coordinate_on_dim"
# The members of a group whose use the trace follows: its ranks, its handle and its collectives.
_FOLLOWED = re.compile("rank|size|group_name|__class__|barrier|broadcast|_?(all|reduce).*")


class RankTrace:
    """One export's groups, ranks and collectives. Without `torch.distributed`, it does nothing."""

    def __init__(self, call: Call, table: NumberTable, *, lift: bool, communicates: bool) -> None:
        self.groups: list[Group] = []
        self.reads: set[str] = set()
        """What the call has asked of groups, such as `groups.MEMBERS_OF`."""
        self.token: torch.Tensor | None = None
        """Each collective takes the token of the one before, so that none is moved or dropped."""
        self._call, self._table, self._lift = call, table, lift
        self._communicates = communicates
        self._world = groups.world()
        self._slices = Slices()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Patches each way to a rank. The export must be confined to this thread already."""
        with contextlib.ExitStack() as undo:
            if self._world is not None:
                for owner, name, replacement in self._replacements():
                    undo.callback(Patch(owner, name, replacement).undo)
                mesh = dist.device_mesh.DeviceMesh
                setattr(mesh, _COORDINATE, self._coordinate())
                undo.callback(delattr, mesh, _COORDINATE)
                self._prove_patches()
            yield

    def start(self) -> None:
        if self._communicates:
            self.token = torch.zeros(1, dtype=torch.float32, device=self._call.device)

    def finish(self, results: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """The program's outputs: these results, and the last token."""
        self._slices.require_only_read(results)
        return (*results,) if self.token is None else (*results, self.token)

    def token_for(self, operator: Any) -> torch.Tensor | None:
        """The token, if the operator may communicate. Any custom operator may."""
        if operator.namespace in internals.TORCH_NAMESPACES or operator is collectives.RANK:
            return None
        if self.token is None and collectives.takes_group(operator):
            raise ModelFault(f"it calls {operator.name()} when it is traced, and not in eager code")
        return self.token

    def position(self, group: Group) -> int:
        """The group's position among the inputs of the graph."""
        self._table.assume(["==", groups.WORLD_SIZE, groups.world_size()])
        if not any(group is known for known in self.groups):
            self.groups.append(group)
        return [*map(id, self.groups)].index(id(group))

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a torch function that needs care among ranks, or returns `NotImplemented`."""
        if self._world is None:
            return NotImplemented
        if getattr(func, "__module__", None) == dist.distributed_c10d.__name__:
            with torch._C.DisableTorchFunction():  # Export would make another collective of it.
                return func(*args, **kwargs)
        return self._slices.apply(func, args, kwargs) if self._lift else NotImplemented

    def _replacements(self) -> Iterator[tuple[object, str, object]]:
        c10d: Any = dist.distributed_c10d
        for cls in dist.ProcessGroup, torch._C._distributed_c10d.Backend:
            real = original(cls, "rank")
            yield cls, "rank", by_thread(functools.partial(self._rank, real), real)
        yield dist.ProcessGroup, "__getattribute__", self._attribute_reader()
        real = original(c10d, "get_group_rank")
        yield c10d, "get_group_rank", by_thread(functools.partial(self._group_rank, real), real)
        real = original(c10d._World, "pg_group_ranks").fget
        tracing = functools.partial(self._members, real)
        yield c10d._World, "pg_group_ranks", property(by_thread(tracing, real))
        # Export would record the making of each DTensor. Only what is inside one enters our graph.
        wrappers = sys.modules.get("torch._export.wrappers")
        name = "_maybe_find_pre_dispatch_tf_mode_for_export"
        if hasattr(wrappers, name):
            yield wrappers, name, by_thread(lambda: None, getattr(wrappers, name))

    def _attribute_reader(self) -> Callable[[Any, str], Any]:
        """Whatever a model reads of a group, besides its ranks, counts as read of its back end."""
        thread = threading.get_ident()

        def read(group: Any, name: str) -> Any:
            reader = package_of(sys._getframe(1).f_globals.get("__name__"))
            is_model = threading.get_ident() == thread and reader not in ("torch", "warmpipe")
            if is_model and not _FOLLOWED.fullmatch(name):
                self.reads.add(groups.BACK_END_OF)
            return object.__getattribute__(group, name)

        return read

    def _prove_patches(self) -> None:
        table, self._table = self._table, NumberTable({})
        dist.get_rank()
        is_seen = groups.RANK in self._table.concrete
        self._table = table
        if not is_seen:
            refuse("does not call ProcessGroup.rank")

    def _rank(self, real: Callable[[Any], int], group: Any) -> Any:
        held = {groups.WORLD: self._world, **self._call.fingerprint.readings.held}
        name = next((name for name in held if held[name] is group), None)
        if name is None:
            self._pin_place()  # It is a back end, or a library's group, which has no name yet.
            if groups.is_group(group):
                self.position(group)
            return real(group)
        compute = functools.partial(self._rank_in_graph, group)
        number = self._table.add(groups.rank_variable(name), real(group), compute)
        return number if self._lift else pinned(number)

    def _rank_in_graph(self, group: Group) -> torch.Tensor:
        like = torch.zeros((), dtype=torch.float64, device=self._call.device)
        rank: torch.Tensor = collectives.RANK(like, group.group_name)
        return rank

    def _group_rank(self, real: Callable[..., int], group: Group, global_rank: Any) -> Any:
        is_own = type(global_rank) is RuntimeNumber and global_rank.expression == groups.RANK
        return group.rank() if is_own else real(group, global_rank)

    def _members(self, real: Callable[[Any], Any], world: Any) -> Any:
        self.reads.add(groups.MEMBERS_OF)
        return real(world)

    def _pin_place(self) -> None:
        """Limits the graph to this very rank, in groups of just these members."""
        self.reads.add(groups.MEMBERS_OF)
        pinned(dist.get_rank())

    def _coordinate(self) -> property:
        def read(mesh: Any) -> Any:
            return vars(mesh)[_COORDINATE]

        def traced(mesh: Any) -> Any:
            return read(mesh) and _Coordinate(read(mesh), self._pin_place)

        def write(mesh: Any, coordinate: Any) -> None:
            vars(mesh)[_COORDINATE] = coordinate

        return property(by_thread(traced, read), write)


class _Coordinate(Sequence[int]):
    """A rank's place in a mesh, which tells when it is read. Most code only checks for one."""

    def __init__(self, values: Sequence[int], on_read: Callable[[], None]) -> None:
        self._values, self._on_read = values, on_read

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        self._on_read()
        return self._values[index]

    def __eq__(self, other: object) -> bool:
        return bool(self[:] == other)

    def __repr__(self) -> str:
        return repr(self[:])
