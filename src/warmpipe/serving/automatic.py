"""Attaches pipelines as they are made, for `cachectl run`, until the program attaches one."""

import contextvars
import functools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from warmpipe.errors import UsageError
from warmpipe.integrations import components

logger = logging.getLogger("warmpipe")


class Closable(Protocol):
    def close(self) -> None: ...


_is_automatic = contextvars.ContextVar("attaching automatically", default=False)
_program_attaches = threading.Event()
_attachments: weakref.WeakSet[Closable] = weakref.WeakSet()
_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()


def attach_after(cls: type, method: str, attach: Callable[[Any], object]) -> None:
    """Attaches each instance of the class once that method has given it a denoiser or a VAE."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def then_attach(pipe: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(pipe, *args, **kwargs)
        if not (_program_attaches.is_set() or pipe in _pipelines) and _can_be_served(pipe):
            _pipelines.add(pipe)
            token = _is_automatic.set(True)
            try:
                attach(pipe)
            finally:
                _is_automatic.reset(token)
        return result

    setattr(cls, method, then_attach)


def note(attachment: Closable) -> None:
    """Is told of every attachment. One that the program has made ends all the automatic ones."""
    if _is_automatic.get():
        _attachments.add(attachment)
        return
    _program_attaches.set()
    while _attachments:
        _attachments.pop().close()


def _can_be_served(pipe: Any) -> bool:
    try:
        found = components.find(pipe, None)
        for component in found:
            components.refuse_compiled(component)
    except UsageError as error:
        logger.warning("%s is not attached: %s", type(pipe).__name__, error)
        return False
    return bool(found)
