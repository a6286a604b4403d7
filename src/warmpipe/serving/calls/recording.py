"""Records the calls of an attached pipeline, for `cachectl plan`."""

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Signature
from warmpipe.integrations import components, sizes
from warmpipe.integrations.recording import arguments
from warmpipe.integrations.recording.setup import Setup
from warmpipe.keys.divisions import without_paths
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.key import Key
from warmpipe.keys.ranges import parse_dynamic
from warmpipe.lookup import Caches
from warmpipe.serving.options import AttachOptions
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall
from warmpipe.system import forks, settings

_MAX_SETUPS = 256
_USUAL_SWITCHES = {("conv precision", "tf32")}  # cuDNN's default.

requested = contextvars.ContextVar[dict[Signature, Key] | None]("requested graphs", default=None)
"""The keys that the components have asked for during this call of a pipeline."""


class _MadeCall(NamedTuple):
    setup: Setup | None
    table: bytes
    obstacles: tuple[str, ...]
    shapes: tuple[str, ...]
    is_published: bool = False

    def repeated(self, times: int) -> RecordedCall:
        table, obstacles = msgspec.json.decode(self.table), [*self.obstacles]
        if self.setup:
            table, obstacles = self.setup.table | table, self.setup.obstacles() + obstacles
        if self.setup and self.is_published:
            table |= self.setup.published
            obstacles = [*map(without_paths, obstacles)]
        return RecordedCall(table, obstacles, [*self.shapes], times)


class Recorder:
    """Makes a pipeline's calls, and counts each kind. It holds no module and no weight."""

    def __init__(self, caches: Caches, options: AttachOptions) -> None:
        self._caches, self._options = caches, options
        self._records = settings.flag("RECORD", default=True)
        self._has_counted = False
        self._setups: dict[frozenset[Signature], Setup] = {}
        """A change of the set-up that matters leads to other signatures."""

    @property
    def is_needed(self) -> bool:
        """Whether it must see the pipeline's calls. A build labels its graph with their sizes."""
        if self._options.ahead_of_time or self._caches.store.read_only:
            return False
        return self._records or self._options.builds

    def __call__(self, pipe: Any, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        if requested.get() is not None:  # A pipeline inside another, or a call through `super`.
            return call()
        keys: dict[Signature, Key] = {}
        token, is_sound = requested.set(keys), False
        try:
            with sizes.calling(pipe, args, kwargs):
                output, is_sound = call(), True
            return output
        except WarmpipeError:  # A miss that raises. Any other error is a bad request.
            is_sound = True
            raise
        finally:
            requested.reset(token)
            if is_sound and self._records:
                self._count(self._describe(pipe, args, kwargs, keys))

    def _count(self, made: _MadeCall) -> None:
        if not self._has_counted:
            self._caches.store.create()
            self._has_counted = True
        RECORDS.keep(self._caches.store.tree, made)
        write_back = self._caches.write_back
        if write_back and not write_back.address.kind.has_commits:
            log = forks.imported("warmpipe.remote.sync.gathering").log_of_calls(write_back)
            log.keep(made._replace(is_published=True))

    def _describe(self, pipe: Any, args: Any, kwargs: Any, keys: dict[Signature, Key]) -> _MadeCall:
        try:
            table, obstacles = arguments.describe(pipe, args, kwargs)
            switches = {pair for key in keys.values() for pair in key.call.switches.items()}
            for name, value in sorted(switches - _USUAL_SWITCHES):
                obstacles.append(f"it runs with the switch {name} set to {value}")
            denoised = (key for key in keys.values() if not key.model.component.startswith("vae."))
            shapes = [_shapes_of(key) for key in [*denoised][:1]]
            setup, table = self._setup(pipe, frozenset(keys)), table | _table_of(self._options)
            return _MadeCall(setup, canonical(table), (*obstacles,), (*shapes,))
        except Exception as error:  # The user's call has worked, and must not fail here.
            cause = f"warmpipe could not describe a {type(pipe).__name__} ({type(error).__name__})"
            return _MadeCall(None, b"{}", (cause,), ())

    def _setup(self, pipe: Any, signatures: frozenset[Signature]) -> Setup:
        if (setup := self._setups.get(signatures)) is None:
            if len(self._setups) >= _MAX_SETUPS:
                self._setups = {}
            served = {each.model for each in components.find(pipe, self._options.components)}
            setup = Setup(pipe, served, channels_last=self._options.channels_last)
            self._setups[signatures] = setup
        return setup


def _shapes_of(key: Key) -> str:
    return sha256(canonical([tensor.shape for tensor in key.call.tensors.values()]))[:16]


def _table_of(options: AttachOptions) -> dict[str, Any]:
    """The arguments of `attach` that decide which graphs are built."""
    dynamic: Any = parse_dynamic(options.dynamic)
    if isinstance(dynamic, dict):
        dynamic = {name: [sizes[0], sizes[-1], sizes.step] for name, sizes in dynamic.items()}
    table = {
        "mode": options.mode != "default" and options.mode,
        "dynamic": dynamic,
        "regional": bool(options.regional),
        "channels_last": bool(options.channels_last),
        "components": options.components,
    }
    return {key: value for key, value in table.items() if value}
