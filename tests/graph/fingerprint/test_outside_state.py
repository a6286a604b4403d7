"""Changes outside a module's own attributes that move its output. Nothing is compiled."""

import functools
import importlib
import sys
import types

import diffusers
import pytest
import torch
from diffusers.utils import torch_utils

from support import models
from support.keys import Watcher
from support.modules import inputs, net, with_body
from warmpipe.graph.fingerprint import packages, patches
from warmpipe.graph.fingerprint.snapshot import Watchlist
from warmpipe.graph.runtime.kernel_watch import KernelWatch
from warmpipe.graph.tracing.export import export
from warmpipe.integrations.conventions import CONVENTIONS


def assert_followed(watcher, change):
    """`change` gets a monkeypatch, which then undoes it."""

    @torch.no_grad()
    def output():
        return watcher.module(*watcher.args)[0]

    key, plain = watcher.key(), output()
    with pytest.MonkeyPatch.context() as patch:
        change(patch)
        assert not torch.equal(output(), plain)
        assert watcher.key() != key
    assert watcher.key() == key


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 2)


def unet_with_freeu():
    unet = models.deep_unet()
    unet.enable_freeu(0.5, 0.5, 1.5, 1.5)
    return Watcher(unet, *models.unet_inputs(tokens=3))


@pytest.mark.parametrize(
    ("owner", "name", "wrap"),
    [
        (torch, "cat", doubled),
        (torch, "sin", lambda sin: torch.cos),
        (torch, "exp", lambda exp: torch.no_grad()(doubled(exp))),
        (torch, "exp", lambda exp: functools.partial(doubled(exp))),
        (torch.Tensor, "reshape", doubled),
        (torch.Tensor, "__truediv__", doubled),
        (torch_utils, "fourier_filter", doubled),
        (torch_utils, "fftn", doubled),
    ],
)
def test_a_patched_operator_or_helper(owner, name, wrap):
    patched = wrap(getattr(owner, name))
    assert_followed(unet_with_freeu(), lambda patch: patch.setattr(owner, name, patched))


def test_a_patched_function_of_an_operator_module():
    watcher = Watcher(with_body(lambda self, x: torch.linalg.norm(x, dim=1)), inputs()[0])
    patched = doubled(torch.linalg.norm)
    assert_followed(watcher, lambda patch: patch.setattr(torch.linalg, "norm", patched))


def test_a_patched_function_that_only_the_users_code_calls():
    module = with_body(lambda self, x: diffusers.utils.torch_utils.fourier_filter(x, 1, 2))
    patched = doubled(torch_utils.fourier_filter)
    watcher = Watcher(module, inputs()[0])
    assert_followed(watcher, lambda patch: patch.setattr(torch_utils, "fourier_filter", patched))


def test_a_patched_call_of_every_module():
    patched = doubled(torch.nn.Module.__call__)
    watcher = Watcher(net(), *inputs())
    assert_followed(watcher, lambda patch: patch.setattr(torch.nn.Module, "__call__", patched))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch, "load"),
        (torch.Tensor, "__repr__"),
        (torch.nn.Module, "to"),
        (torch_utils, "randn_tensor"),
    ],
)
def test_a_patch_that_no_layer_reaches_keeps_the_key(owner, name, monkeypatch):
    watcher = unet_with_freeu()
    before = watcher.key()
    monkeypatch.setattr(owner, name, doubled(getattr(owner, name)))
    assert watcher.key() == before == unet_with_freeu().key()


settings = types.ModuleType("settings")
settings.strength = 1
settings.inner = types.ModuleType("settings.inner")
settings.inner.strength = 1


def strength_in(source):
    return source.strength


def returned_name():
    return "boost"  # In Python 3.12 and 3.13 this is one instruction, and no load.


@pytest.mark.parametrize(
    ("body", "owner", "name"),
    [
        (lambda self, x: x * settings.strength, settings, "strength"),
        (lambda self, x: x * getattr(settings, "strength", 1), settings, "strength"),
        (lambda self, x: x * getattr(settings, "later", 1), settings, "later"),
        (lambda self, x: x * strength_in(settings), settings, "strength"),
        (lambda self, x: x * strength_in(settings.inner), settings.inner, "strength"),
        (lambda self, x: x * vars(settings)["strength"], settings, "strength"),
        (lambda self, x: x * settings.__dict__["strength"], settings, "strength"),
        (lambda self, x: x * getattr(self.source, "later", 1), settings, "later"),
    ],
)
def test_a_users_python_module_however_it_is_read(body, owner, name):
    module = with_body(body)
    if "source" in body.__code__.co_names:
        module.source = settings
    watcher = Watcher(module, inputs()[0])
    assert_followed(watcher, lambda patch: patch.setattr(owner, name, 3, raising=False))


def test_what_code_does_not_read_of_a_python_module_stays_out(monkeypatch):
    watcher = Watcher(with_body(lambda self, x: x * settings.inner.strength), inputs()[0])
    before = watcher.key()
    monkeypatch.setattr(settings, "source", torch.Generator(), raising=False)
    assert Watcher(watcher.module, *watcher.args).key() == before


@pytest.mark.parametrize(
    ("body", "holder"),
    [
        (lambda self, x: x * getattr(self.mix, "boost", 1), lambda watcher: watcher.module.mix),
        (lambda self, x: x * getattr(x, "boost", 1), lambda watcher: watcher.args[0]),
        (lambda self, x: x * getattr(x, returned_name(), 1), lambda watcher: watcher.args[0]),
        (
            lambda self, x: x * sum(getattr(x, name, 1) for name in ("other", "boost")),
            lambda watcher: watcher.args[0],
        ),
    ],
    ids=["weight", "argument", "returned name", "tuple of names"],
)
def test_an_attribute_of_a_tensor(body, holder):
    watcher = Watcher(with_body(body), inputs()[0])
    tensor = holder(watcher)
    assert_followed(watcher, lambda patch: patch.setattr(tensor, "boost", 3, raising=False))
    before = watcher.key()
    tensor.unread = torch.Generator()
    assert watcher.key() == before


def test_a_tensor_that_a_weight_holds_is_an_input():
    module = with_body(lambda self, x: x * self.mix.boost)
    module.mix.boost = torch.ones(1)
    watcher = Watcher(module, inputs()[0])
    assert export(watcher.call(), dynamic=False, lift=True).interface.weights == 5
    module.mix.boost = torch.zeros(1)
    assert any(weight is module.mix.boost for weight in watcher.call().weights)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the package `studio`, always as version 1.0, and imports it anew."""
    folder = tmp_path / "site-packages/studio"
    folder.mkdir(parents=True)
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in ("studio", "studio.maths"):
            sys.modules.pop(name, None)
        packages.library_version.cache_clear()
        packages.source_digest.cache_clear()

    def install(formula):
        forget()
        (folder / "maths.py").write_text(f"STYLE = 'a'\ndef mix(x):\n    return {formula}\n")
        (folder / "__init__.py").write_text(
            "from studio.maths import mix\n"
            "__version__, GAIN = '1.0', 1\n"
            "def forward(x):\n    return mix(x) * GAIN\n"
            "class Layer:\n    def __call__(self, x):\n        return forward(x)\n"
        )
        importlib.invalidate_caches()
        return importlib.import_module("studio")

    yield install
    forget()


@pytest.mark.parametrize("part", [lambda p: p.forward, lambda p: p.Layer()], ids=["patch", "layer"])
def test_an_installed_package_that_changes_under_one_version(install, part):
    def using(package):
        module = with_body(lambda self, x: self.step(x))
        module.step = part(package)
        return Watcher(module, inputs()[0])

    first = using(install("x + 1")).key()
    assert using(install("x + 1")).key() == first
    assert using(install("x + 2")).key() != first
    studio = install("x + len(STYLE)")
    assert_followed(using(studio), lambda patch: patch.setattr(studio, "GAIN", 3))
    assert_followed(using(studio), lambda patch: patch.setattr(studio.maths, "STYLE", "bb"))


def test_a_packages_setting_that_a_custom_operator_reads_ends_its_replays(install):
    studio = install("x + 1")

    @torch.library.custom_op("outside_state::styled", mutates_args=())
    def styled(x: torch.Tensor) -> torch.Tensor:
        return studio.forward(x)

    watch = KernelWatch([torch.ops.outside_state.styled.default])
    assert watch.holds()
    studio.GAIN = 3
    assert not watch.holds()


def test_no_unpatched_layer_of_diffusers_or_peft_passes_for_patched():
    for name in dir(diffusers.models):
        getattr(diffusers.models, name)
    importlib.import_module("peft")
    helpers, layers = (
        patches.Helpers(CONVENTIONS.walker.packages, Watchlist(), set()),
        [torch.nn.Module],
    )
    for layer in layers:
        layers += layer.__subclasses__()
        if (package := packages.package_of(layer.__module__)) in ("diffusers", "peft"):
            helpers.add(vars(layer).get("forward"), package)
    assert len(layers) > 1000
    assert [
        *helpers.findings(),
        *patches.in_operators(CONVENTIONS.walker.packages, Watchlist()),
    ] == []


@pytest.mark.parametrize(("listing", "version"), [("RECORD", "1.0"), ("SOURCES.txt", None)])
def test_a_package_in_any_folder_is_a_library_if_an_installer_put_it_there(
    listing, version, tmp_path, monkeypatch
):
    for folder in ("vendored", "vendored-1.0.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "vendored/__init__.py").write_text("__version__ = '1.0'")
    (tmp_path / "beside.py").write_text("__version__ = '1.0'")
    (tmp_path / "vendored-1.0.dist-info" / listing).write_text("vendored/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for name in ("vendored", "beside"):
        importlib.import_module(name)
        found.append(packages.library_version.__wrapped__(name, False))
        del sys.modules[name]
    assert found == [version, None]
