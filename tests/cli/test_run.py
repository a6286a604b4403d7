"""`cachectl run` attaches a program's pipelines, and otherwise stays out of its way."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

import warmpipe
from support import models, scripts
from warmpipe.cli import launcher
from warmpipe.store import Store
from warmpipe.store.contents.recorded_calls import RECORDS

APP = scripts.TESTS / "support/plain_app.py"
RUN = "run", "--", sys.executable


@pytest.fixture
def settings(tmp_path):
    models.ddpm().save_pretrained(tmp_path / "ddpm")
    cache = tmp_path / "cache"
    return {"MODEL": tmp_path / "ddpm", "WARMPIPE_CACHE_DIR": cache, "WARMPIPE_ON_MISS": "eager"}


def batches(settings):
    records = RECORDS.total(Store(settings["WARMPIPE_CACHE_DIR"]).tree)
    return {record.build["batch"]: record.times for record in records}


def test_arguments_and_the_status_are_the_programs_own():
    code = "import sys; print(sys.argv[1:], 'warmpipe' in sys.modules); sys.exit(7)"
    done = scripts.cachectl("run", sys.executable, "-c", code, "--json", "--", "a b", status=7)
    assert (done.stdout, done.stderr) == ("['--json', '--', 'a b'] False\n", "")
    assert "`python FILE`" in scripts.cachectl("run", "--", "absent.py", status=127).stderr
    typo = scripts.cachectl(*RUN, "-c", "print(1)", status=2, WARMPIPE_ON_MISS="egaer")
    assert (typo.stdout, "WARMPIPE_ON_MISS" in typo.stderr) == ("", True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE])
def test_signals_reach_the_program(number):
    with scripts.start_cachectl("run", "sh", "-c", "echo ready >&2; exec sleep 60") as process:
        scripts.await_line(process, "ready")
        process.send_signal(number)
    assert process.returncode == -number


def test_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    path = os.pathsep.join([str(tmp_path), scripts.environment()["PYTHONPATH"]])
    code = "import sitecustomize; print(sitecustomize.__file__)"
    done = scripts.cachectl(*RUN, "-c", code, PYTHONPATH=path)
    assert done.stdout.split() == ["theirs", "theirs", str(tmp_path / "sitecustomize.py")]


def test_a_python_without_warmpipe_says_so_and_goes_on(tmp_path):
    (folder := tmp_path / "diffusers/pipelines").mkdir(parents=True)
    (folder / "pipeline_utils.py").write_text("class DiffusionPipeline: pass")
    code = "import sitecustomize, diffusers.pipelines.pipeline_utils"
    environment = {"PYTHONPATH": f"{launcher._STARTUP}{os.pathsep}{tmp_path}"}
    done = subprocess.run([sys.executable, "-S", "-c", code], env=environment, capture_output=True)
    assert (done.returncode, b"Install warmpipe there" in done.stderr) == (0, True)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.wide)])
def test_child_processes_are_attached(method, settings):
    done = scripts.cachectl(*RUN, APP, 1, f"{method}:2", 1, **settings)
    assert "unet runs eagerly: no cached graph" in done.stderr
    assert batches(settings) == {1: 2, 2: 1}


def test_a_program_that_attaches_for_itself_is_left_alone(settings, tmp_path):
    code = """if True:
        import sys, warmpipe
        from support import models, plain_app
        with warmpipe.attach(plain_app.pipe, cache_dir=sys.argv[1], on_miss="eager") as cached:
            plain_app.picture()
        plain_app.picture()
        models.picture(models.ddpm())
        print(cached.stats.eager_calls, "forward" in vars(plain_app.pipe.unet))
    """
    settings["WARMPIPE_ON_MISS"] = "raise"
    assert scripts.cachectl(*RUN, "-c", code, tmp_path / "own", **settings).stdout == "2 False\n"
    assert not settings["WARMPIPE_CACHE_DIR"].exists()


@pytest.mark.wide
def test_under_torchrun(settings):
    options = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    scripts.cachectl(*RUN, "-m", "torch.distributed.run", *options, APP, 3, **settings)
    assert batches(settings) == {3: 2}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.wide
@pytest.mark.parametrize(
    "server",
    [
        "gunicorn --workers 2 --timeout 300 --bind fd://{} support.plain_app:wsgi",
        "gunicorn --preload --workers 2 --bind fd://{} support.plain_app:wsgi",
    ],
)
def test_under_gunicorn(server, settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = server.format(listener.fileno()).split()
        command = [sys.executable, "-m", "warmpipe", *RUN, "-m", *words]
        environment, address = scripts.environment(**settings), listener.getsockname()
        with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as process:
            try:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                for _ in range(3):
                    with opener.open("http://{}:{}/".format(*address), timeout=300) as reply:
                        assert json.load(reply) == [1, 8, 8, 3]
            finally:
                process.terminate()
    assert batches(settings) == {1: 3}
    (calls,) = warmpipe.Cache(settings["WARMPIPE_CACHE_DIR"]).stats().calls
    assert (calls.outcome, calls.times) == ("eager", 6)
