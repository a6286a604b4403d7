"""What happens when a graph can't be built or stored."""

import errno
import os

import pytest
import torch

import warmpipe
from support import models, scripts
from support.modules import inputs, net
from support.twins import Twins
from warmpipe.store import files


def run(module):
    return module(*inputs())


def test_with_no_compiler(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setenv("CXX", "/bin/false")
    cache = warmpipe.Cache(tmp_path / "cache")
    twins = Twins(models.stable_diffusion, models.picture, cache_dir=cache.dir)
    assert twins.agree(eager=True).eager_calls == 3
    for component, warning in zip(("unet", "vae.decoder"), warnings_logged(), strict=True):
        assert warning.startswith(f"{component} runs eagerly: no cached graph")
        assert "apt install g++" in warning
    with pytest.raises(warmpipe.CompileError, match=r"apt install g\+\+"):
        twins.cached.warm("a cat")
    with pytest.raises(warmpipe.CompileError, match=r"apt install g\+\+"):
        cache.compile(net(), inputs())
    models.ddpm().save_pretrained(tmp_path / "model")
    built = scripts.cachectl("build", tmp_path / "model", "--cache-dir", cache.dir, status=1)
    assert "CompileError" in built.stderr
    assert "apt install g++" in built.stderr
    assert cache.entries() == []
    assert [*cache.dir.glob("v1/blobs/*/*"), *cache.dir.glob("v1/failures/*/*/*/*")] == []


class Branching(torch.nn.Module):
    def forward(self, hidden):
        if hidden.sum() > 0:
            return hidden
        return -hidden


def unexportable():
    module = net()
    module.conv = torch.nn.Sequential(module.conv, Branching()).eval()
    return module


def test_a_models_fault_is_told_once_and_remembered_until_a_retry(
    tmp_path, caplog, warnings_logged
):
    def traces():
        return sum(message.startswith("tracing") for message in caplog.messages)

    twins = Twins(unexportable, run, cache_dir=tmp_path)
    twins.agree(eager=True)
    twins.agree(eager=True, moved=False)
    (warning,) = warnings_logged()
    assert (
        f"in conv.1 at test_failures.py:{Branching.forward.__code__.co_firstlineno + 1}" in warning
    )

    cache = warmpipe.Cache(tmp_path)
    strict = unexportable()
    warmpipe.attach(strict, cache_dir=tmp_path, on_miss="raise", revision="another")
    for attempt in (
        lambda: twins.cached.warm(*inputs()),
        lambda: cache.compile(unexportable(), inputs()),
        lambda: run(strict),
    ):
        with pytest.raises(warmpipe.CompileError, match=r"can't be exported in conv\.1"):
            attempt()
    assert traces() == 1
    with pytest.raises(warmpipe.CompileError):
        cache.compile(unexportable(), inputs(), retry=True)
    assert traces() == 2


@pytest.mark.compiles
def test_one_machines_trouble_does_not_stop_another(tmp_path, monkeypatch, warnings_logged):
    broken = tmp_path / "broken-compiler"
    broken.write_text('#!/bin/sh\n[ "$1" = --version ] && exec g++ "$@"\nkill -9 $PPID\n')
    broken.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(broken))
        Twins(net, run, cache_dir=tmp_path / "cache").agree(eager=True)
    assert "killed, perhaps for lack of memory" in warnings_logged()[0]
    assert Twins(net, run, cache_dir=tmp_path / "cache").agree().compiles == 1


@pytest.mark.compiles
def test_a_full_store_costs_one_warning(tmp_path, monkeypatch, warnings_logged):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "fsync", full)
    twins = Twins(net, run, cache_dir=tmp_path / "cache")
    assert twins.agree().compiles == 1
    twins.same_graph(moved=False)
    (warning,) = warnings_logged()
    assert "No space left" in warning and "/v1/blobs/" in warning
    monkeypatch.undo()
    warmpipe.save_pipe(twins.target, tmp_path / "saved")
    assert len(warmpipe.Cache(tmp_path / "saved").entries()) == 1


@pytest.mark.compiles
def test_a_value_that_keeps_changing_is_named_and_stops_being_compiled(tmp_path, warnings_logged):
    twins = Twins(net, run, cache_dir=tmp_path, max_variants=2)
    for gain in (1, 2, 3, 4, 5):
        twins.do(lambda module, gain=gain: setattr(module, "gain", gain))
        twins.agree(eager=gain > 2)
    (warning,) = [text for text in warnings_logged() if "eagerly" in text]
    assert "gain    cached 2, requested 3" in warning
    assert twins.cached.stats.compiles == 2
    twins.do(lambda module: setattr(module, "gain", 1))
    twins.same_graph()


def test_a_call_that_needs_gradients_gets_them(tmp_path):
    module = net().requires_grad_()
    cached = warmpipe.attach(module, cache_dir=tmp_path)
    run(module).sum().backward()
    assert module.mix.grad is not None
    assert (cached.stats.eager_calls, cached.stats.compiles) == (1, 0)
    warmpipe.attach(module, cache_dir=tmp_path, on_miss="raise")
    with pytest.raises(warmpipe.CompileError, match=r"torch\.no_grad"):
        run(module)


def test_a_mode_that_watches_operations_sees_them(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    module = net()
    cached = warmpipe.attach(module, cache_dir=tmp_path)
    with FlopCounterMode(display=False) as counter:
        run(module)
    assert counter.get_total_flops() > 0
    assert cached.stats.eager_calls == 1


def test_save_pipe_before_any_run_leaves_no_folder(tmp_path):
    pipe = models.ddpm()
    warmpipe.attach(pipe, cache_dir=tmp_path / "cache")
    with pytest.raises(warmpipe.WarmpipeError, match="run the pipeline"):
        warmpipe.save_pipe(pipe, tmp_path / "saved")
    with pytest.raises(warmpipe.CacheMiss, match="there is no folder"):
        warmpipe.load_pipe(pipe, tmp_path / "saved")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_miss": "later"}, "Choose from compile, eager"),
        ({"revision": 7}, "revision must be"),
        ({"max_variants": 0}, "1 or more"),
        ({"components": ["vae"]}, "no component 'vae'"),
    ],
)
def test_wrong_arguments(options, message, tmp_path):
    with pytest.raises(warmpipe.UsageError, match=message):
        warmpipe.attach(net(), cache_dir=tmp_path, **options)


def test_a_module_that_went_through_torch_compile_is_refused(tmp_path):
    pipe, in_place = models.ddpm(), net()
    pipe.unet = torch.compile(pipe.unet)
    in_place.compile()
    for target in (pipe, pipe.unet, in_place):
        with pytest.raises(warmpipe.UsageError, match=r"went through torch\.compile"):
            warmpipe.attach(target, cache_dir=tmp_path)


def test_a_cache_that_anyone_can_write_to_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(warmpipe.StoreError, match="chmod"):
        warmpipe.attach(net(), cache_dir=tmp_path)


def test_settings(tmp_path, monkeypatch):
    module = net()
    monkeypatch.setenv("WARMPIPE_ON_MISS", "raise")
    with warmpipe.attach(module, cache_dir=tmp_path), pytest.raises(warmpipe.CacheMiss):
        run(module)
    monkeypatch.setenv("WARMPIPE_DISABLE", "1")
    for cached in (warmpipe.attach(module), warmpipe.load_pipe(module, tmp_path / "absent")):
        cached.warm(*inputs())
        assert "forward" not in vars(module)
        assert cached.wait()
        assert cached.stats.eager_calls == 0
