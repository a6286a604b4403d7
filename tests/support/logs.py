"""The logs through which this process reports to remotes."""

from warmpipe.store import log


def _places():
    pairs = (place for place in [*log._logs] if isinstance(place, tuple))
    return [place for place in pairs if hasattr(place[0], "kind")]


def flush_logs():
    for place in _places():
        log._logs[place].flush()


def end_logs():
    """Forgets them, as a new process would have.

    A node that outlives its test must not ask a cloud with the settings of another, or none.
    """
    for place in _places():
        log._logs.pop(place)._write = lambda counts: True
