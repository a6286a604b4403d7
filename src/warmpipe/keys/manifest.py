"""An entry's manifest: its key, and the blobs that hold its graph."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple, Self, TypeVar

import msgspec
from msgspec.structs import force_setattr, replace

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.conditions import MAX_DEPTH, too_deep
from warmpipe.keys.encoding import Strict, canonical, sha256
from warmpipe.keys.key import Key

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 20
MAX_BLOB_BYTES = 1 << 30

BLOB_ROLES = ("package", "interface", "structure")
"""The compiled library, how to call it, and a description of the module it was built for."""

Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$", max_length=64)]
Blobs = Mapping[str, bytes]
"""The contents of an entry's blobs, by role."""

Sizes = dict[str, int]
"""Any of `width` and `height` in pixels, `frames` and `batch`."""

_SIZE = re.compile(r"\b(width|height|frames|batch)=([0-9]{1,9})\b")
_PROGRAM = re.compile(r"\nprogram=([0-9a-f]{16})\Z")
_LAST_YEAR = datetime(9999, 1, 1, tzinfo=UTC)
_Contents = TypeVar("_Contents")
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_NEWER = "was written by a newer release, and is left alone. Upgrade warmpipe to use it"


class BlobRef(Strict, frozen=True):
    digest: Digest
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOB_BYTES)]


class Claims(msgspec.Struct, frozen=True):
    """The fields of any release's manifest that say which other files it needs."""

    blobs: dict[str, BlobRef]
    id: Digest
    checksum: Digest


class NewerEntry(CorruptArtifact):
    """An undamaged entry has fields that this release does not know. It must be left alone."""

    def __init__(self, message: str, claims: Claims | None = None) -> None:
        super().__init__(message)
        self.claims = claims or Claims({}, "", "")

    @classmethod
    def among(cls, problems: Iterable[Exception]) -> list[Claims]:
        return [problem.claims for problem in problems if isinstance(problem, cls)]


class Manifest(Strict, frozen=True):
    format: int
    id: Digest
    key: Key
    label: str = msgspec.field(name="model")
    """The model's name, and maybe a line each for its program and sizes. It is not signed."""
    blobs: dict[str, BlobRef]
    created: Annotated[datetime, msgspec.Meta(tz=True)]
    build_seconds: Annotated[float, msgspec.Meta(ge=0)]
    checksum: str = ""
    """The digest of this manifest with an empty checksum."""

    @classmethod
    def create(
        cls, key: Key, blobs: Blobs, *, model: str, build_seconds: float, program: str | None = None
    ) -> Self:
        refs = {role: BlobRef(sha256(data), len(data)) for role, data in blobs.items()}
        seconds = round(float(build_seconds), 3)
        label = _with_program(model, program)
        return cls(FORMAT_VERSION, key.id, key, label, refs, _now(), seconds).sealed()

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        """Parses and checks untrusted bytes."""
        if len(data) > MAX_MANIFEST_BYTES:
            raise CorruptArtifact(f"the manifest is larger than {MAX_MANIFEST_BYTES} bytes")
        try:
            manifest = msgspec.json.decode(data, type=Manifest)
        except _MALFORMED as error:
            if _is_unknown_name(error):
                _raise_if_newer(data)
            raise CorruptArtifact(f"the manifest is malformed: {error}") from error
        if manifest.format != FORMAT_VERSION:
            raise CorruptArtifact(
                f"the manifest has format {manifest.format}, in a folder of format {FORMAT_VERSION}"
            )
        if too_deep(manifest.key.call.conditions):
            raise CorruptArtifact(f"the manifest has a condition nested more than {MAX_DEPTH} deep")
        key = canonical(manifest.key)  # Encoded once, since both digests cover it.
        if manifest.id != sha256(key):
            raise CorruptArtifact("the manifest's id is not the digest of its key")
        if manifest.checksum != replace(manifest, key=msgspec.Raw(key))._digest():
            raise CorruptArtifact("the manifest does not match its checksum")
        if manifest.blobs.keys() > {*BLOB_ROLES}:
            _raise_if_newer(data)
        if sorted(manifest.blobs) != sorted(BLOB_ROLES):
            raise CorruptArtifact(f"the manifest must name the blobs {', '.join(BLOB_ROLES)}")
        return manifest

    def encode(self) -> bytes:
        return canonical(self)

    def sealed(self) -> Self:
        return replace(self, checksum=self._digest())

    def adopted(self, revision: str, model: str) -> Self:
        """A manifest that lists the same graph under another revision."""
        key = self.key.with_revision(revision)
        created = _now()
        if created <= self.created < _LAST_YEAR:  # Whatever the clocks say, a copy is younger.
            created = self.created + timedelta(seconds=1)
        label = _with_program(model, self.program_hint)
        return replace(self, id=key.id, key=key, label=label, created=created).sealed()

    @property
    def model(self) -> str:
        """A Hub id, a folder's or file's name, or a class. Never a path."""
        return _PROGRAM.sub("", _split_off_sizes(self.label)[0])

    @property
    def program_hint(self) -> str | None:
        """The start of the digest of the program that its library was compiled from, if known."""
        found = _PROGRAM.search(_split_off_sizes(self.label)[0])
        return found[1] if found else None

    @property
    def sizes(self) -> Sizes:
        """The sizes of the call that the graph was built for, where they are known."""
        return {name: int(size) for name, size in _SIZE.findall(_split_off_sizes(self.label)[1])}

    @property
    def size_bytes(self) -> int:
        return sum(blob.size for blob in self.blobs.values())

    @property
    def content(self) -> str:
        """A digest of the key and the blobs. Two builds of one key may differ in it."""
        digests = (self.blobs[role].digest for role in BLOB_ROLES)
        return sha256(" ".join([self.id, *digests]).encode())

    @property
    def graph(self) -> str:
        """A digest of the blobs alone. The revisions that share a graph have the same one."""
        return sha256(" ".join([self.blobs[role].digest for role in BLOB_ROLES]).encode())

    @property
    def without_revision(self) -> bytes:
        """A value that only an entry and its adopted copies share."""
        key = self.key
        parts = key.model.component, key.model.force_upcast, key.call, key.machine, key.recipe
        return canonical([parts, key.module, self.blobs])

    def _digest(self) -> str:
        return sha256(canonical(replace(self, checksum="")))


class Found(NamedTuple):
    """An entry with its verified blobs."""

    manifest: Manifest
    blobs: Blobs
    signatures: Sequence[bytes] = ()
    """The valid ones that came with it from a remote."""


class Offer(NamedTuple):
    """An entry that a source has. Only its manifest has been read."""

    manifest: Manifest
    take: Callable[[], Found | None]
    """Reads and checks the rest. It returns `None` if the source has reported why it can't."""


class Built(NamedTuple):
    """A new graph that is not an entry yet."""

    key: Key
    blobs: Blobs
    seconds: float
    """What it took to build, or what its library once took if that `is_reused`."""
    program: str | None = None
    """The digest of its traced program."""
    is_reused: bool = False


class Failure(Strict, frozen=True):
    """Records that the model prevents a build. It applies to each call that its key would serve."""

    key: Key
    reason: str
    try_blocks: bool
    """Whether parts of the module may still compile."""

    def __post_init__(self) -> None:
        # Conditions that are too deep to evaluate are replaced, so the failure applies to no call.
        if too_deep(self.key.call.conditions):
            void = replace(self.key.call, conditions=[False])
            force_setattr(self, "key", replace(self.key, call=void))


class _BlobsOnly(msgspec.Struct):
    blobs: dict[str, BlobRef]


def labelled(model: str, sizes: Sizes) -> str:
    """A manifest's label. The sizes have no field of their own, which earlier releases refuse."""
    line = " ".join(f"{key}={size}" for key, size in sizes.items())
    return f"{model}\n{line}" if line else model


def program_hint(program: str) -> str:
    return program[:16]


def _with_program(label: str, program: str | None) -> str:
    name, sizes = _split_off_sizes(label)
    return f"{name}\nprogram={program_hint(program)}{sizes}" if program else label


def _split_off_sizes(label: str) -> tuple[str, str]:
    start, line_end, last = label.rpartition("\n")
    has_sizes = line_end and all(map(_SIZE.fullmatch, last.split(" ")))
    return (start, line_end + last) if has_sizes else (label, "")


def named_blobs(data: bytes) -> Collection[BlobRef]:
    """The blobs that a manifest names. The rest is not parsed or checked, which saves time."""
    try:
        return msgspec.json.decode(data, type=_BlobsOnly).blobs.values()
    except _MALFORMED:
        return ()


def read_blob(data: bytes, kind: type[_Contents]) -> _Contents:
    """Parses an `interface` blob, whose digest has been checked."""
    try:
        return msgspec.json.decode(data, type=kind)
    except _MALFORMED as error:
        if _is_unknown_name(error):
            raise NewerEntry(f"an entry {_NEWER}") from error
        raise CorruptArtifact(f"the entry's interface is malformed: {error}") from error


def _is_unknown_name(error: Exception) -> bool:
    return str(error).startswith(("Object contains unknown field", "Invalid enum value"))


def _raise_if_newer(data: bytes) -> None:
    """Raises `NewerEntry` if the checksum is right, since damage would have broken it."""
    with suppress(*_MALFORMED):
        claims, fields = msgspec.json.decode(data, type=Claims), msgspec.json.decode(data)
        if claims.checksum == sha256(canonical(fields | {"checksum": ""})):
            raise NewerEntry(f"entry {claims.id[:8]} {_NEWER}", claims)


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
