"""A fleet's requests to the Hub on its first day. `tools/bench fleet [HOURS]` runs this."""

import sys
import tempfile
from pathlib import Path

import pytest

from support.hub import pointed_at_fake_hub
from support.hub_fleet import simulate
from support.sites import BucketSite, HubSite

NODES = 200
COLUMNS = (
    *("remote", "start", "all ready after", "builds", "API, busiest 5 min"),
    *("files, busiest 5 min", "commits, busiest hour", "refused", "API in all", "files in all"),
)


def row(kind, start, hours):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        with pointed_at_fake_hub(patch, folder) as server:
            site = {"repo": HubSite, "bucket": BucketSite}[kind](server)
            outcome = simulate(site, folder, NODES, start=start, seconds=3600 * hours)
    assert outcome.ready == NODES
    busiest, total = outcome.busiest, outcome.total
    counts = (
        *(outcome.builds, busiest["api"], busiest["resolvers"], busiest["commits"]),
        *(outcome.refused, total["api"], total["resolvers"]),
    )
    return kind, start, f"{outcome.seconds_to_ready:.0f} s", *(f"{each:,}" for each in counts)


if __name__ == "__main__":
    hours = float(sys.argv[1]) if sys.argv[1:] else 24
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    for kind in ("repo", "bucket"):
        for start in ("read-through", "write-back", "no shortlists"):
            print("|", " | ".join(row(kind, start, hours)), "|", flush=True)
