"""The base of all stored data, and the one way in which it is written and hashed."""

import hashlib

import msgspec


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Plain data. An unknown field could change the meaning, so it is refused."""


def canonical(value: object) -> bytes:
    """JSON with sorted keys and no white space."""
    return msgspec.json.encode(value, order="sorted")


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
