"""A trace takes back what the model wrote, and nothing that another thread did meanwhile."""

import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.keys import Watcher
from support.modules import inputs, with_body
from support.threads import while_another_thread_traces
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.errors import ModelFault, Opaque
from warmpipe.graph.tracing import attempts

REQUESTS, LOG, SEEN, STATE = {}, [], set(), types.SimpleNamespace()


@pytest.fixture
def trace_beside(monkeypatch):
    """Traces a body, while another thread does something before and after each of its runs."""
    REQUESTS.clear(), LOG.clear(), SEEN.clear(), vars(STATE).clear()
    REQUESTS["scale"], STATE.count, run = 2.0, 0, Shadow.run

    def trace(body, action):
        def run_beside(shadow):
            pool.submit(action).result()
            output = run(shadow)
            pool.submit(action).result()
            return output

        monkeypatch.setattr(Shadow, "run", run_beside)
        with torch.no_grad():
            attempts.trace(Watcher(with_body(body), inputs()[0]).call(), dynamic=False)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(threading.get_ident).result()
        yield trace


def reads(self, x):
    x = x + len(LOG) + len(SEEN) + STATE.count
    x *= REQUESTS["scale"]
    x[0] = REQUESTS.get("scale")
    return x


def test_what_another_thread_writes_is_kept(trace_beside):
    def write():
        REQUESTS[len(LOG)] = "seen"
        SEEN.add(len(LOG))
        LOG.append(len(LOG))
        STATE.count += 1

    with pytest.raises(Opaque, match="another thread changed"):
        trace_beside(reads, write)
    assert (REQUESTS, LOG, SEEN, STATE.count) == (
        {"scale": 2, 0: "seen", 1: "seen"},
        [0, 1],
        {0, 1},
        2,
    )


def writes(self, x):
    table = REQUESTS
    table["last"] = x + 1
    LOG.append("model")
    SEEN.add("model")
    STATE.count += 1
    type(self).last = 1
    return x * 2


def test_what_the_model_writes_beside_it_is_taken_back(trace_beside):
    done = []

    def write():
        done.append(f"request {len(done)}")
        REQUESTS[done[-1]] = "seen"
        SEEN.add(done[-1])
        LOG.append(done[-1])

    with pytest.raises(ModelFault, match="side effect"):
        trace_beside(writes, write)
    assert ([*REQUESTS], LOG, SEEN, STATE.count) == (["scale", *done], done, {*done}, 0)


def test_another_threads_warnings_and_filters_stay():
    def warn():
        warnings.warn("disk nearly full", stacklevel=1)
        warnings.filterwarnings("error", "added meanwhile")

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        while_another_thread_traces(warn)
        assert warnings.filters[0][0] == "error"
    assert [str(each.message) for each in shown] == ["disk nearly full"]
