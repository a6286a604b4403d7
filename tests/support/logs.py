"""The logs through which this process reports to caches and remotes."""

from warmpipe.store import log


def _of_remotes():
    pairs = (place for place in [*log._logs] if isinstance(place, tuple))
    return [place for place in pairs if hasattr(place[0], "kind")]


def _end(place):
    log._logs.pop(place)._write = lambda counts: True


def flush_logs():
    for each in [*log._logs.values()]:
        each.flush()


def end_logs():
    """Forgets the logs of remotes, as a new process would have.

    A node that outlives its test must not ask a cloud with the settings of another, or none.
    """
    for place in _of_remotes():
        _end(place)


def write_and_end_cache_logs():
    """Writes what the logs of cache folders hold, and forgets them, as an exit would."""
    for place in log._logs.keys() - _of_remotes():
        log._logs[place].flush()
        _end(place)
