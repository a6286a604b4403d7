"""`Cache.compile` and `Cache.load`: one module and one graph, with no attachment."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warmpipe.errors import ArtifactMismatch, CompileError, Difference, UsageError
from warmpipe.graph.call import CallDescriber
from warmpipe.graph.device.machine import local_machines, machine_key
from warmpipe.graph.errors import BadCall, BadMoment, Disagreement, Unsupported
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.graph.runtime.runner import Runner
from warmpipe.graph.torch_compat import internals
from warmpipe.integrations import sizes
from warmpipe.integrations.components import refuse_compiled, standalone
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import has_hooks, own_forward
from warmpipe.integrations.origin import origin_of
from warmpipe.keys import explain, retired
from warmpipe.keys.manifest import Found, Manifest
from warmpipe.keys.matching import (
    differences,
    machine_differences,
    module_differences,
    recipe_differences,
)
from warmpipe.keys.recipe import Mode, recipe_for
from warmpipe.lookup import Caches, refusal
from warmpipe.serving.misses import savings
from warmpipe.serving.misses.outcomes import Ready
from warmpipe.serving.misses.resolve import Resolver
from warmpipe.serving.misses.verify import Verifier
from warmpipe.serving.options import AttachOptions
from warmpipe.serving.stats import Reporter, with_advice
from warmpipe.store import Store
from warmpipe.system import forks


class Graph:
    """A cached graph, bound to a module's live weights. Every call is checked against its key."""

    def __init__(self, store: Store, manifest: Manifest, fingerprint: Fingerprint) -> None:
        self._store = store
        self._manifest = manifest
        self._module = fingerprint.module
        self._blobs = store.read(manifest)
        self._describer = CallDescriber(self._module, fingerprint.conventions)
        self._runners: dict[torch.device, Runner] = {}
        self._verifier = Verifier(store, Reporter(), has_real_weights=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns what `forward` does under `torch.no_grad()`, or raises `ArtifactMismatch`."""
        key = self._manifest.key
        try:
            if has_hooks(self._module):
                raise Unsupported("the module has a forward hook, which only attach() would call")
            inputs = (leaf for leaf in internals.leaves((args, kwargs)) if torch.is_tensor(leaf))
            with torch.set_grad_enabled(
                torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
            ):
                call = self._describer.describe(key.model, own_forward(self._module), args, kwargs)
        except Unsupported as error:
            raise _unsupported(self._manifest, error) from None
        if (found := differences(key, call.request)) and call.fingerprint.readings:
            forks.imported("warmpipe.graph.tracing.trial").changes_readings(call)
            found = differences(key, call.request)
        if found:
            raise refusal(self._store, self._manifest, found, call.fingerprint.structure)
        if call.device not in self._runners:
            self._runners[call.device] = Runner(key, self._blobs, call.device)
        try:
            graph = Ready(Found(self._manifest, self._blobs), self._runners[call.device])
            return self._verifier.run(graph, call, lambda verdict: None, capture=False).output
        except BadCall as error:
            raise error.__cause__ or error from None
        except BadMoment:
            if call.answer:
                return call.answer()
            raise
        except Disagreement as error:
            raise _unsupported(self._manifest, error) from None


def compile_module(
    caches: Caches,
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: AttachOptions,
) -> Manifest:
    _require_module(module)
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple of arguments, not a {type(args).__name__}.")
    component = standalone(module)
    refuse_compiled(component)
    origin = origin_of(module, options.revision)
    resolver = Resolver(caches, options)
    sizes.require_inputs(options.dynamic, [component])
    resolver.sizing.follow(module, [component])
    try:
        with torch.no_grad():
            model = origin.model_key(component.kind, module)
            describer = CallDescriber(module, CONVENTIONS, options.mode)
            call = describer.describe(model, own_forward(module), tuple(args), dict(kwargs))
            return resolver.entry_for(call, origin.name)
    except CompileError as error:
        message = f"{component.kind} can't be compiled: {with_advice(error)}"
        raise CompileError(message) from error.__cause__


def load_graph(store: Store, entry_id: str, module: torch.nn.Module) -> Graph:
    _require_module(module)
    started = time.monotonic()
    try:
        fingerprint = Fingerprint(module, own_forward(module), CONVENTIONS)
        manifest = store.get(entry_id, near=fingerprint.key.folder)
        mismatch = module_mismatch(store, manifest, fingerprint, "default", explain.BUILD_ADVICE)
    except Unsupported as error:
        raise _unsupported(store.get(entry_id), error) from None
    if mismatch:
        raise mismatch
    graph = Graph(store, manifest, fingerprint)
    store.touch(manifest)
    store.count("hit", seconds=savings.note_load(manifest, time.monotonic() - started))
    return graph


def module_mismatch(
    store: Store,
    manifest: Manifest,
    fingerprint: Fingerprint,
    mode: Mode,
    advice: str,
) -> ArtifactMismatch | None:
    """The error if an entry's module, machine or mode does not fit. Those need no call to judge."""
    key = manifest.key
    found = [*module_differences(key.module, fingerprint.key)]
    # Asking about a GPU starts CUDA, after which a process can't fork workers.
    about_gpu = torch.cuda.is_initialized() or (key.machine.device == "cuda" and not found)
    machines = local_machines() if about_gpu else [machine_key(torch.device("cpu"))]
    by_device = ([*machine_differences(key.machine, machine)] for machine in machines)
    found += [*min(by_device, key=len), *recipe_differences(key.recipe, recipe_for(mode))]
    found = found or [*retired.differences(key, fingerprint.structure)]
    return refusal(store, manifest, found, fingerprint.structure, advice) if found else None


def _unsupported(manifest: Manifest, error: CompileError) -> ArtifactMismatch:
    found = [Difference("state", "fit for a graph", str(error))]
    return explain.refusal(manifest, found, "Undo that, or call the module itself.")


def _require_module(module: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"a graph is for one torch.nn.Module, not a {type(module).__name__}. "
            "For a pipeline, use warmpipe.attach()."
        )
