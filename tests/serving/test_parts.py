"""Offload, hooks and code that can't be exported: the largest parts get graphs."""

import functools
import gc
import weakref

import diffusers
import pytest
import torch
from torch import nn

import warmpipe
from support import models, scripts
from support.in_parts import STEPS, assert_mostly_compiled, flux_twins, offload, run_flux
from support.modules import Stack, stack, stack_input
from support.twins import Twins

pytestmark = pytest.mark.compiles


def cast(pipe):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("to_disk", [False, True])
def test_group_offload(to_disk, shared_cache, tmp_path, warnings_logged):
    options = {"offload_to_disk_path": str(tmp_path)} if to_disk else {}
    twins = flux_twins(functools.partial(offload, **options), shared_cache)
    rise = twins.agree()
    assert (rise.compiles + rise.loads, rise.compiled_calls) == (3, STEPS * (1 + 2 + 3))
    assert_mostly_compiled(twins, run_flux, 0.85)
    assert warnings_logged() == []


@pytest.mark.wide
def test_layerwise_casting_with_offload_to_disk(shared_cache, tmp_path):
    twins = flux_twins(
        lambda pipe: (cast(pipe), offload(pipe, offload_to_disk_path=str(tmp_path))), shared_cache
    )
    twins.agree()
    assert_mostly_compiled(twins, run_flux, 0.85)
    assert twins.target.transformer.transformer_blocks[0].attn.to_q.weight.element_size() == 1


def test_layerwise_casting_alone_is_one_graph(shared_cache):
    def make(storage=torch.float8_e4m3fn):
        module = stack()
        diffusers.hooks.apply_layerwise_casting(module, storage, torch.float32)
        return module

    twins = Twins(make, lambda module: module(stack_input()), cache_dir=shared_cache)
    assert twins.agree().compiled_calls == 1
    weight = twins.target.blocks[0].up.weight
    assert (weight.dtype, twins.cached.report()[0].state) == (torch.float8_e4m3fn, "whole")
    twins.do(lambda module: module.blocks[0].up.weight.data.fill_(0.5))
    twins.same_graph()
    other = make(torch.float8_e5m2)
    warmpipe.attach(other, cache_dir=shared_cache, on_miss="raise")
    with pytest.raises(warmpipe.ArtifactMismatch, match="float8_e5m2"), torch.no_grad():
        other(stack_input())


def test_leaf_offload_names_the_alternative(tmp_path, warnings_logged):
    twins = flux_twins(functools.partial(offload, offload_type="leaf_level"), tmp_path)
    assert twins.agree(eager=True).eager_calls == STEPS
    (warning,) = warnings_logged()
    assert 'offload_type="block_level"' in warning
    assert twins.cached.report()[0].state == "eager"
    with pytest.raises(warmpipe.CompileError, match="block_level"):
        twins.cached.warm(**models.embedded_prompt())


def run_stack(module):
    return module(stack_input())


def test_a_hook_on_a_block_fires_and_the_whole_graph_returns_without_it(shared_cache):
    twins, seen = Twins(stack, run_stack, cache_dir=shared_cache), []
    twins.agree()

    def hook(block, args, output):
        seen.append(output)
        return output * 2

    handles = [each.blocks[1].register_forward_hook(hook) for each in (twins.plain, twins.target)]
    assert twins.agree().compiled_calls == 3
    torch.testing.assert_close(*seen)
    assert str(twins.cached.report()[0]) == (
        "Stack: compiled in parts, in its last call\n"
        "  compiled: blocks.0, blocks.1, blocks.2\n"
        "  in Python: Stack\n"
        "    why: blocks.1 has a forward hook, which a graph would not call\n"
        "    to do: Nothing, if you need that. Without it, this would be one graph.\n"
        "  in Python: head\n"
        "    why: it is a single layer between the parts\n"
        "    to do: Nothing: a graph would gain nothing.\n"
        "  of all 2 calls:\n"
        "    1 compiled\n"
        "    1 in parts: blocks.1 has a forward hook, which a graph would not call"
    )
    twins.do(lambda module: module.blocks.append(stack(seed=1).blocks[0]))
    assert twins.agree().compiled_calls == 4
    twins.do(lambda module: module.blocks.pop(3))
    for handle in handles:
        handle.remove()
    twins.same_graph()
    assert twins.cached.report() == [warmpipe.ComponentReport("Stack", "whole", ["Stack"], [])]
    twins.cached.detach()
    assert not any("forward" in vars(module) for module in twins.target.modules())


def test_what_cannot_be_exported_ships_in_parts(shared_cache, tmp_path, warnings_logged):
    twins = Twins(lambda: stack(moody=True), run_stack, cache_dir=shared_cache)
    with torch.no_grad():
        twins.cached.warm(stack_input())
    assert twins.agree().compiled_calls == 2
    (report,) = twins.cached.report()
    assert report.compiled == ["Stack.blocks.0", "Stack.blocks.2"]
    assert [each.path for each in report.uncompiled[:2]] == ["Stack", "Stack.blocks.1"]
    assert "can't be exported in blocks.1 at modules.py" in report.uncompiled[0].reason
    assert warnings_logged() == []

    warmpipe.save_pipe(twins.target, tmp_path / "saved")
    saved = warmpipe.Cache(tmp_path / "saved")
    assert sorted(entry.component for entry in saved.entries()) == [
        *("Stack in parts", "Stack.Block", "Stack.MoodyBlock in parts")
    ]
    saved.push(tmp_path / "remote")
    script = """
        from support.modules import stack, stack_input
        torch.set_grad_enabled(False)
        saved, remote, cache = sys.argv[1:]
        first, second, plain = (stack(moody=True) for _ in range(3))
        loaded = warmpipe.load_pipe(first, saved)
        cached = warmpipe.attach(
            second, cache_dir=cache, remotes=[remote], trust_unsigned=True, on_miss="raise"
        )
        errors = [distance(each(stack_input()), plain(stack_input())) for each in (first, second)]
        traced = "warmpipe.graph.build" in sys.modules
        report(cached, error=max(errors), traced=traced, loaded=loaded.stats.compiled_calls)
    """
    folders = (tmp_path / name for name in ("saved", "remote", "cache"))
    result = scripts.run(script, *folders, **scripts.NO_COMPILER)
    assert (result["compiled_calls"], result["loaded"], result["eager_calls"]) == (2, 2, 0)
    assert (result["error"] < 1e-5, result["traced"]) == (True, False)

    strict = stack(moody=True)
    warmpipe.load_pipe(strict, tmp_path / "saved")
    with pytest.raises(warmpipe.CacheMiss, match=r"Stack\.Block[\s\S]*\[7, 16\]"), torch.no_grad():
        strict(stack_input(rows=7))
    with pytest.raises(warmpipe.ArtifactMismatch) as refusal, torch.no_grad():
        strict.bfloat16()(stack_input().bfloat16())
    assert [found.field for found in refusal.value.differences] == ["weights dtype", "hidden dtype"]


def test_a_block_with_state_that_cannot_be_read_runs_in_python(shared_cache):
    twins = Twins(stack, run_stack, cache_dir=shared_cache)
    twins.do(lambda module: torch.ao.quantization.quantize_dynamic(module.blocks[1], inplace=True))
    assert twins.agree().compiled_calls == 2
    (report,) = twins.cached.report()
    assert report.compiled == ["Stack.blocks.0", "Stack.blocks.2"]
    assert report.uncompiled[0].reason.startswith("blocks.1.up._packed_params")


class Counting(Stack):
    def forward(self, hidden):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(hidden) * self.calls


def test_a_module_that_keeps_changing_is_not_traced_for_ever(shared_cache, caplog, warnings_logged):
    twins = Twins(lambda: stack(cls=Counting), run_stack, cache_dir=shared_cache)
    for _ in range(6):
        assert twins.agree().compiled_calls == 3
    assert caplog.messages.count("tracing Counting") == 2


class Unreadable(Stack):
    def forward(self, hidden):
        self.generator = (each for each in ())
        return super().forward(hidden)


def test_the_handle_does_not_keep_a_module_that_was_given_up(tmp_path, warnings_logged):
    module = stack(cls=Unreadable)
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="eager")
    with torch.no_grad():
        for _ in range(8):
            run_stack(module)
    weight = weakref.ref(module.blocks[0].up.weight)
    del module
    gc.collect()
    assert (weight(), cached.report()) == (None, [])


def test_a_state_that_bars_every_graph_bars_those_of_the_parts(shared_cache):
    twins = Twins(stack, run_stack, cache_dir=shared_cache)
    handle = twins.target.blocks[0].register_forward_hook(lambda *_: None)
    twins.agree()
    handle.remove()
    twins.do(nn.Module.train)
    assert twins.agree(eager=True, moved=False).compiled_calls == 0


def run_unet(pipe):
    return models.picture(pipe, num_inference_steps=7)


def deep_cache(pipe):
    from DeepCache import DeepCacheSDHelper

    helper = DeepCacheSDHelper(pipe=pipe)
    helper.set_params(cache_interval=3, cache_branch_id=0)
    helper.enable()


def merge_tokens(pipe):
    import tomesd

    tomesd.apply_patch(pipe, ratio=0.5, use_rand=False)


@pytest.mark.wide
@pytest.mark.parametrize("patch", [deep_cache, merge_tokens])
def test_other_peoples_patches_get_the_blocks_that_they_leave_alone(
    patch, tmp_path, warnings_logged
):
    def make():
        kinds = {
            "down_block_types": ("CrossAttnDownBlock2D",),
            "up_block_types": ("CrossAttnUpBlock2D",),
        }
        pipe = models.stable_diffusion(
            unet=models.unet(mid_block_type="UNetMidBlock2DCrossAttn", **kinds)
        )
        patch(pipe)
        return pipe

    twins = Twins(make, run_unet, cache_dir=tmp_path, components=["unet"])
    twins.agree()
    twins.same_graph(moved=False)
    assert_mostly_compiled(twins, run_unet, 0.4)
    assert warnings_logged() == []


class _Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.Tensor.tanh else result


class _UnderAMode(diffusers.hooks.ModelHook):
    """Like the hook of the perturbed-attention guider, which is on for every other call."""

    def new_forward(self, module, *args):
        with _Doubling():
            return self.fn_ref.original_forward(*args)


def test_a_part_under_a_mode_of_the_models_own_runs_in_python(shared_cache):
    def registry(module):
        return diffusers.hooks.HookRegistry.check_if_exists_or_initialize(module.blocks[1])

    for on_miss in ("compile", "raise"):
        twins = Twins(stack, lambda m: m(stack_input()), cache_dir=shared_cache, on_miss=on_miss)
        for _ in range(3):
            twins.do(lambda module: registry(module).register_hook(_UnderAMode(), "skip"))
            assert twins.agree().compiled_calls == 2
            twins.do(lambda module: registry(module).remove_hook("skip"))
            assert twins.agree().compiled_calls == 1


def test_parts_under_a_users_mode_are_refused(shared_cache):
    twins = Twins(stack, lambda m: m(stack_input()), cache_dir=shared_cache, regional=True)
    twins.agree()
    with _Doubling():
        assert twins.agree(eager=True).compiled_calls == 0
