"""`save_pipe` and `load_pipe`: a pipeline's graphs as a folder to ship."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from warmpipe.errors import ArtifactMismatch, CacheMiss, CompileError, UsageError, WarmpipeError
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations import components as finder
from warmpipe.integrations.components import Component
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import own_forward
from warmpipe.keys import divisions
from warmpipe.keys.recipe import Mode, checked_mode
from warmpipe.lookup import Caches
from warmpipe.remote import ReadThrough
from warmpipe.serving.attachment import Attachment
from warmpipe.serving.calls.component import used_entries
from warmpipe.serving.options import AttachOptions, component_names
from warmpipe.serving.single_graph import module_mismatch
from warmpipe.serving.target import AttachedTarget
from warmpipe.store import BoundedStore, CacheHung, Store
from warmpipe.system import settings
from warmpipe.system.settings import PathLike

_ADVICE = "Run the pipeline as it is now under attach(), and call save_pipe() again."


def save_pipe(pipe: Any, dir: PathLike) -> None:
    """Writes the graphs that an attached pipeline has used as a self-contained cache folder."""
    store = Store(settings.path(dir, "dir"), max_size=0)
    entries = {
        entry_id: entry
        for member in finder.members(pipe).values()
        for module in member.modules()
        for entry_id, entry in used_entries.get(module, {}).items()
    }
    if not entries:
        raise CacheMiss(
            "there is no compiled graph to save. Call warmpipe.attach(pipe), then run the "
            "pipeline or call .warm(...) with the sizes that you serve, and then save_pipe()."
        )
    for entry in entries.values():
        store.publish(entry.manifest, entry.blobs)


def load_pipe(
    pipe: Any,
    dir: PathLike,
    *,
    on_miss: Literal["raise", "eager"] = "raise",
    components: Sequence[str] | None = None,
    channels_last: bool = False,
    mode: Mode = "default",
) -> Attachment:
    """Attaches to a folder from `save_pipe`. It never compiles and never writes."""
    if settings.flag("DISABLE"):
        return Attachment()
    if on_miss not in ("raise", "eager"):
        raise UsageError(
            f'on_miss is {on_miss!r}. load_pipe never compiles: use "raise" or "eager".'
        )
    store = BoundedStore(settings.path(dir, "dir"), read_only=True)
    names = component_names(components)
    # The VAE is judged when it is called, because pipelines cast it then.
    denoisers = [part for part in finder.find(pipe, names) if not part.is_vae_half]
    regional = False
    with suppress(*(CacheHung,) if on_miss == "eager" else ()):
        if not store.exists():
            raise CacheMiss(f"there is no folder {store.root}. save_pipe() writes one.")
        regional = _holds_only_blocks(store, denoisers)
    options = AttachOptions(
        on_miss,
        components=names,
        mode=checked_mode(mode),
        regional=regional,
        channels_last=channels_last,
    )
    attached = AttachedTarget(pipe, Caches(store, ReadThrough([])), options)
    try:
        for denoiser in denoisers if on_miss == "raise" else ():
            _require_any_graph(store, denoiser, options.mode)
    except BaseException:
        attached.close()
        raise
    return Attachment(pipe, attached)


def _holds_only_blocks(store: Store, denoisers: list[Component]) -> bool:
    """Whether the folder has graphs only for repeated blocks, as `regional=True` makes."""
    kinds = {manifest.key.model.component for manifest in store.scan("")}
    for denoiser in denoisers:
        own = {kind.removesuffix(divisions.SUFFIX) for kind in kinds}
        own = {kind for kind in own if f"{kind}.".startswith(f"{denoiser.kind}.")}
        if own and own <= {block.kind for block in finder.parts_of(denoiser, regional=True)}:
            return True
    return False


def _require_any_graph(store: Store, denoiser: Component, mode: Mode) -> None:
    """Raises unless the folder has a graph for the denoiser, or for a part of it."""
    kinds = {manifest.key.model.component for manifest in store.scan("")}
    errors: list[WarmpipeError] = []
    for component in denoiser, *(part for part in finder.parts_of(denoiser) if part.kind in kinds):
        try:
            return _require_graph(store, component, mode)
        except (CacheMiss, CompileError) as error:
            errors.append(error)
    raise next((error for error in errors if isinstance(error, ArtifactMismatch)), errors[0])


def _require_graph(store: Store, component: Component, mode: Mode) -> None:
    damage: list[Exception] = []
    refusals = []
    try:
        fingerprint = Fingerprint(component.module, own_forward(component.module), CONVENTIONS)
        family = store.scan(fingerprint.key.folder.partition("/")[0], on_damage=damage.append)
        for manifest in sorted(family, key=lambda each: each.key.machine.device != "cpu"):
            refusal = module_mismatch(store, manifest, fingerprint, mode, _ADVICE)
            if refusal is None:
                return
            refusals.append(refusal)
    except Unsupported as error:
        raise CompileError(f"{component.kind} can't be compiled: {error}") from None
    if refusals and not damage:
        raise min(refusals, key=lambda refusal: len(refusal.differences))
    cause = f": {damage[0]}" if damage else ""
    raise CacheMiss(f"{store.root} holds no graph for {component.kind}{cause}. {_ADVICE}")
