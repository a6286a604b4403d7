"""What a call reads outside its module is a condition of its graph, or keeps it in Python."""

import cProfile
import importlib
import os
import sys
import textwrap

import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import nn

import warmpipe
from support import fault_subjects, models, scripts
from support.keys import Watcher
from support.modules import inputs, with_body
from support.twins import Twins
from warmpipe.graph.eager.reads import Reads
from warmpipe.graph.eager.shadow import Shadow, run_eagerly
from warmpipe.graph.errors import BadMoment, ModelFault
from warmpipe.graph.fingerprint import packages, readings
from warmpipe.keys import conditions

SAMPLE = inputs()[0]
PACKAGE = """
    import contextvars, ctypes, functools, io, os, pathlib, sys, threading, time, types
    from os import environ, getenv
    import numpy, torch
    __version__ = "1"
    SETTINGS, LEVELS, FLAGS = {"gain": 1.0}, [1.0], set()
    STATE, LOCAL = types.SimpleNamespace(gain=1.0), threading.local()
    CONTEXT, RAMP = contextvars.ContextVar("gain", default=1.0), torch.ones(1)
    REGISTRY, TABLES, CALLS = {"one": lambda: 1.0}, {}, []
    class Config:
        gain, table = 1.0, {"gain": 1.0}
        @classmethod
        def read(cls):
            return cls.table["gain"]
    REGISTRY["config"], STATE.config, ABS = Config, Config(), ctypes.CDLL(None).abs
    class Dying:
        def __init__(self):
            self.cycle = self
        def __del__(self):
            os.path.exists("leftover")
    def helper():
        return 1.0
    def with_default(gain=1.0):
        return gain
    def enclosing():
        kept = [1.0]
        return kept, lambda: kept[0]
    KEPT, closure = enclosing()
    def imported():
        from boost_extras import GAIN
        return GAIN
    def filled():
        if "ramp" not in TABLES:
            TABLES["ramp"] = 3.0
        return TABLES["ramp"]
    @functools.cache
    def memoized():
        return float(getenv("GAIN", "1"))
    class Layer(torch.nn.Module):
        options = {"gain": 1.0}
        def forward(self, x):
            return x.sin() * (FORMULA)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the package `boost`, whose layer multiplies by a formula."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)

    def install(formula):
        (folder / "boost.py").write_text(textwrap.dedent(PACKAGE).replace("FORMULA", formula))
        (folder / "boost_extras.py").write_text("__version__, GAIN = '1', 1.0")
        importlib.invalidate_caches()
        return importlib.import_module("boost")

    yield install
    for name in ("boost", "boost_extras"):
        sys.modules.pop(name, None)
    for cached in (packages.library_version, packages.source_digest, readings.as_written):
        cached.cache_clear()


@torch.no_grad()
def record(watcher):
    """Returns a function that says whether a graph that was built now would still serve."""
    call = watcher.call()
    shadow, reads = Shadow(call), Reads(call)
    run_eagerly(shadow.run)
    with reads.watch_run():
        run_eagerly(shadow.run)
    run_eagerly(shadow.run)
    needed = [["==", *each] for each in reads.stable_digests(shadow).items()]

    def serves():
        now = watcher.call().request
        holds = all(conditions.holds(condition, now.variables) for condition in needed)
        return holds and now.key == call.request.key

    serves.reads = reads
    assert serves() and serves()
    return serves


def assert_seen(watcher, change):
    serves = record(watcher)
    with torch.no_grad():
        before = watcher.module(*watcher.args)[0]
        change()
        assert not torch.equal(watcher.module(*watcher.args)[0], before)
    assert not serves()


def two():
    return 2.0


@pytest.mark.parametrize(
    ("formula", "change"),
    [
        ("SETTINGS['gain']", lambda p: p.SETTINGS.update(gain=2.0)),
        ("SETTINGS.get('later', 1)", lambda p: p.SETTINGS.update(later=2.0)),
        ("sum(SETTINGS.values())", lambda p: p.SETTINGS.update(later=2.0)),
        ("SETTINGS['gain'] * len(SETTINGS)", lambda p: p.SETTINGS.update(later=2.0)),
        (
            "SETTINGS.get('lat' + self.training * 'x' + 'er', 1)",
            lambda p: p.SETTINGS.update(later=2),
        ),
        ("sum(SETTINGS.get(k, 0) for k in ('gain', 'b'))", lambda p: p.SETTINGS.update(b=2.0)),
        ("LEVELS[-1]", lambda p: p.LEVELS.append(2.0)),
        ("1 + ('loud' in FLAGS)", lambda p: p.FLAGS.add("loud")),
        ("STATE.gain", lambda p: setattr(p.STATE, "gain", 2.0)),
        ("getattr(LOCAL, 'gain', 1)", lambda p: setattr(p.LOCAL, "gain", 2.0)),
        ("CONTEXT.get()", lambda p: p.CONTEXT.set(2.0)),
        ("RAMP", lambda p: p.RAMP.data.mul_(2)),
        ("Config.gain", lambda p: setattr(p.Config, "gain", 2.0)),
        ("REGISTRY['config'].gain", lambda p: setattr(p.Config, "gain", 2.0)),
        ("STATE.config.gain", lambda p: setattr(p.Config, "gain", 2.0)),
        ("Config.read()", lambda p: p.Config.table.update(gain=2.0)),
        ("self.options['gain']", lambda p: p.Layer.options.update(gain=2.0)),
        ("REGISTRY['one']()", lambda p: p.REGISTRY.update(one=two)),
        ("helper()", lambda p: setattr(p.helper, "__code__", two.__code__)),
        ("with_default()", lambda p: setattr(p.with_default, "__defaults__", (2.0,))),
        ("closure()", lambda p: p.KEPT.insert(0, 2.0)),
        ("imported()", lambda p: setattr(sys.modules["boost_extras"], "GAIN", 2.0)),
        ("sys.modules['boost'].SETTINGS['gain']", lambda p: p.SETTINGS.update(gain=2.0)),
    ],
)
def test_a_packages_state(formula, change, install):
    package = install(formula)
    assert_seen(Watcher(package.Layer().eval(), SAMPLE), lambda: change(package))


def test_a_packages_state_that_the_users_code_reads(install):
    boost = install("1")
    module = with_body(lambda self, x: x * boost.SETTINGS["gain"])
    assert_seen(Watcher(module, SAMPLE), lambda: boost.SETTINGS.update(gain=2.0))


@pytest.mark.parametrize(
    "formula",
    [
        "float(getenv('GAIN', 1))",
        "float(environ.get('GAIN', 1))",
        "1 + ('GAIN' in os.environ)",
        "float(os.environb.get(b'GAIN', 1))",
        "len(os.path.expandvars('$GAIN'))",
    ],
)
def test_the_environment(formula, install, monkeypatch):
    watcher = Watcher(install(formula).Layer().eval(), SAMPLE)
    assert_seen(watcher, lambda: monkeypatch.setenv("GAIN", "2"))


def test_what_was_not_read_changes_nothing(install, monkeypatch):
    package = install("SETTINGS['gain'] * REGISTRY['one']() * float(getenv('GAIN', 1))")
    serves = record(Watcher(package.Layer().eval(), SAMPLE))
    monkeypatch.setenv("OTHER", "2")
    package.SETTINGS["other"], package.REGISTRY["two"] = torch.Generator(), two
    package.LEVELS.append(2)
    assert serves()


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("float(open('gain').read())", "calls io.open"),
        ("float(pathlib.Path('gain').read_text())", "calls io"),
        ("float(io.FileIO('gain').read())", "calls io.FileIO.read"),
        ("float(numpy.fromfile('gain', sep=' ')[0])", "calls numpy.fromfile"),
        ("1 + os.path.exists('gain')", "calls posix.stat"),
        ("1 + (time.time() > 0)", "calls time.time"),
        ("1 + (numpy.random.rand() > 2)", "uses numpy.random"),
        ("globals()['SETTINGS']['gain']", "calls builtins.globals"),
        ("1 + (id(x) > 0)", "calls id"),
        ("len({*map(hash, [x])})", "calls hash"),
        ("ABS(-1)", "can't be checked"),
        ("len(dict(environ))", "goes through the environment"),
        ("CALLS.append(1) or 1", "side effect: it changes the value of boost:CALLS"),
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_what_cannot_be_checked_has_no_graph(formula, reason, install, tmp_path):
    (tmp_path / "gain").write_text("1")
    with pytest.raises(ModelFault, match=reason):
        record(Watcher(install(formula).Layer().eval(), SAMPLE))


def test_the_identity_of_a_module_may_be_asked(install):
    assert record(Watcher(install("len({id(self)})").Layer().eval(), SAMPLE))()


def test_an_argument_that_is_a_packages_own_tensor_runs_eagerly(install):
    package = install("RAMP")
    serves = record(watcher := Watcher(package.Layer().eval(), SAMPLE))
    readings = watcher.call().fingerprint.readings
    readings.require_not_among({"x": package.RAMP.clone()})
    with pytest.raises(BadMoment, match="a package's own tensor"):
        readings.require_not_among({"x": package.RAMP})
    assert serves()


def test_a_package_or_its_class_that_the_module_holds(install):
    boost = install("1")
    module = with_body(lambda self, x: x * self.package.LEVELS[0] * self.config.table["gain"])
    module.package, module.config = boost, boost.Config()
    assert_seen(Watcher(module, SAMPLE), lambda: boost.LEVELS.insert(0, 2.0))
    assert_seen(Watcher(module, SAMPLE), lambda: boost.Config.table.update(gain=2.0))


def test_a_finalizer_that_runs_meanwhile_is_no_part_of_the_call(install):
    layer = install("len([Dying() and [] for _ in range(3000)])").Layer().eval()
    assert record(Watcher(layer, SAMPLE))()


def test_a_graph_with_a_memoized_value_is_compared_in_each_process(install):
    serves = record(Watcher(install("memoized()").Layer().eval(), SAMPLE))
    assert serves.reads.uses_memoized


@pytest.mark.compiles
def test_a_memoized_value_that_is_made_anew(install, tmp_path, monkeypatch):
    package = install("memoized()")
    twins = Twins(lambda: package.Layer().eval(), lambda m: m(SAMPLE), cache_dir=tmp_path / "cache")
    twins.agree()
    twins.agree(moved=False)
    monkeypatch.setenv("GAIN", "2")
    package.memoized.cache_clear()
    with torch.no_grad():
        assert torch.equal(twins.target(SAMPLE), SAMPLE.sin() * 2)


def test_a_registry_of_diffusers(monkeypatch):
    transformer, (args, *_) = fault_subjects.flux()
    backends, native = _AttentionBackendRegistry._backends, AttentionBackendName.NATIVE
    assert_seen(
        Watcher(transformer, *args),
        lambda: monkeypatch.setitem(backends, native, lambda query, **_: query),
    )


@pytest.mark.parametrize(
    ("function", "code"),
    [
        (torch.nn.functional.silu, (lambda input, inplace=False: input.tanh()).__code__),
        (nn.Linear.forward, (lambda self, input: input @ self.weight.T).__code__),
        (
            embeddings.get_timestep_embedding,
            (
                lambda t, n, flip_sin_to_cos, downscale_freq_shift, scale, m: (
                    t[:, None].expand(-1, n) * 0.0
                )
            ).__code__,
        ),
    ],
)
def test_replaced_code_of_a_library(function, code, monkeypatch):
    watcher = Watcher(models.unet(), *models.unet_inputs(tokens=3))
    assert_seen(watcher, lambda: monkeypatch.setattr(function, "__code__", code))


def test_a_helper_file_of_diffusers_counts_as_it_may_come_from_git(monkeypatch):
    watcher = Watcher(models.unet(), *models.unet_inputs(tokens=3))
    serves, digest = record(watcher), packages.source_digest
    edited = "diffusers.utils.peft_utils"
    monkeypatch.setattr(
        readings, "source_digest", lambda name: digest(name) + "x" * (name == edited)
    )
    watcher.call().fingerprint.readings.forget()  # As in another process.
    assert not serves()


def test_a_debugger_and_a_profiler_go_on():
    def tracer(*_):
        return None

    sys.settrace(tracer)
    try:
        with cProfile.Profile() as profile:
            record(Watcher(with_body(lambda self, x: x + 1), SAMPLE))
            two()
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(None)
    assert two.__code__ in [entry.code for entry in profile.getstats()]


@pytest.mark.compiles
def test_each_setting_gets_its_graph_which_serves_a_new_process(install, tmp_path):
    package = install("SETTINGS['gain'] * float(getenv('GAIN', 1)) * filled()")
    twins = Twins(lambda: package.Layer().eval(), lambda m: m(SAMPLE), cache_dir=tmp_path / "cache")
    twins.other_graphs()
    package.SETTINGS["gain"] = 2.0
    twins.other_graphs()
    package.SETTINGS["gain"] = 1.0
    twins.same_graph()
    script = """
        import boost, os
        from support.modules import inputs
        cached = warmpipe.attach(layer := boost.Layer().eval(), cache_dir="cache", on_miss="raise")
        error = distance(layer(x := inputs()[0]), x.sin() * 3)
        os.environ["GAIN"] = "2"
        try:
            layer(x)
        except warmpipe.ArtifactMismatch as miss:
            report(cached, error=error, miss=str(miss))
    """
    path = os.pathsep.join([str(tmp_path / "site-packages"), scripts.environment()["PYTHONPATH"]])
    later = scripts.run(script, cwd=tmp_path, PYTHONPATH=path, **scripts.NO_COMPILER)
    assert (later["compiled_calls"], later["error"] < 1e-6) == (1, True)
    assert "environment variable GAIN" in later["miss"]


@pytest.mark.compiles
def test_a_model_that_reads_a_file_gets_its_present_contents(tmp_path):
    def body(self, x):
        with open(self.file) as file:
            return x * float(file.read())

    module = with_body(body)
    module.file = str(tmp_path / "gain")
    warmpipe.attach(module, cache_dir=tmp_path / "cache")
    for gain in (1, 2):
        (tmp_path / "gain").write_text(str(gain))
        assert torch.equal(module(SAMPLE), SAMPLE * gain)
