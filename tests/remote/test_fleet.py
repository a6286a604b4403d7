"""A fleet fits the Hub's quotas. `tools/bench fleet` runs a whole day of 200 nodes."""

import pytest

from support.hub_fleet import GRAPHS, simulate
from support.sites import FLAT, HubSite, only

WIDE = pytest.mark.wide
pytestmark = only("hub", pytest.param("bucket", marks=[WIDE, *FLAT[0].marks]))


@pytest.mark.parametrize("nodes", [10, pytest.param(200, marks=WIDE)])
def test_a_start_with_read_through_asks_for_no_listing(nodes, site, tmp_path):
    outcome = simulate(site, tmp_path, nodes, start="read-through")
    assert (outcome.ready, outcome.refused) == (nodes, 0)
    assert outcome.total["resolvers"] <= 8 * nodes
    assert site.server.seen("tree", "entries")[3:] == []  # Those of the push and of the count.


@pytest.mark.parametrize("nodes", [60, pytest.param(200, marks=WIDE)])
def test_a_cold_start_with_write_back_fits(nodes, site, tmp_path):
    outcome = simulate(site, tmp_path, nodes, start="write-back")
    assert (outcome.ready, outcome.refused, outcome.entries) == (nodes, 0, len(GRAPHS))


@pytest.mark.parametrize("nodes", [10, pytest.param(200, marks=WIDE)])
def test_nodes_recover_from_a_start_that_does_not_fit(nodes, site, tmp_path):
    outcome = simulate(site, tmp_path, nodes, start="no shortlists")
    assert outcome.ready == nodes and 0 < outcome.refused_at_start <= nodes
    if (
        type(site) is HubSite
    ):  # In a bucket, Xet asks 24 times for each note of use that is refused.
        assert outcome.refused <= 3 * nodes
    assert 300 < outcome.seconds_to_ready < 900
