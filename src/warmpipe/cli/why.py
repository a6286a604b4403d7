"""The command that shows a cache's recent misses, and what would mend each."""

import re
import shlex
import time
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_json, say
from warmpipe.errors import Difference
from warmpipe.keys import explain
from warmpipe.store import Store
from warmpipe.store.contents.misses import MISSES, Cause, RecentMiss
from warmpipe.store.units import format_duration

# Only these are named to pip. Any other name comes from a manifest, or is a user's own module,
# and a stranger may have published a package under it.
_ON_PYPI = ("accelerate", "bitsandbytes", "diffusers", "peft", "torch", "torchao", "transformers")
_VERSION = re.compile(r"[0-9][0-9A-Za-z.+]*")


class Remedy(NamedTuple):
    advice: str
    command: str


@click.command
@flags.common
def why(as_json: bool, cache_dir: Path | None) -> None:
    """Show recent misses, and how to mend each.

    \b
    Examples:
      cachectl why
      cachectl why --cache-dir /mnt/graphs --json
    """
    store = Store.open(cache_dir)
    option = f" --cache-dir {shlex.quote(str(store.root))}" if cache_dir else ""
    misses = [(miss, _remedy(miss, option)) for miss in MISSES.total(store.tree)]
    if as_json:
        print_json([msgspec.structs.asdict(miss) | remedy._asdict() for miss, remedy in misses])
    elif misses:
        print("\n\n".join(_paragraph(miss, remedy) for miss, remedy in misses))
    else:
        say(f"No recent miss is noted in {store.root}.")


def _paragraph(miss: RecentMiss, remedy: Remedy) -> str:
    age = format_duration(time.time() - miss.last_seen.timestamp())
    times = counted(miss.times, "miss", "misses")
    lines = [f"{miss.component} of {miss.model}: {times}, the last {age} ago", f"  {miss.inputs}"]
    if miss.nearest:
        found = [Difference(*msgspec.structs.astuple(each)) for each in miss.differences]
        lines.append(f"  It differs from graph {miss.nearest[:8]}:")
        lines += [f"  {line}" for line in explain.table(found).splitlines()]
    else:
        lines.append(f"  {explain.WITHOUT_NEAREST.get(miss.reason, miss.reason)}")
    lines += [f"  {remedy.advice}:", f"    {remedy.command}"]
    return "\n".join(map(explain.printable, lines))


def _remedy(miss: RecentMiss, option: str) -> Remedy:
    """`option` makes a command of `cachectl` work on the same cache."""
    if miss.reason in ("remote fault", "hung cache"):
        return Remedy("Find the fault on the node that missed", f"cachectl doctor{option}")
    if miss.reason == "untrusted entry":
        advice = "Trust its signer, or push it again from where it was built"
        return Remedy(advice, "cachectl push REMOTE --sign-key KEY")
    if miss.reason == "newer entry":
        return Remedy("Upgrade warmpipe, in the way that you installed it", "pip install -U SOURCE")
    wanted = [*map(_requirement, miss.differences)]
    if wanted and all(wanted):
        advice = "Install what the graph was built with, on the node that missed"
        return Remedy(advice, f"pip install {' '.join(filter(None, wanted))}")
    if miss.is_recorded:
        plan = f"cachectl plan{option} > recorded.toml"
        build = f"cachectl build --plan recorded.toml{option}"
        advice = "Plan with this cache, and build on a machine like the node that missed"
        return Remedy(advice, f"{plan} && {build}")
    advice = "The call is not recorded, so run your program where it can build, without on_miss"
    return Remedy(advice, f"WARMPIPE_ON_MISS=compile cachectl run{option} -- PROGRAM")


def _requirement(cause: Cause) -> str | None:
    """What pip must install to remove this difference, if that would do."""
    name = cause.field.removesuffix(" version")
    if name not in _ON_PYPI:
        return None
    if cause.requested == explain.NOT_INSTALLED:
        return name
    if _VERSION.fullmatch(cause.cached) and _VERSION.fullmatch(cause.requested):
        return f"{name}=={cause.cached}"
    return None
