"""Handles Ctrl-C and a server's timeouts, so that they never break a build or look like a fault."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

_waiting: dict[int, Callable[[], object]] = {}
_thread = threading.local()


class _Interruption(BaseException):
    """Carries a handler's error past the `except Exception` of other people's code."""


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Holds signals until `deliver` or the end. One that comes twice is handled at once.

    An error in the middle of an import, or of torch's set-up for a trace, breaks all later traces.
    """
    handlers = _handlers() if _is_main_thread() else {}

    def hold(number: int, frame: Any) -> None:
        is_repeat = number in _waiting
        _waiting[number] = lambda: handlers[number](number, frame)
        if is_repeat:
            deliver()

    try:
        try:
            for number in handlers:
                signal.signal(number, hold)
            yield
        finally:
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:
                    signal.signal(number, handler)
            deliver()
    except _Interruption as interruption:
        raise interruption.args[0] from None


@contextlib.contextmanager
def ended_by(event: threading.Event, error: Exception) -> Iterator[None]:
    """Lets another thread be interrupted: once the event is set, `deliver` raises the error."""
    _thread.ending = event, error
    try:
        with deferred():
            yield
    finally:
        del _thread.ending


def deliver() -> None:
    """Runs the handlers of the signals that are held."""
    if (ending := getattr(_thread, "ending", None)) and ending[0].is_set():
        raise _Interruption(ending[1])
    while _waiting and _is_main_thread():
        try:
            _waiting.popitem()[1]()
        except Exception as error:
            raise _Interruption(error) from None


def raise_interruption(error: BaseException | None) -> None:
    """If an interrupt or a signal's handler led to this error, raises what it raised."""
    if not _is_main_thread():
        return
    functions = (getattr(handler, "func", handler) for handler in _handlers().values())
    codes = {getattr(function, "__code__", None) for function in functions}
    while error is not None:
        frames = traceback.walk_tb(error.__traceback__)
        if not isinstance(error, Exception) or any(frame.f_code in codes for frame, _ in frames):
            raise error from None
        error = error.__cause__


def _handlers() -> dict[int, Callable[..., Any]]:
    handlers = ((number, signal.getsignal(number)) for number in signal.valid_signals())
    return {number: handler for number, handler in handlers if callable(handler)}


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
