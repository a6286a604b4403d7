"""`save_pipe` and `load_pipe`: a pipeline's graphs as a folder to ship."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from warmpipe.errors import (
    ArtifactMismatch,
    CacheMiss,
    CompileError,
    RemoteError,
    UsageError,
    WarmpipeError,
)
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations import components as finder
from warmpipe.integrations.components import Component
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.hooks import own_forward
from warmpipe.integrations.origin import origin_of
from warmpipe.keys import parts_entry
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.recipe import Mode, checked_mode
from warmpipe.lookup import Caches
from warmpipe.remote.trust import signing, signing_keys
from warmpipe.serving import prefetch
from warmpipe.serving.attachment import Attachment
from warmpipe.serving.calls.component import used_entries
from warmpipe.serving.misses import comparison_notes
from warmpipe.serving.options import AttachOptions, component_names
from warmpipe.serving.single_graph import module_mismatch
from warmpipe.serving.target import AttachedTarget
from warmpipe.store import BoundedStore, CacheHung, Store
from warmpipe.system import settings
from warmpipe.system.settings import PathLike

_ADVICE = "Run the pipeline as it is now under attach(), and call save_pipe() again."


def save_pipe(pipe: Any, dir: PathLike) -> None:
    """Writes the graphs that an attached pipeline has used as a self-contained cache folder.

    If `WARMPIPE_SIGN_KEY` is set, they are signed, so that the folder can serve as a remote.
    """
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
    key = signing_keys.read_own(None)
    for entry in entries.values():
        signatures = [signing.sign(entry.manifest, key)] if key else []
        if store.publish_signed(entry._replace(signatures=signatures)):
            comparison_notes.pass_on(store, entry.manifest)


def load_pipe(
    pipe: Any,
    dir: PathLike,
    *,
    on_miss: Literal["raise", "eager"] = "raise",
    components: Sequence[str] | None = None,
    channels_last: bool = False,
    mode: Mode = "default",
    trust_keys: Sequence[PathLike] | None = None,
) -> Attachment:
    """Attaches to a folder from `save_pipe`, or to a remote such as `hf://owner/repo`.

    It never compiles. It writes only a remote's graphs, which go into the usual cache.
    """
    if settings.flag("DISABLE"):
        return Attachment()
    if on_miss not in ("raise", "eager"):
        raise UsageError(
            f'on_miss is {on_miss!r}. load_pipe never compiles: use "raise" or "eager".'
        )
    names, mode = component_names(components), checked_mode(mode)
    if isinstance(dir, str) and "://" in dir:
        caches = Caches.open(
            BoundedStore.open(None), remotes=[dir], trust_keys=trust_keys, write_back=False
        )
        # With a revision given, no weight is read.
        origins = (origin_of(each.model, "any", pipe) for each in finder.find(pipe, names))
        models = [*dict.fromkeys(origin.name for origin in origins)]
        prefetch.start(caches, models)
        place, listings = dir, _of_remote(dir, caches, models)
    elif trust_keys is not None:
        raise UsageError(
            "load_pipe trusts a folder as it is, and would ignore trust_keys. To check its "
            'signatures, use attach(pipe, remotes=[folder], trust_keys=..., on_miss="raise").'
        )
    else:
        caches = Caches(BoundedStore(settings.path(dir, "dir"), read_only=True))
        place, listings = str(caches.store.root), _of_folder(caches.store)
    # The VAE is judged when it is called, because pipelines cast it then.
    denoisers = [part for part in finder.find(pipe, names) if not part.is_vae_half]
    listing = _Listing([], [])
    with suppress(*(CacheHung, RemoteError) if on_miss == "eager" else ()):
        listing = next(listings)
    regional = _holds_only_blocks(listing.manifests, denoisers)
    options = AttachOptions(
        on_miss, components=names, mode=mode, regional=regional, channels_last=channels_last
    )
    attached = AttachedTarget(pipe, caches, options)
    try:
        for denoiser in denoisers if on_miss == "raise" else ():
            while refusal := _refusal(caches.store, place, listing, denoiser, mode):
                if (fuller := next(listings, None)) is None:
                    raise refusal
                listing = fuller
    except BaseException:
        attached.close()
        raise
    return Attachment(pipe, attached)


class _Listing(NamedTuple):
    manifests: list[Manifest]
    damage: list[WarmpipeError]


def _of_folder(store: Store) -> Iterator[_Listing]:
    if not store.exists():
        raise CacheMiss(f"there is no folder {store.root}. save_pipe() writes one.")
    damage: list[WarmpipeError] = []
    yield _Listing([*store.scan("", on_damage=damage.append)], damage)


def _of_remote(remote: str, caches: Caches, models: list[str]) -> Iterator[_Listing]:
    """The models' shortlists, and then the whole remote. If that is down, the cache stands in."""
    from warmpipe.remote.reading.catalog import Catalog
    from warmpipe.remote.sync.commands import opener

    offered = []
    for source in caches.remotes:
        with suppress(RemoteError):  # The listing below says what is wrong.
            offered += [offer.manifest for each in models for offer in source.offers_of_model(each)]
    if offered:
        yield _Listing(offered, [])
    damage: list[WarmpipeError] = []
    try:
        manifests = Catalog(opener(remote, patience=0)()).manifests(None, damage)
    except RemoteError:
        if held := [each for each in caches.store.scan("") if each.model in models]:
            yield _Listing(held, [])
        raise
    yield _Listing(manifests, damage)


def _holds_only_blocks(manifests: list[Manifest], denoisers: list[Component]) -> bool:
    """Whether there are graphs only for repeated blocks, as `regional=True` makes."""
    kinds = {manifest.key.model.component for manifest in manifests}
    for denoiser in denoisers:
        own = {kind.removesuffix(parts_entry.SUFFIX) for kind in kinds}
        own = {kind for kind in own if f"{kind}.".startswith(f"{denoiser.kind}.")}
        if own and own <= {block.kind for block in finder.parts_of(denoiser, regional=True)}:
            return True
    return False


def _refusal(
    store: Store, place: str, listing: _Listing, denoiser: Component, mode: Mode
) -> WarmpipeError | None:
    """The error, unless there is a graph for the denoiser, or for a part of it."""
    kinds = {manifest.key.model.component for manifest in listing.manifests}
    errors: list[WarmpipeError] = []
    for component in denoiser, *(part for part in finder.parts_of(denoiser) if part.kind in kinds):
        try:
            _require_graph(store, place, listing, component, mode)
            return None
        except (CacheMiss, CompileError) as error:
            errors.append(error)
    return next((error for error in errors if isinstance(error, ArtifactMismatch)), errors[0])


def _require_graph(
    store: Store, place: str, listing: _Listing, component: Component, mode: Mode
) -> None:
    refusals = []
    try:
        fingerprint = Fingerprint(component.module, own_forward(component.module), CONVENTIONS)
        name = fingerprint.key.class_name
        family = (each for each in listing.manifests if each.key.module.class_name == name)
        # Of equal refusals the first is told, which is then not that of an adopted copy.
        oldest_first = sorted(family, key=lambda each: each.created)
        for manifest in sorted(oldest_first, key=lambda each: each.key.machine.device != "cpu"):
            refusal = module_mismatch(store, manifest, fingerprint, mode, _ADVICE)
            if refusal is None:
                return
            refusals.append(refusal)
    except Unsupported as error:
        raise CompileError(f"{component.kind} can't be compiled: {error}") from None
    if refusals and not listing.damage:
        raise min(refusals, key=lambda refusal: len(refusal.differences))
    cause = f": {listing.damage[0]}" if listing.damage else ""
    raise CacheMiss(f"{place} holds no graph for {component.kind}{cause}. {_ADVICE}")
