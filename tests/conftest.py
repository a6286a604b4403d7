import logging
import os
import signal

import pytest

from support import real_model
from support.logs import end_logs, write_and_end_cache_logs
from support.schemas import validate_cache
from warmpipe.graph.compiler import client
from warmpipe.system import prebuilt

# Test workers share the cores, and OpenMP's idle threads would spin on them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes asks the Hub for a kernel when it is imported.
for name in [name for name in os.environ if name.startswith("WARMPIPE_")]:
    del os.environ[name]
os.environ["WARMPIPE_PREBUILT_DIR"] = str(prebuilt.folder())  # Also where a test moves TMPDIR.
client._IDLE_SECONDS = 600  # A new compiler process takes longer than most tests' graphs do.
# pytest's handlers would get a record of every traced tensor.
logging.getLogger("torch.__trace").disabled = True
# Started with a shell's `&`, the tests and all their children would ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The same goes for `nohup`.


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """One cache for the whole run, so that a graph that many tests use is built once.

    At the end, all that was written to it is held to the schemas.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-cache"
    yield folder
    validate_cache(folder)


@pytest.fixture(scope="session")
def ddpm_name():
    """The name of a published model, which loads offline."""
    return real_model.fetch()


@pytest.fixture(autouse=True)
def prebuilt_folder(request, monkeypatch, tmp_path_factory):
    """Tests that compile share the machine's precompiled headers. No other test may prune them."""
    builds = any(request.node.get_closest_marker(name) for name in ("compiles", "gpu"))
    if not builds:
        monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", f"{tmp_path_factory.getbasetemp()}/prebuilt")


@pytest.fixture(autouse=True)
def no_reports_after_the_test(monkeypatch):
    """It takes `monkeypatch`, so that the logs end while the test's settings still hold."""
    yield
    end_logs()


@pytest.fixture
def warnings_logged(caplog):
    """Returns warmpipe's warnings so far."""
    caplog.set_level(logging.INFO, logger="warmpipe")
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "warmpipe" and record.levelno >= logging.WARNING
    ]


def pytest_runtest_logfinish():
    # Seconds later, a write would meet the faults that another test plants in `os`.
    write_and_end_cache_logs()


def pytest_addoption(parser):
    parser.addoption("--seeds", default="0:2", help="START:STOP of the differential test's seeds")


def pytest_generate_tests(metafunc):
    if "program_seed" in metafunc.fixturenames:
        seeds = range(*map(int, metafunc.config.getoption("--seeds").split(":")))
        metafunc.parametrize("program_seed", seeds)


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        for item in [] if torch.cuda.is_available() else needing_gpu:
            item.add_marker(pytest.mark.skip(reason="there is no CUDA device: run tools/test-gpu"))
