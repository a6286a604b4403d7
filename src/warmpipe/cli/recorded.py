"""`plan`, which writes a plan from the calls that nodes have made."""

import sys
from pathlib import Path

import click

from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_json, say
from warmpipe.errors import WarmpipeError
from warmpipe.store import Store
from warmpipe.store.contents.recorded_calls import RECORDS


@click.command
@click.option("--remote", metavar="REMOTE", help="Read the records that nodes wrote back there.")
@flags.common
def plan(remote: str | None, as_json: bool, cache_dir: Path | None) -> None:
    """Print a plan of the recorded calls, the most used first.

    \b
    Examples:
      cachectl plan > plan.toml
      cachectl plan --remote s3://acme/graphs > plan.toml
    """
    from warmpipe.plan import from_records

    store = Store.open(cache_dir)
    if remote is None:
        found = RECORDS.total(store.layout)
    else:
        from warmpipe.remote.sync import commands, gathering

        found = gathering.read(commands.opener(remote)())
    if not found:
        raise WarmpipeError(
            f"{remote or store.root} has no recorded call. Serve some requests under "
            "`cachectl run` or attach(), with this cache or with write-back to that remote."
        )
    records = [*map(from_records.planned, found)]
    if as_json:
        print_json(records)
    else:
        sys.stdout.buffer.write(from_records.plan_text(records).encode())  # TOML is UTF-8.
    left_out = [record for record in records if record.obstacles]
    for record in left_out:
        calls, model = (
            counted(record.times, "call", "calls"),
            record.build.get("model", "a pipeline"),
        )
        say(f"warning: a plan can't express {calls} of {model}: {'; '.join(record.obstacles)}.")
    total = sum(record.times for record in records)
    say(f"Planned {total - sum(record.times for record in left_out)} of {total} recorded calls.")
