"""`plan`, which writes a plan from the calls that nodes have made."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_json, say
from warmpipe.errors import UntrustedArtifact, UsageError, WarmpipeError
from warmpipe.store import Store
from warmpipe.store.contents.recorded_calls import RECORDS, RecordedCall

_SERVE_FIRST = "Serve some requests under `cachectl run` or attach()"
_TRUST_ADVICE = (
    "A record chooses the model that a builder loads. Give the nodes' public key with "
    "--trust-key FILE.pub or WARMPIPE_TRUST_KEYS. To accept records from anyone who can write "
    "there, use --trust-unsigned, and read the plan before you build it."
)


@click.command
@click.option("--remote", metavar="REMOTE", help="Read the records that nodes wrote back there.")
@click.option("--partial", is_flag=True, help="Exit 0 even if some calls can't be planned.")
@click.option("--exact", is_flag=True, help="A table for each size, however many there are.")
@flags.trust("records", risk="records")
@flags.common
def plan(
    remote: str | None,
    partial: bool,
    exact: bool,
    trust_keys: Sequence[str] | None,
    trust_unsigned: bool | None,
    as_json: bool,
    cache_dir: Path | None,
) -> None:
    """Print a plan of the recorded calls, the most used first.

    It exits 1 if it has to leave a call out.

    \b
    Examples:
      cachectl plan > plan.toml
      cachectl plan --remote s3://acme/graphs --trust-key team.pub > plan.toml
    """
    from warmpipe.plan import from_records, many_sizes

    if remote is not None:
        found = _gathered(remote, trust_keys, trust_unsigned)
    elif trust_keys or trust_unsigned:
        raise UsageError("--trust-key and --trust-unsigned need --remote. Add that, or drop them.")
    else:
        found = _local(Store.open(cache_dir))
    records = [*map(from_records.planned, found)]
    records = records if exact else many_sizes.joined(records)
    if as_json:
        print_json(records)
    else:
        sys.stdout.buffer.write(from_records.plan_text(records).encode())  # TOML is UTF-8.
    left_out = [record for record in records if record.obstacles]
    for record in left_out:
        calls = counted(record.times, "call", "calls")
        model = record.build.get("model", "a pipeline")
        cause = f"a plan can't express {calls} of {model}: {'; '.join(record.obstacles)}"
        say(f"{'warning' if partial else 'error'}: {cause}.")
    total = sum(record.times for record in records)
    say(f"Planned {total - sum(record.times for record in left_out)} of {total} recorded calls.")
    if left_out and not partial:
        say("The plan's comments say how to add the rest. To go on without them, use --partial.")
        sys.exit(1)


def _local(store: Store) -> list[RecordedCall]:
    found = RECORDS.total(store.tree)
    if not found:
        raise WarmpipeError(f"{store.root} has no recorded call. {_SERVE_FIRST}, with this cache.")
    return found


def _gathered(
    remote: str, trust_keys: Sequence[str] | None, trust_unsigned: bool | None
) -> list[RecordedCall]:
    from warmpipe.remote.sync import commands, gathering
    from warmpipe.remote.trust.signing import Trust

    trust = Trust(trust_keys, trust_unsigned)
    found, passed_over = gathering.read(commands.opener(remote)(), trust)
    for reason, count in passed_over.most_common():
        files = counted(count, "file", "files")
        say(f"warning: passed over {files} of records: {'it' if count == 1 else 'each'} {reason}.")
    if found:
        return found
    if passed_over:
        raise UntrustedArtifact(f"{remote} has no trusted record. {_TRUST_ADVICE}")
    raise WarmpipeError(
        f"{remote} has no recorded call. {_SERVE_FIRST}, with write-back to that remote. "
        "Nodes send no records to a Hub repo or a public Hub bucket."
    )
