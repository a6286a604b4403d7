"""Real ranks of `torch.distributed`, with gloo. `support/on_ranks.py` has what each one does."""

import json

import pytest

from support import on_ranks, parallel, ranks, recording, scripts
from support.on_ranks import SERVED
from support.versions import IS_OLDEST_DIFFUSERS, IS_OLDEST_TORCH

pytestmark = pytest.mark.compiles


def total(found, case, count):
    return sum(rank[case][count] for rank in found)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def mixed(cache):
    return ranks.launch(2, on_ranks.cold_and_mixed, WARMPIPE_CACHE_DIR=cache)


def test_cold_ranks_share_one_compile(mixed):
    assert (total(mixed, "cold", "compiles"), total(mixed, "cold", "loads")) == (1, 1)
    for rank in mixed:
        assert (rank["cold"]["compiled_calls"], rank["cold"]["is_right"]) == (2, True)
        assert rank["cold"]["extra_collectives"] == 0


@pytest.mark.parametrize(
    ("case", "state"),
    [("eager", "eager"), ("compile", SERVED), ("background", SERVED), ("failed build", "eager")],
)
def test_a_warm_rank_works_with_a_cold_one(mixed, case, state):
    assert [rank[case]["state"] for rank in mixed] == [SERVED, state]
    for rank in mixed:
        assert (rank[case]["is_right"], rank[case]["extra_collectives"]) == (True, 0)


def test_warming_makes_the_collectives_of_a_plain_call(mixed):
    assert [rank["warm"]["extra_collectives"] for rank in mixed] == [0, 0]


@pytest.mark.parametrize("when", ["serving", pytest.param("building", marks=pytest.mark.wide)])
def test_a_killed_rank_leaves_no_other_waiting(when, mixed, cache, tmp_path):
    cache = cache if when == "serving" else tmp_path / "cold"
    started = ranks.start_by_hand(2, tmp_path, on_ranks.lose_a_rank, when, WARMPIPE_CACHE_DIR=cache)
    try:
        logs = [process.communicate(timeout=600)[1] for process in started]
    finally:
        for process in started:
            process.kill()
    assert [process.returncode for process in started] == [0, -9], logs
    survivor = json.loads((tmp_path / "0").read_text())
    # In parts, the collective is made in Python, so the error is gloo's own.
    assert ("gloo" if IS_OLDEST_TORCH else "Eager code can't take over") in survivor["error"]
    assert (survivor["eager_calls"], survivor["compiles"]) == (0, when == "building")


@pytest.mark.wide
def test_tensor_parallelism_fsdp_and_what_is_left_to_python(tmp_path):
    found = ranks.launch(2, on_ranks.sharded_models, WARMPIPE_CACHE_DIR=tmp_path)
    spread = "eager" if IS_OLDEST_TORCH else "whole"
    for case, state in {"tensor parallel": spread, "fsdp": "parts", "send": "parts"}.items():
        assert total(found, case, "compiles") == (state != "eager")
        for rank in found:
            assert (rank[case]["state"], rank[case]["is_right"]) == (state, True)
            assert rank[case]["extra_collectives"] == 0
    assert "compiled: blocks.0, blocks.1, blocks.2" in found[0]["fsdp"]["report"]
    assert "which a graph does not repeat" in found[0]["send"]["report"]


@pytest.mark.skipif(IS_OLDEST_DIFFUSERS, reason="it has no enable_parallelism")
@pytest.mark.wide
def test_pipelines_compile_once_and_then_start_warm(tmp_path):
    cases = "flux:ulysses", "wan:ulysses"
    for compiles, settings in (1, {}), (0, scripts.NO_COMPILER):
        found = ranks.launch(4, parallel.serve, *cases, WARMPIPE_CACHE_DIR=tmp_path, **settings)
        for case in cases:
            assert total(found, case, "compiles") == compiles
            for rank in found:
                assert rank[case]["reports"] == ["transformer: compiled whole"]
                assert (rank[case]["compiled_calls"], rank[case]["eager_calls"]) == (2, 0)
                assert rank[case]["error"] < 1e-5


@pytest.mark.skipif(IS_OLDEST_DIFFUSERS, reason="it has no enable_parallelism")
@pytest.mark.wide
def test_one_builder_meets_the_needs_of_recorded_ranks(tmp_path):
    parallel.pipeline("flux")[0].save_pretrained(tmp_path / "flux")
    ranks.launch(2, parallel.record, tmp_path / "flux", WARMPIPE_CACHE_DIR=tmp_path / "cache")
    plan = scripts.cachectl("plan", "--cache-dir", tmp_path / "cache").stdout
    assert 'parallel = "ulysses=2"' in plan and "needs = [" in plan
    assert recording.check(plan, tmp_path) == (2 * 2, [])
    # Without its prompt the pipeline can't be called, so only the components are.
    assert recording.check(plan.replace('\nprompt_embeds = "1x8x8"', ""), tmp_path) == (2 * 2, [])
