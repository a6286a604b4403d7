"""A Hub repo's README, which says what graphs the repo has and how to use them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.encoding import sha256
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable, shortened
from warmpipe.keys.manifest import Manifest
from warmpipe.remote.contract import Reader
from warmpipe.remote.reading.catalog import Catalog

PATH = "README.md"
MAX_ROWS = 100

_MAX_BYTES = 1 << 20
_SEAL = b"<!-- warmpipe keeps this file up to date, unless you edit it. "
_TEXT = """\
---
tags:
- warmpipe
---

# Compiled graphs

This is a warmpipe cache. It has compiled graphs for diffusers pipelines, and no weights.

| model | components | sizes | dtype | device | torch | entries |
| --- | --- | --- | --- | --- | --- | --- |
{rows}

A graph serves only the torch build and the kind of machine that it was made for. This lists all
{count} entries:

    cachectl list --remote {name}

## Using them

The entries are native code. Get the public key from their builder, never from this repo.

    cachectl pull {name} --trust-key team.pub

Then attach the pipeline, and call it as before:

    warmpipe.attach(pipe)

"""


@runtime_checkable
class _Repo(Protocol):
    def has_other_files(self) -> bool: ...


def renewed(remote: Reader, catalog: Catalog) -> dict[str, bytes]:
    """The README by its path, if it is missing or out of date.

    One that someone wrote stays. A repo that has other files gets none, as it may be a model's.
    """
    try:
        old = remote.read(PATH, _MAX_BYTES)
    except CorruptArtifact:
        return {}
    if old is None:
        if isinstance(remote, _Repo) and remote.has_other_files():
            return {}
    elif old != _sealed(old.rpartition(_SEAL)[0]):
        return {}
    manifests = catalog.manifests(None, [])
    text = _TEXT.format(name=remote.name, count=len(manifests), rows=_rows(manifests))
    new = _sealed(text.encode())
    if new == old:
        return {}
    return {PATH: new}


def _sealed(text: bytes) -> bytes:
    """The text and its digest, which shows whether someone has edited it."""
    return b"%s%s%s -->\n" % (text, _SEAL, sha256(text)[:16].encode())


def _rows(manifests: list[Manifest]) -> str:
    groups = defaultdict(list)
    for manifest in manifests:
        entry, gpu = Entry.from_manifest(manifest), manifest.key.machine.gpu_capability
        device = f"{entry.device} {gpu or ''}".strip()
        groups[entry.model, entry.dtype, device, entry.torch_version].append(entry)
    rows = []
    for (model, *machine), entries in sorted(groups.items())[:MAX_ROWS]:
        components = _listed(each.component for each in entries)
        sizes = _listed(each.purpose for each in entries)
        cells = map(_as_text, (model, components, sizes, *machine, str(len(entries))))
        rows.append(f"| {' | '.join(cells)} |")
    if len(groups) > MAX_ROWS:
        rows.append("| and more |")
    return "\n".join(rows)


def _listed(words: Iterable[str]) -> str:
    return ", ".join(sorted({*words} - {""}))


def _as_text(cell: str) -> str:
    """Escapes all that Markdown or HTML could read as markup."""
    text = shortened(printable(cell), 200)
    return re.sub(r"[^A-Za-z0-9 ,./+-]", lambda match: f"&#{ord(match[0])};", text)
