"""The `package` blob: a zip archive of one compiled library, read as untrusted input."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping

from warmpipe.errors import CorruptArtifact

MAX_UNPACKED_BYTES = 2 << 30
MAX_MEMBERS = 10_000

_SAFE_PART = re.compile(r"(?!\.\.?$)[A-Za-z0-9_.+-]{1,200}")


def pack(members: Mapping[str, bytes]) -> bytes:
    """Archives files without compression, since decompressing would slow a warm start."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def unpack(package: bytes) -> dict[str, bytes]:
    """The archive's files by relative path. Raises `CorruptArtifact` for an unsafe archive."""
    try:
        with zipfile.ZipFile(io.BytesIO(package)) as archive:
            members = archive.infolist()
            _check(members)
            return {member.filename: _read(archive, member) for member in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise CorruptArtifact(f"the package is not a readable archive: {error}") from error


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size)


def _check(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MAX_MEMBERS:
        raise CorruptArtifact(f"the package holds more than {MAX_MEMBERS} files")
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise CorruptArtifact(f"the package unpacks to more than {MAX_UNPACKED_BYTES} bytes")
    for member in members:
        if not all(_SAFE_PART.fullmatch(part) for part in member.filename.split("/")):
            raise CorruptArtifact(f"the package holds the unsafe path {member.filename!r}")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise CorruptArtifact(f"the package compresses {member.filename} in an unknown way")
