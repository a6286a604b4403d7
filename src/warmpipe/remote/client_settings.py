"""Checks the variables that a remote's client reads, and keeps their secrets out of messages.

It imports no client, so `attach` can afford it.
"""

import os
import re

from warmpipe.errors import RemoteError
from warmpipe.keys.explain import printable
from warmpipe.remote import kinds
from warmpipe.remote.addresses import Address

# A URL's query or user, a header that a library quotes, and pasted JSON may each hold a secret.
_MAY_BE_SECRET = re.compile(r"(?<=\?)\S+|(?<=//)[^\s/]+(?=@)|(?<=header value).*|\{.*", re.DOTALL)
_SHORTEST_SECRET = 8


class BadSetting(RemoteError):
    """A variable of the remote's client can't be right."""


def variable(*names: str) -> str:
    """The value of the first of these variables that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def check(address: Address) -> None:
    """Raises `BadSetting`. Its message never shows a value, as any of them may be a secret."""
    client = address.kind.client

    def refuse(name: str, fault: str) -> BadSetting:
        return BadSetting(f"{address} can't be used, because {name} {fault}.")

    for name in client.secrets:
        value = variable(name) if client.strips_secrets else os.environ.get(name, "")
        if not (value.isascii() and value.isprintable()):
            raise refuse(
                name,
                "has a line break or another character that no key or token has. "
                "Set it again, with `printf` in place of `echo`",
            )
    for name in client.endpoints:
        if (url := os.environ.get(name)) and not re.fullmatch(r"https?://[^\s/]\S*", url):
            raise refuse(name, "is not a URL. Start it with https:// or http://")
    for name in client.files:
        if (path := os.environ.get(name)) and not os.path.exists(path):
            raise refuse(name, "names no file. Set it to a file's path, and not to its contents")


def without_secrets(words: object) -> str:
    """A client's or a server's words, made fit for a message."""
    text = str(words)
    for name in (name for kind in kinds.ALL for name in kind.client.secrets):
        if len(secret := variable(name)) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"<{name}>")
    return printable(" ".join(_MAY_BE_SECRET.sub("...", text).split())[:300])
