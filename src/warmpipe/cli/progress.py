"""Shows what long work is doing, and for how long."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.live import Live
from rich.text import Text

from warmpipe.cli.output import say
from warmpipe.keys.explain import printable

_LOG_EVERY_SECONDS = 15

# Text comes from manifests and users, so Rich must not interpret it.
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class _Activity(logging.Handler):
    """Keeps the library's latest log message, which says what it is doing now."""

    def __init__(self) -> None:
        super().__init__()
        self._latest = "starting", time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self._latest = printable(record.getMessage()), time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._latest[1]

    def __str__(self) -> str:
        return f"... {self._latest[0]} ({self.seconds:.0f} s)"


@contextlib.contextmanager
def showing_activity() -> Iterator[None]:
    """Shows the current activity: live on a terminal, and otherwise as an occasional line."""
    activity, done = _Activity(), threading.Event()

    def keep_logging() -> None:
        while not done.wait(_LOG_EVERY_SECONDS):
            if activity.seconds > _LOG_EVERY_SECONDS / 2:
                say(str(activity))

    with contextlib.ExitStack() as stack:
        logging.getLogger("warmpipe").addHandler(activity)
        stack.callback(logging.getLogger("warmpipe").removeHandler, activity)
        stack.callback(done.set)
        if stderr.is_terminal:
            live = Live(console=stderr, transient=True, get_renderable=lambda: Text(str(activity)))
            stack.enter_context(live)
        else:
            threading.Thread(target=keep_logging, daemon=True).start()
        yield


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    if not stderr.is_terminal:
        yield lambda done, total: None
        return
    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), "entries")
    with progress.Progress(*columns, console=stderr, transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
