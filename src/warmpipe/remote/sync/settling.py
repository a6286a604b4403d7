"""Repeats a change to a remote beside other writers, until it is known to have landed."""

from collections.abc import Callable
from typing import TypeVar

from warmpipe.remote.backends.retries import RateLimited, Unsettled
from warmpipe.remote.contract import Remote

MAX_ROUNDS = 100

Opened = TypeVar("Opened", bound=Remote)
Result = TypeVar("Result")


def settle(
    connect: Callable[[], Opened],
    attempt: Callable[[Opened], Result],
    left: Callable[[], int] = lambda: 0,
) -> Result:
    """`attempt` looks and then writes. After a lost race or an unclear answer it is run again."""
    remote, failures, rounds = connect(), 0, 0
    while rounds < MAX_ROUNDS:
        commit, before = remote.commit, left()
        try:
            return attempt(remote)
        except Unsettled as error:
            error.pause(failures := failures + 1)
            rounds += not isinstance(error, RateLimited)
        remote = connect()
        # While the remote moves on, somebody's write is succeeding, and our turn will come.
        if (remote.commit, left()) != (commit, before):
            failures = 0
    raise Unsettled(f"{remote.name} changed under {MAX_ROUNDS} tries in a row. Try again.")
