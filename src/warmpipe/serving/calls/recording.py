"""Records the calls of an attached pipeline, for `cachectl plan`."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from warmpipe.errors import WarmpipeError
from warmpipe.graph.device import switches
from warmpipe.graph.device.without_torch import library_version
from warmpipe.integrations import components, sizes
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.integrations.notation import Need
from warmpipe.integrations.recording import arguments
from warmpipe.integrations.recording.setup import Setup
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.key import Key
from warmpipe.keys.parts_entry import without_paths
from warmpipe.keys.ranges import parse_dynamic
from warmpipe.lookup import Caches
from warmpipe.serving.calls import needs
from warmpipe.serving.options import AttachOptions
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall
from warmpipe.system import forks, settings

_MAX_SETUPS = 256
_USUAL_SWITCHES = {"cuda": {"conv precision": "tf32"}}  # cuDNN's default.
_MAX_NAMES = 3


class _MadeCall(NamedTuple):
    setup: Setup | None
    table: bytes
    obstacles: tuple[str, ...]
    shapes: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()
    is_published: bool = False

    def repeated(self, times: int) -> RecordedCall:
        table, obstacles = msgspec.json.decode(self.table), [*self.obstacles]
        if self.setup:
            table, obstacles = self.setup.table | table, self.setup.obstacles + obstacles
        if self.setup and self.is_published:
            table |= self.setup.published
            obstacles = [*map(without_paths, obstacles)]
            steps = table.pop("setup", [])
            if kept := [step for step in steps if without_paths(step) == step]:
                table["setup"] = kept
        asked = [*map(str, self.needs)]
        return RecordedCall(table, obstacles, [*self.shapes], times, asked, int(time.time()))


class Recorder:
    """Makes a pipeline's calls, and counts each kind. It holds no module and no weight."""

    def __init__(self, caches: Caches, options: AttachOptions) -> None:
        self._caches, self._options = caches, options
        self._records = settings.flag("RECORD", default=True)
        self._has_counted = False
        self._setups: dict[tuple[Need, ...], Setup] = {}
        """A change of the set-up that matters leads to other needs."""

    @property
    def is_needed(self) -> bool:
        """Whether it must see the pipeline's calls. A build labels its graph with their sizes."""
        if self._options.ahead_of_time or self._caches.store.read_only:
            return False
        return self._records or self._options.builds

    def __call__(self, pipe: Any, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        if needs.current.get():  # A pipeline inside another, or a call through `super`.
            return call()
        asked, is_sound = needs.Asked(), False
        collecting = asked.collecting() if self._records else contextlib.nullcontext()
        try:
            with collecting, sizes.calling(pipe, args, kwargs):
                output = call()
            is_sound = True
            return output
        except WarmpipeError:  # A miss that raises. Any other error is a bad request.
            is_sound = True
            raise
        finally:
            if is_sound and self._records:
                self._count(self._describe(pipe, args, kwargs, asked))

    def _count(self, made: _MadeCall) -> None:
        if not self._has_counted:
            self._caches.store.create()
            self._has_counted = True
        RECORDS.keep(self._caches.store.tree, made)
        write_back = self._caches.write_back
        if write_back and not write_back.address.kind.has_commits:
            log = forks.imported("warmpipe.remote.sync.gathering").log_of_calls(write_back)
            log.keep(made._replace(is_published=True))

    def _describe(self, pipe: Any, args: Any, kwargs: Any, asked: needs.Asked) -> _MadeCall:
        try:
            options = next(iter(asked.options.values()), self._options)
            setup = self._setup(pipe, (*asked.needs,), options)
            keys = asked.keys.values()
            table = arguments.describe(pipe, args, kwargs) | _table_of(options)
            if self._options.components:
                table["components"] = self._options.components
            if changed := _changed_switches(setup.table["device"]):
                table["switches"] = changed
            libraries = {"torch", *(name for key in keys for name in key.module.libraries)}
            table["versions"] = {name: _version(name) for name in libraries}
            denoised = [key for key in keys if not key.model.component.startswith("vae.")]
            shapes = (_shapes_of(denoised[0]),) if denoised else ()
            obstacles = (*_obstacles(asked),)
            return _MadeCall(setup, canonical(table), obstacles, shapes, (*asked.needs,))
        except Exception as error:  # The user's call has worked, and must not fail here.
            cause = f"warmpipe could not describe a {type(pipe).__name__} ({type(error).__name__})"
            return _MadeCall(None, b"{}", (cause,))

    def _setup(self, pipe: Any, asked: tuple[Need, ...], options: AttachOptions) -> Setup:
        if (setup := self._setups.get(asked)) is None:
            if len(self._setups) >= _MAX_SETUPS:
                self._setups = {}
            served = {each.model for each in components.find(pipe, self._options.components)}
            setup = Setup(pipe, served, channels_last=options.channels_last)
            if options.revision and setup.published:  # For a folder, it is only a label.
                setup.table["revision"] = options.revision
            self._setups[asked] = setup
        return setup


_version = functools.cache(library_version)


def _obstacles(asked: needs.Asked) -> Iterator[str]:
    for component, reason in asked.refusals.items():
        yield f"no graph can serve its {component}: {reason}"
    for component, names in asked.own_code.items():
        if names:
            listed = ", ".join(sorted(names)[:_MAX_NAMES])
            yield f"its {component} has code that is not diffusers' own: {listed}"


def _changed_switches(device_type: str) -> dict[str, str]:
    now = switches.read(device_type) | CONVENTIONS.switches()
    usual = _USUAL_SWITCHES.get(device_type, {})
    now = dict.fromkeys(usual, "none") | now
    return {name: value for name, value in now.items() if value != usual.get(name)}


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
    }
    return {key: value for key, value in table.items() if value}
