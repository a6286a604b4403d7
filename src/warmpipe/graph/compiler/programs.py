"""Names a traced program by a digest, so that a library that was compiled from it serves again.

A library holds the digest of its own program. An entry's signature covers the library, and so it
covers that link too.
"""

import io
import json
import zipfile
from typing import Any

import msgspec

from warmpipe.graph.compiler.protocol import CompileJob, CompileReply
from warmpipe.keys import package
from warmpipe.keys.encoding import Strict, canonical, sha256

_ORIGIN_FILE = "model/extra/origin.json"
_RANDOM_FILE = "/serialization_id"
# These say where in the source an operation came from. All else counts, whether we know it or not.
_SOURCE_NOTES = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn")


class _Origin(Strict, frozen=True):
    program: str
    reply: CompileReply


def digest(job: CompileJob, program: bytes) -> str:
    """A digest of the program with its constants, and of what the compiler is asked to make."""
    with zipfile.ZipFile(io.BytesIO(program)) as archive:
        names = [name for name in archive.namelist() if not name.endswith(_RANDOM_FILE)]
        files = {name: sha256(_essence(name, archive.read(name))) for name in names}
    return sha256(canonical([files, job.recipe, job.switches, job.tensors, job.dynamic]))


def with_origin(library: bytes, program: str, reply: CompileReply) -> bytes:
    """Adds the program's digest and the compiler's reply to a package."""
    origin = canonical(_Origin(program, reply))
    return package.pack(package.unpack(library) | {_ORIGIN_FILE: origin})


def reply_for(library: bytes, program: str) -> CompileReply | None:
    """What the compiler said of this package, or `None` if it is not that of the program."""
    try:
        origin = msgspec.json.decode(package.unpack(library).get(_ORIGIN_FILE, b""), type=_Origin)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return origin.reply if origin.program == program else None


def _essence(name: str, data: bytes) -> bytes:
    if not name.endswith(".json"):
        return data
    return json.dumps(json.loads(data, object_hook=_without_source_notes)).encode()


def _without_source_notes(fields: dict[str, Any]) -> dict[str, Any]:
    for note in _SOURCE_NOTES if "target" in fields else ():
        fields.get("metadata", {}).pop(note, None)
    return fields
