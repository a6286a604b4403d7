"""Reads and writes a lock file, which names the exact entries that a roll-out needs."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from warmpipe.errors import UsageError
from warmpipe.graph.device.without_torch import library_version
from warmpipe.keys import conditions
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable, quoted, shortened, suggestion
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import ABSENT
from warmpipe.plan import readers, toml_files

FORMAT = 1
MAX_LOCK_BYTES = 4 << 20
MAX_ENTRIES = 5000

_HEADING = f"# Written by `cachectl build --lock`.\nformat = {FORMAT}\n"
_AGAIN = "Write the file again with `cachectl build --lock`."
_DIGEST = "[0-9a-f]{64}"
_NAMES = {"id": _DIGEST, "content": _DIGEST, "folder": "/".join(["[0-9a-f]{16}"] * 3)}
_LABELS = ("model", "revision", "component", "dtype", "inputs", "mode", "device", "versions")


class Locked(NamedTuple):
    """One entry of a lock file."""

    id: str
    content: str
    folder: str
    model: str
    component: str
    packages: tuple[tuple[str, str], ...]
    """The names and versions of the packages that the graph depends on and that its key lacks."""

    def __str__(self) -> str:
        label = " of ".join(filter(None, [self.component, self.model]))
        return printable(f"entry {self.id[:8]} ({shortened(label)})" if label else self.id[:8])


LockFile = dict[str, Locked]
"""The entries by id."""


def read_lock_file(path: Path) -> LockFile:
    return toml_files.read(path, "lock file", MAX_LOCK_BYTES, _entries)


def write_lock_file(path: Path, manifests: Iterable[Manifest]) -> None:
    """Replaces the file in one step. Its text depends on nothing but the set of entries."""
    # git merges lines, so each entry is one line. With a blank line between two entries, a change
    # of each is no conflict.
    lines = sorted(f"  {_inline(_table(each))},\n" for each in manifests)
    data = "\n".join([_HEADING, "entry = [\n", *lines, "]\n"]).encode()
    if len(lines) > MAX_ENTRIES or len(data) > MAX_LOCK_BYTES:
        raise UsageError(
            f"a lock file has at most {MAX_ENTRIES} entries and {MAX_LOCK_BYTES} bytes. "
            "Split the plan."
        )
    target = path.resolve()
    temporary = target.with_name(f".warmpipe-{os.urandom(16).hex()}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(target)
    except OSError as error:  # A failed write names no file.
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def require_replaceable(path: Path) -> None:
    """Raises before a long build if the lock file could not be written, or is another file."""
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"can't write the lock file {path}. Name one in a writable folder.")
    if path.exists() and not (path.is_file() and _looks_like_a_lock_file(path)):
        raise UsageError(f"{path} is not a lock file, and would be lost. Name another file.")


def _looks_like_a_lock_file(path: Path) -> bool:
    """It need not be valid, since writing it again is how a merge conflict is resolved."""
    with path.open("rb") as file:
        start = file.read(MAX_LOCK_BYTES).replace(b"\0", b"")  # So that UTF-16 is found too.
    return not start.strip() or b"entry = [" in start or b"[[entry]]" in start


def _inline(table: dict[str, Any]) -> str:
    """A table of texts and tables, as one line of TOML."""
    import tomli_w

    pairs = []
    for key, value in table.items():
        if isinstance(value, dict):
            pairs.append(f"{key} = {_inline(value)}")
        else:
            pairs.append(tomli_w.dumps({key: value}).removesuffix("\n"))
    return f"{{ {', '.join(pairs)} }}"


def _table(manifest: Manifest) -> dict[str, Any]:
    entry, key = Entry.from_manifest(manifest), manifest.key
    versions = {**key.module.libraries, "torch": entry.torch_version}
    table: dict[str, Any] = {
        "model": entry.model,
        "revision": entry.revision,
        "component": entry.component,
        "dtype": entry.dtype,
        "inputs": shortened("; ".join(map(" ".join, sorted(entry.inputs.items()))), 300),
        "mode": entry.mode,
        "device": f"{entry.device} {key.machine.gpu_capability or key.machine.cpu_level}",
        "versions": ", ".join(map(" ".join, sorted(versions.items()))),
        "folder": key.folder,
        "id": manifest.id,
        "content": manifest.content,
    }
    if packages := _packages_read(key):
        table["packages"] = packages
    return table


def _packages_read(key: Key) -> dict[str, str]:
    """This machine's versions of the packages whose code or values the graph's call reads.

    The key has only digests of those, which can't be computed without importing the packages.
    """
    readings = conditions.all_variables(key.call.conditions)
    packages = filter(None, map(conditions.package_read, readings))
    names = set(filter(str.isidentifier, packages)) - {"torch", *sys.stdlib_module_names}
    versions = {name: library_version(name) for name in names}
    versions = {name: version for name, version in versions.items() if version != ABSENT}
    if any(reading.endswith(conditions.PEFT_FLAG) for reading in readings):
        versions["peft"] = library_version("peft")  # Then its absence matters too.
    return {name: versions[name] for name in sorted(versions.keys() - key.module.libraries.keys())}


def _entries(document: dict[str, Any]) -> LockFile:
    if "build" in document:
        raise UsageError("it is a plan. Give it with --plan.")
    document = _with_known_keys(document, ["format", "entry"])
    if str(document.get("format", FORMAT)).strip() != str(FORMAT):
        found = quoted(document["format"])
        raise UsageError(
            f"it has format {found}, and this release reads {FORMAT}. Upgrade warmpipe."
        )
    tables = document.get("entry", [])
    tables = tables if isinstance(tables, list) else [tables]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"it has no entry. {_AGAIN}")
    if len(tables) > MAX_ENTRIES:
        raise UsageError(f"it has more than {MAX_ENTRIES} entries. Split it.")
    lock_file: LockFile = {}
    for number, table in enumerate(tables, 1):
        try:
            locked = _locked(table)
        except UsageError as error:
            raise UsageError(f"entry number {number}: {error}") from None
        if lock_file.setdefault(locked.id, locked).content != locked.content:
            raise UsageError(
                f"{locked} is there twice, with different contents. Keep the one that was pushed."
            )
    return lock_file


def _locked(table: dict[str, Any]) -> Locked:
    table = _with_known_keys(table, [*_NAMES, *_LABELS, "packages"])
    names = {key: str(table.get(key, "")).strip().lower() for key in _NAMES}
    for key, pattern in _NAMES.items():
        if not re.fullmatch(pattern, names[key]):
            found = f"{quoted(table[key])}, which is malformed" if key in table else "missing"
            raise UsageError(f"its {key} is {found}. {_AGAIN}")
    model, component = (str(table.get(key, "")).strip() for key in ("model", "component"))
    packages = table.get("packages", {})
    if not (isinstance(packages, dict) and all(map(re.compile(r"\w{1,100}").fullmatch, packages))):
        raise UsageError(f"its packages are {quoted(packages)}, which is malformed. {_AGAIN}")
    versions = tuple((name, str(version).strip()) for name, version in packages.items())
    return Locked(**names, model=model, component=component, packages=versions)


def _with_known_keys(table: dict[str, Any], known: list[str]) -> dict[str, Any]:
    spelled = {readers.key(name): value for name, value in table.items()}
    if len(spelled) < len(table):
        raise UsageError("a key is given twice, in two spellings.")
    if unknown := spelled.keys() - {*known}:
        name = min(unknown)
        raise UsageError(f"there is no key {quoted(name)}. {suggestion(name, known) or _AGAIN}")
    return spelled
