"""Reads what users write for remotes: addresses, lists and the timeout."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from warmpipe.errors import UsageError
from warmpipe.keys.explain import quoted
from warmpipe.system import settings
from warmpipe.system.settings import PathLike

DEFAULT_TIMEOUT_SECONDS = 30
_LONGEST_SECONDS = 86_400  # Sockets and locks overflow on very long ones.

Paths = Sequence[PathLike] | PathLike | None

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"({_NAME}/{_NAME})/?(?:@([^\s\x00-\x1f]+))?", re.ASCII)
_FORMS = "Write hf://owner/repo, hf://owner/repo@revision or a folder's path."


class HubAddress(NamedTuple):
    repo_id: str
    revision: str | None

    def __str__(self) -> str:
        return f"hf://{self.repo_id}" + (f"@{self.revision}" if self.revision else "")


Address = HubAddress | Path


def parse_address(remote: PathLike) -> Address:
    """Reads a remote's address. `owner/repo` is a repo unless it is a folder or a `Path`."""
    text = os.fspath(remote)
    if not text.strip() or "\0" in text:
        raise UsageError(f"{quoted(text)} is not a remote. {_FORMS}")
    if isinstance(remote, str):
        match = _REPO.fullmatch(text.removeprefix("hf://"))
        if match and not os.path.isdir(text):
            return HubAddress(match[1], match[2])
        if text.startswith("hf://"):
            raise UsageError(f"{quoted(text)} does not name a Hub repo. {_FORMS}")
        if scheme := re.match(r"[A-Za-z][\w+.-]*://", text):
            # Only the scheme is shown: the rest of a URL may hold a token.
            raise UsageError(f"a remote can't start with {scheme[0]}. {_FORMS}")
    return settings.path(text, "the remote").absolute()


def paths_or_setting(given: Paths, setting: str) -> Sequence[PathLike]:
    """One path or several, or for `None` those in `WARMPIPE_<setting>`."""
    if given is None:
        return settings.items(setting)
    paths = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"{setting.lower()} takes strings or paths, not {type(path).__name__}."
            )
    return paths


def timeout_seconds() -> float:
    seconds = settings.seconds("REMOTE_TIMEOUT", DEFAULT_TIMEOUT_SECONDS)
    if not seconds:
        raise UsageError("WARMPIPE_REMOTE_TIMEOUT is 0. Set it to a positive number of seconds.")
    return min(seconds, _LONGEST_SECONDS)
