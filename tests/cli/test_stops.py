"""A program that SIGTERM ends has written the records of its calls, and ends as it would alone."""

import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from support import models, scripts
from warmpipe.remote.sync import gathering
from warmpipe.remote.sync.commands import opener
from warmpipe.remote.trust.signing import Trust
from warmpipe.store import Store
from warmpipe.store.contents.recorded_calls import RECORDS


@pytest.fixture
def settings(tmp_path):
    models.ddpm().save_pretrained(tmp_path / "ddpm")
    (tmp_path / "remote").mkdir()
    return {
        "MODEL": tmp_path / "ddpm",
        "WARMPIPE_CACHE_DIR": tmp_path / "cache",
        "WARMPIPE_ON_MISS": "eager",
        "WARMPIPE_WRITE_BACK": tmp_path / "remote",
        "WARMPIPE_TRUST_UNSIGNED": 1,
    }


def recorded(settings):
    """The counts of each kind of call in the cache, and those in the remote."""
    cached = RECORDS.total(Store(settings["WARMPIPE_CACHE_DIR"]).tree)
    remote = opener(settings["WARMPIPE_WRITE_BACK"])()
    sent = gathering.read(remote, Trust([], unsigned=True)).records
    return [each.times for each in cached], [each.times for each in sent]


def test_a_program_that_attached_in_a_thread_and_is_stuck_in_native_code(settings):
    code = """
        import ctypes, signal, threading
        from support import plain_app

        def serve():
            warmpipe.attach(plain_app.pipe)
            for batch in 1, 2, 1, 1:
                plain_app.picture(batch)

        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        lock, mutex = ctypes.PyDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)
        lock(mutex)
        print("ready", file=sys.stderr, flush=True)
        lock(mutex)  # It never returns, and no Python code can run.
    """
    with scripts.start(code, **settings) as process:
        try:
            scripts.await_line(process, "ready")
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
    assert recorded(settings) == ([3, 1], [3, 1])


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.wide)])
def test_a_pool_that_is_terminated(method, settings):
    code = f"""if True:
        import multiprocessing
        from support import plain_app

        with multiprocessing.get_context("{method}").Pool(2) as pool:
            pool.map(plain_app.picture, [1, 2, 1, 1, 2], chunksize=1)
    """
    scripts.cachectl("run", "--", sys.executable, "-c", code, **settings)
    assert recorded(settings) == ([3, 2], [3, 2])


@pytest.mark.parametrize(
    ("workers", "status"), [(1, -signal.SIGTERM), pytest.param(2, 0, marks=pytest.mark.wide)]
)
def test_uvicorn(workers, status, settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = (
            f"uvicorn --workers {workers} --timeout-worker-healthcheck 300 --lifespan off "
            f"--fd {listener.fileno()} support.plain_app:asgi"
        )
        command = [sys.executable, "-m", "warmpipe", "run", "--", sys.executable, "-m"]
        url = "http://{}:{}/".format(*listener.getsockname())
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with subprocess.Popen(
            [*command, *server.split()],
            env=scripts.environment(**settings),
            pass_fds=[listener.fileno()],
        ) as process:
            try:
                for _ in range(3):
                    client.open(url, timeout=300).close()
            finally:
                process.terminate()
    assert process.returncode == status
    assert recorded(settings) == ([3], [3])
