"""`Cache.compile` and `Cache.load`: one module and one graph, with no attachment."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warmpipe import explain
from warmpipe.errors import ArtifactMismatch, CompileError, Difference, UsageError
from warmpipe.graph import internals
from warmpipe.graph.failures import Unsupported
from warmpipe.graph.interception import own_forward
from warmpipe.graph.machine import local_machines, machine_key
from warmpipe.graph.runner import Runner
from warmpipe.graph.state.call import Observer
from warmpipe.graph.state.fingerprint import Fingerprint
from warmpipe.manifest import Manifest
from warmpipe.matching import (
    differences,
    machine_differences,
    module_differences,
    recipe_differences,
)
from warmpipe.pipeline.builder import Builder
from warmpipe.pipeline.components import refuse_compiled, standalone
from warmpipe.pipeline.options import Options
from warmpipe.pipeline.origin import origin_of
from warmpipe.pipeline.reporting import Reporter, with_advice
from warmpipe.recipe import Mode, recipe_for
from warmpipe.resolver import Resolver, Wanted, detailed
from warmpipe.store import Store


class Graph:
    """A cached graph, bound to a module's live weights. Every call is checked against its key."""

    def __init__(self, store: Store, manifest: Manifest, module: torch.nn.Module) -> None:
        self._store = store
        self._manifest = manifest
        self._module = module
        self._blobs = store.read(manifest)
        self._observer = Observer(module)
        self._runners: dict[torch.device, Runner] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """What the module's `forward` returns under `torch.no_grad()`, or `ArtifactMismatch`."""
        key = self._manifest.key
        try:
            if any(vars(self._module)[hooks] for hooks in internals.MODULE_HOOKS):
                raise Unsupported("the module has a forward hook, which only attach() would call")
            inputs = (leaf for leaf in internals.leaves((args, kwargs)) if torch.is_tensor(leaf))
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
            ):
                call = self._observer.observe(key.model, own_forward(self._module), args, kwargs)
        except Unsupported as error:
            raise _unsupported(self._manifest, error) from None
        if found := differences(key, call.request):
            found = detailed(self._store, self._manifest, found, call.fingerprint.structure)
            raise explain.refusal(self._manifest, found)
        if call.device not in self._runners:
            self._runners[call.device] = Runner(key, self._blobs, call.device)
        return self._runners[call.device](call)[0]


def compile_module(
    resolver: Resolver,
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    revision: str | None,
    mode: Mode,
    dynamic: bool,
    retry: bool,
) -> Manifest:
    _require_module(module)
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple of arguments, not a {type(args).__name__}.")
    component = standalone(module)
    refuse_compiled(component)
    options = Options(revision=revision, mode=mode, dynamic=dynamic, retry=retry)
    origin = origin_of(module, revision)
    resolver.must_store = True
    try:
        with torch.no_grad():
            model = origin.model_key(component.kind, module)
            observer = Observer(module, mode)
            call = observer.observe(model, own_forward(module), tuple(args), dict(kwargs))
            structure = call.fingerprint.structure
            wanted = Wanted(
                call.request, origin.name, structure, only_dynamic=dynamic, only_own_mode=True
            )
            builder = Builder(resolver, options, Reporter())
            return (resolver.find(wanted) or builder.build(call, wanted, lambda: None)).manifest
    except CompileError as error:
        message = f"{component.kind} can't be compiled: {with_advice(error)}"
        raise CompileError(message) from error.__cause__


def load_graph(store: Store, entry_id: str, module: torch.nn.Module) -> Graph:
    _require_module(module)
    try:
        fingerprint = Fingerprint(module, own_forward(module))
        manifest = store.get(entry_id, near=fingerprint.key.folder)
        refusal = module_mismatch(store, manifest, fingerprint, "default", explain.BUILD_ADVICE)
    except Unsupported as error:
        raise _unsupported(store.get(entry_id), error) from None
    if refusal:
        raise refusal
    graph = Graph(store, manifest, module)
    store.touch(manifest)
    store.count("hit", seconds=manifest.build_seconds)
    return graph


def module_mismatch(
    store: Store,
    manifest: Manifest,
    fingerprint: Fingerprint,
    mode: Mode,
    advice: str,
) -> ArtifactMismatch | None:
    """What can be judged before there is a call: the module, the machine and the mode."""
    key = manifest.key
    found = [*module_differences(key.module, fingerprint.key)]
    # Asking about a GPU starts CUDA, after which a process can't fork workers.
    about_gpu = torch.cuda.is_initialized() or (key.machine.device == "cuda" and not found)
    machines = local_machines() if about_gpu else [machine_key(torch.device("cpu"))]
    by_device = ([*machine_differences(key.machine, machine)] for machine in machines)
    found += [*min(by_device, key=len), *recipe_differences(key.recipe, recipe_for(mode))]
    if not found:
        return None
    return explain.refusal(
        manifest, detailed(store, manifest, found, fingerprint.structure), advice
    )


def _unsupported(manifest: Manifest, error: Unsupported) -> ArtifactMismatch:
    found = [Difference("state", "fit for a graph", str(error))]
    return explain.refusal(manifest, found, "Undo that, or call the module itself.")


def _require_module(module: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"a graph is for one torch.nn.Module, not a {type(module).__name__}. "
            "For a pipeline, use warmpipe.attach()."
        )
