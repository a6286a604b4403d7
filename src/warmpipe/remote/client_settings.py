"""Checks the variables that a remote's client reads, and keeps their secrets out of messages.

It imports no client, so `attach` can afford it.
"""

import os
import re

from warmpipe.errors import RemoteError
from warmpipe.keys.explain import printable
from warmpipe.remote.addresses import Address, BucketAddress, CloudAddress, HubAddress

_SECRETS = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    "az": ("AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_CONNECTION_STRING"),
    "hf": ("HF_TOKEN",),
}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "gs": ("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE",),
    "az": ("AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"),
    "hf": ("HF_ENDPOINT",),
}
_FILES = {
    "s3": ("AWS_CA_BUNDLE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS",),
    "az": ("AZURE_FEDERATED_TOKEN_FILE",),
}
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
    scheme = "hf" if isinstance(address, HubAddress | BucketAddress) else ""
    scheme = address.scheme if isinstance(address, CloudAddress) else scheme

    def refuse(name: str, fault: str) -> BadSetting:
        return BadSetting(f"{address} can't be used, because {name} {fault}.")

    for name in _SECRETS.get(scheme, ()):
        # Only botocore takes the white space around a value for a part of it.
        value = os.environ.get(name, "") if scheme == "s3" else variable(name)
        if not (value.isascii() and value.isprintable()):
            raise refuse(
                name,
                "has a line break or another character that no key or token has. "
                "Set it again, with `printf` in place of `echo`",
            )
    for name in _ENDPOINTS.get(scheme, ()):
        if (url := os.environ.get(name)) and not re.fullmatch(r"https?://[^\s/]\S*", url):
            raise refuse(name, "is not a URL. Start it with https:// or http://")
    for name in _FILES.get(scheme, ()):
        if (path := os.environ.get(name)) and not os.path.exists(path):
            raise refuse(name, "names no file. Set it to a file's path, and not to its contents")


def without_secrets(words: object) -> str:
    """A client's or a server's words, made fit for a message."""
    text = str(words)
    for name in (name for names in _SECRETS.values() for name in names):
        if len(secret := variable(name)) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"<{name}>")
    return printable(" ".join(_MAY_BE_SECRET.sub("...", text).split())[:300])
