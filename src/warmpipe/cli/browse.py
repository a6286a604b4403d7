"""Commands that show entries."""

import gc
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from warmpipe.cache import listed
from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_entries, print_json, print_table, say
from warmpipe.errors import CacheMiss, CorruptArtifact, UsageError
from warmpipe.keys import conditions, explain
from warmpipe.keys.entry import Entry
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import describe, mapping_differences
from warmpipe.store import Store
from warmpipe.store.units import format_size
from warmpipe.store.upkeep.filters import parse_filters, parse_sort
from warmpipe.store.upkeep.inventory import Described
from warmpipe.system import settings


@click.command("list")
@flags.filters
@click.option(
    "--sort", metavar="FIELD", default="last_used", help="A field, then :asc or :desc if you like."
)
@click.option("--quiet", "-q", is_flag=True, help="Print only the ids, of all revisions.")
@flags.remote
@flags.common
def list_entries(
    filters: Sequence[str],
    sort: str,
    quiet: bool,
    remote: str | None,
    as_json: bool,
    cache_dir: Path | None,
) -> None:
    """List the graphs. Also: ls.

    \b
    Examples:
      cachectl list --filter dtype=float16 --sort size
      cachectl list --filter size=1024x1024 --filter 'batch>1'
      cachectl list --remote hf://acme/graphs --json
    """
    gc.disable()  # Thousands of entries make many objects, none of which form cycles.
    passes, order = parse_filters(filters), parse_sort(sort)
    store = Store.open(cache_dir)
    found = [pair for pair in listed(store, remote) if passes(pair[0])]
    if not (as_json or quiet):
        _print_graphs(found, order, remote or store.root)
        return
    entries = order(entry for entry, _ in found)
    if as_json:
        print_json([entry.id for entry in entries] if quiet else entries)
    else:
        sys.stdout.writelines(f"{entry.id}\n" for entry in entries)


def _print_graphs(
    found: list[Described], order: Callable[[Iterable[Entry]], list[Entry]], place: object
) -> None:
    """Prints one row for each graph, under the id that messages cite for it."""
    rows, copies = [], {}
    for entries in _by_graph(found):
        row = entries[0]
        if len(entries) > 1:
            original = min(entries, key=lambda each: (not each.pinned, each.created, each.id))
            row = replace(original, last_used=max(each.last_used for each in entries))
            copies[row.id] = len(entries) - 1
        rows.append(row)
    print_entries(order(rows), copies)
    sys.stdout.flush()

    blobs = {ref for _, manifest in found for ref in manifest.blobs.values()}
    total = format_size(sum(ref.size for ref in blobs))
    summary = f"{counted(len(found))} in {place}, {total} in all"
    if copies:
        summary = f"{counted(len(rows), 'graph', 'graphs')} as {summary}"
        summary += ". A +N counts the other revisions that share a graph"
    if any(row.pinned for row in rows):
        summary += ". A * marks a pinned one"
    say(summary)


def _by_graph(found: list[Described]) -> Iterable[list[Entry]]:
    """Groups the entries that differ only in their revision."""
    outlines = [(entry.size_bytes, *entry.inputs.values()) for entry, _ in found]
    alike = Counter(outlines)
    graphs: dict[object, list[Entry]] = defaultdict(list)
    for outline, (entry, manifest) in zip(outlines, found, strict=True):
        # Encoding every key would make a long listing 5% slower.
        graphs[manifest.without_revision if alike[outline] > 1 else entry.id].append(entry)
    return graphs.values()


@click.command
@click.argument("entry_id", metavar="ID", shell_complete=flags.complete_ids)
@flags.remote
@click.option("--digests", is_flag=True, help="Also show the hashes, and the whole id.")
@flags.common
def show(
    entry_id: str, remote: str | None, digests: bool, as_json: bool, cache_dir: Path | None
) -> None:
    """Show one entry's key.

    \b
    Examples:
      cachectl show 3f9a1c07
      cachectl show 3f9a1c07 --remote hf://acme/graphs
    """
    store = Store.open(cache_dir)
    if remote is None:
        manifest = store.get(entry_id)
        entry = store.describe(manifest)
    else:
        entry, manifest = _only_match(entry_id, listed(store, remote), remote)
    if as_json:
        extra = {name: getattr(manifest, name) for name in ("build_seconds", "key", "blobs")}
        print_json(msgspec.structs.asdict(entry) | extra)
        return
    blobs = {
        f"{role} blob": f"{ref.digest} ({format_size(ref.size)})"
        for role, ref in manifest.blobs.items()
    }
    history = {
        "created": f"{entry.created:%Y-%m-%d %H:%M:%S %Z}",
        "build time": f"{manifest.build_seconds:.1f} s",
        "last used": f"{entry.last_used:%Y-%m-%d %H:%M:%S %Z}",
        "pinned": "yes" if entry.pinned else "no",
    }
    fields = {"id": entry.id, "model": entry.model, **manifest.sizes, **_fields(manifest.key)}
    if entry.lora and remote is None:
        with suppress(CorruptArtifact):
            fields |= explain.adapters(store.read_blob(manifest.blobs["structure"]))
    needed = manifest.key.call.conditions
    del fields["conditions"]
    if not digests:
        needed = [each for each in needed if not conditions.is_reading(each)]
        fields["id"], blobs = entry.id[:8], {}
        del fields["structure"]
    rendered = [("condition", conditions.render(each)) for each in needed]
    print_table([*fields.items(), *rendered, *(history | blobs).items()])


def _only_match(
    start: str, entries: Iterable[tuple[Entry, Manifest]], remote: str
) -> tuple[Entry, Manifest]:
    found = [pair for pair in entries if pair[0].id.startswith(start.strip().lower())]
    if not found:
        raise CacheMiss(
            f"{remote} has no entry {explain.quoted(start)}. `list --remote` has the ids."
        )
    if len(found) > 1:
        raise UsageError(f"{len(found)} ids start with {explain.quoted(start)}. Give more digits.")
    return found[0]


@click.command
@click.argument("first", metavar="ID", shell_complete=flags.complete_ids)
@click.argument("second", metavar="ID", shell_complete=flags.complete_ids)
@flags.common
def diff(first: str, second: str, as_json: bool, cache_dir: Path | None) -> None:
    """Compare two entries' keys, field by field.

    \b
    Example:
      cachectl diff 3f9a1c07 b41e
    """
    store = Store.open(cache_dir)
    old, new = store.get(first), store.get(second)
    found = list(mapping_differences(_fields(old.key), _fields(new.key)))
    with suppress(CorruptArtifact):  # Without the blobs, only the digests can be shown.
        structures = (store.read_blob(each.blobs["structure"]) for each in (old, new))
        found = explain.with_structure(found, *structures)
    if as_json:
        print_json([dict(zip(("field", "first", "second"), each, strict=True)) for each in found])
    elif found:
        print_table(found, ["FIELD", old.id[:8], new.id[:8]])
    else:
        say("The keys are the same.")


@click.command("dir")
@flags.common
def folder(as_json: bool, cache_dir: Path | None) -> None:
    """Print the cache's path.

    \b
    Example:
      du -sh "$(cachectl dir)"
    """
    path = settings.cache_dir(cache_dir)
    if as_json:
        print_json(str(path))
    else:
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")


def _fields(key: Key) -> dict[str, object]:
    """The key's fields as a flat mapping, under the names that users see."""
    machine = msgspec.structs.asdict(key.machine).items()
    return {
        "revision": key.model.revision,
        "component": key.model.component,
        "force_upcast": key.model.force_upcast,
        "class": key.module.class_name,
        **{f"{name} version": version for name, version in key.module.libraries.items()},
        "weights dtype": key.module.dtype,
        "structure": key.module.structure,
        **{
            f"input {name}": f"{describe(tensor)} on {tensor.device}"
            for name, tensor in key.call.tensors.items()
        },
        **{f"argument {name}": value for name, value in key.call.values.items()},
        **{f"switch {name}": value for name, value in key.call.switches.items()},
        "conditions": "; ".join(map(conditions.render, key.call.conditions)) or "none",
        **{name.replace("_", " "): value for name, value in machine if value is not None},
        "mode": key.recipe.mode,
        "fingerprint version": key.recipe.fingerprint,
        **{f"option {name}": value for name, value in key.recipe.options.items()},
    }
