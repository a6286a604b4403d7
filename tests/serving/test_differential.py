"""Random modules, attached and plain, on random inputs and through random changes."""

import copy
import itertools
import random

import pytest
import torch

import warmpipe
from support import programs, rank_programs, stateful_programs
from support.extremes import EXTREMES
from support.likeness import assert_same_effects, assert_same_outcome
from support.versions import IS_OLDEST_TORCH
from support.wide import Editor, wide, wide_inputs
from warmpipe.graph.runtime.runner import Runner

pytestmark = pytest.mark.compiles

STEPS, CALLS = 14, 30


def test_an_attached_module_does_what_the_plain_one_does(program_seed, tmp_path, warnings_logged):
    rng = random.Random(program_seed)
    torch.manual_seed(program_seed)
    size, dynamic = programs.shape(rng), program_seed % 4 == 3
    first = programs.arguments(rng, size, may_be_bad=False)
    plain = programs.program(rng, first, STEPS)
    attached = copy.deepcopy(plain)
    cached = warmpipe.attach(attached, cache_dir=tmp_path, dynamic=dynamic, max_variants=2)
    print([(name, a, b) for name, _, a, b in plain.steps])

    with torch.no_grad():
        assert_same_outcome(attached, plain, first)
    assert cached.stats.compiled_calls == 1 or is_sized_by_data(warnings_logged())
    plainly = [tensor.contiguous() for tensor in first[:2]]
    with torch.no_grad():
        assert_same_outcome(attached, plain, (*plainly, *first[2:]))
        served = cached.stats.compiled_calls
        for (name, spoil), place in itertools.product(EXTREMES.items(), (0, 1)):
            print(name, place)
            given = [spoil(t) if i == place else t for i, t in enumerate(plainly)]
            assert_same_outcome(attached, plain, (*given, *first[2:]), may_overflow=name == "large")
    assert cached.stats.compiled_calls > served or not served
    for call in range(CALLS):
        changes = programs.NEEDING_ANOTHER if call == CALLS - 5 else programs.KEEPING_THE_GRAPH
        change = rng.choice(changes if program_seed % 2 == 0 else programs.KEEPING_THE_GRAPH)
        with torch.no_grad():
            change(attached), change(plain)
        pair = attached, plain
        if rng.random() < 0.15:
            pair = tuple(map(rng.choice(programs.COPIES), pair))
        size = programs.shape(rng) if dynamic else size
        with rng.choice([torch.no_grad, torch.inference_mode])():
            assert_same_outcome(*pair, programs.arguments(rng, size, may_be_bad=True))
    print(cached.stats, *warnings_logged(), sep="\n")
    assert not any("warmpipe failed" in text for text in warnings_logged())


def test_aliases_and_state_in_the_arguments(program_seed, tmp_path, warnings_logged):
    rng = random.Random(program_seed)
    torch.manual_seed(program_seed)
    plain, steps = stateful_programs.program(rng)
    torch.manual_seed(program_seed)  # A deep copy's buffer would have another version.
    attached, _ = stateful_programs.program(random.Random(program_seed))
    alias = rng.choice(stateful_programs.ALIASES)
    cached = warmpipe.attach(attached, cache_dir=tmp_path, max_variants=2)
    print(steps, alias, plain.enters_inference)

    def call_both(*choices, **options):
        seed = rng.random()
        calls = [
            (module, stateful_programs.arguments(random.Random(seed), module, *choices, **options))
            for module in (attached, plain)
        ]
        assert_same_effects(*calls)

    with torch.no_grad():
        call_both(is_plain=True)
        needs_python = not stateful_programs.FROZEN_QUESTIONS.keys().isdisjoint(steps)
        assert cached.stats.compiled_calls == (not needs_python), warnings_logged()
        call_both(alias, is_plain=True)
    for _ in range(2 * CALLS):
        with rng.choice([torch.no_grad, torch.no_grad, torch.inference_mode])():
            call_both(rng.choice([None, None, None, alias]))
    print(cached.stats, *warnings_logged(), sep="\n")
    assert not any("warmpipe failed" in text for text in warnings_logged())


def test_one_cache_for_several_jobs(program_seed, tmp_path):
    rng = random.Random(program_seed)
    reads, sample = rng.sample([*rank_programs.READS], 2), torch.randn(2, 4)
    for job in rank_programs.jobs(rng):
        print(reads, job)
        with rank_programs.in_job(**job) as group, torch.no_grad():
            attached, plain = (rank_programs.AmongRanks(reads, group).eval() for _ in range(2))
            cached = warmpipe.attach(attached, cache_dir=tmp_path)
            assert_same_outcome(attached, plain, (sample,))
            assert cached.stats.compiled_calls == 1
    assert cached.stats.loads == 1, "the first job's graph serves it again"


def is_sized_by_data(warnings):
    """Not every operator can be traced on such a size. Torch 2.8 also refuses one that is 1."""
    faults = ["GuardOnDataDependentSymNode", *["failed to run"] * IS_OLDEST_TORCH]
    return any(fault in text for text in warnings for fault in faults)


def follow_edits(cache, folder):
    attached, plain = wide(), wide()
    cached = warmpipe.attach(attached, cache_dir=cache)
    editors = Editor(attached, folder / "attached"), Editor(plain, folder / "plain")
    for edit, _ in zip(*(editor.edits() for editor in editors), strict=True):
        print(edit)
        for _ in range(2):  # Anything that a graph prepares is there by the second call.
            assert_same_outcome(attached, plain, wide_inputs())
    assert cached.stats.eager_calls == 0
    assert cached.stats.compiles + cached.stats.loads == 1


def test_the_next_call_follows_every_edit_of_a_weight(shared_cache, tmp_path):
    follow_edits(shared_cache, tmp_path)


def test_a_copy_that_trusts_torchs_counter_is_found_stale(shared_cache, tmp_path, monkeypatch):
    warmpipe.Cache(shared_cache).compile(wide(), wide_inputs())
    launch, copies = Runner._launch, {}

    def with_copies(self, tensors, numbers, weights, capture):
        kept = [copies.setdefault((w.data_ptr(), w._version), w.clone()) for w in weights]
        return launch(self, tensors, numbers, kept, capture)

    monkeypatch.setattr(Runner, "_launch", with_copies)
    with pytest.raises(AssertionError, match="not close"):
        follow_edits(shared_cache, tmp_path)
