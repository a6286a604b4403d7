"""The README's recipe takes a uvicorn service to a fresh node, which serves every request."""

import contextlib
import io
import re
import shlex
import shutil
import signal
import socket
import sys
import time
import urllib.request

import diffusers
import numpy
import pytest
import torch
from safetensors.torch import save_file

import warmpipe
from support import models, scripts

STEPS = 4
KINDS = "square", "wide", "unguided", "img2img", "inpainting", "cut-off", "ink", "oil", "controlnet"


def save_models(folder):
    pipe = models.stable_diffusion(unet=models.unet(mid_block_type="UNetMidBlock2DCrossAttn"))
    pipe.save_pretrained(folder / "sd")
    edges = diffusers.ControlNetModel.from_unet(
        pipe.unet, conditioning_embedding_out_channels=(4, 4)
    )
    for weight in edges.parameters():  # Its last layers start as zeros, and would change nothing.
        torch.nn.init.normal_(weight, std=0.2)
    edges.save_pretrained(folder / "edges")
    for seed, (name, rank) in enumerate({"ink": 2, "oil": 4}.items()):
        (folder / name).mkdir()
        save_file(models.lora(seed, rank), folder / name / "lora.safetensors")


def recipe(remote):
    """The README's commands by name, and the `WARMPIPE_ON_MISS` of each start of the service."""
    text = (scripts.TESTS.parent / "README.md").read_text().replace("s3://acme/graphs", str(remote))
    block = text.partition("## Starting a fleet")[2].split("```")[1]
    commands = [
        shlex.split(line, comments=True) for line in re.findall("^cachectl (.*)", block, re.M)
    ]
    on_miss = re.findall(r"^WARMPIPE_ON_MISS=(\w+) cachectl run -- ", block, re.M)
    return {words[0]: words for words in commands}, on_miss


@contextlib.contextmanager
def service(folder, **settings):
    """Starts the service, yields its answer to each request, and stops it by SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    uvicorn = "-m", "uvicorn", "support.service:app", "--port", port, "--lifespan", "off"
    process = scripts.start_cachectl("run", "--", sys.executable, *uvicorn, cwd=folder, **settings)
    try:
        scripts.await_line(process, "INFO:     Uvicorn running")
        pictures, opener = {}, urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for kind in KINDS:
            with opener.open(f"http://127.0.0.1:{port}/{kind}", timeout=300) as reply:
                pictures[kind] = numpy.load(io.BytesIO(reply.read()))
        yield pictures
    finally:
        process.send_signal(signal.SIGTERM)
        print(*process.communicate(timeout=120))


def calls_of(node, component):
    calls = warmpipe.Cache(node / "cache").stats().calls
    return sum(each.times for each in calls if each.component == component)


@pytest.mark.compiles
@pytest.mark.wide  # `.ci/run` names it.
def test_a_fresh_node_serves_every_recorded_request_compiled(tmp_path):
    old, builder, node = (tmp_path / name for name in ("old", "builder", "elsewhere/node"))
    commands, (recording, serving) = recipe(tmp_path / "remote")
    assert [*commands] == ["plan", "keygen", "build", "push", "pull", "check"]
    assert (recording, serving) == ("eager", "raise")

    def run(name, folder, **settings):
        words = commands[name][:-2] if name == "plan" else commands[name]  # Less `> plan.toml`.
        return scripts.cachectl(*words, cwd=folder, WARMPIPE_CACHE_DIR=folder / "cache", **settings)

    torch.manual_seed(0)
    save_models(old / "models")
    with service(old, WARMPIPE_CACHE_DIR=old / "cache", WARMPIPE_ON_MISS=recording) as plain:
        assert len({picture.tobytes() for picture in plain.values()}) == len(KINDS)
    planned = run("plan", old)
    assert f"Planned {len(KINDS)} of {len(KINDS)} recorded calls." in planned.stderr

    shutil.copytree(old / "models", node / "models")
    shutil.copytree(
        old / "models/sd", builder / "models/sd", ignore=shutil.ignore_patterns("*.safetensors")
    )
    shutil.rmtree(old)
    (builder / "plan.toml").write_text(planned.stdout)
    for name in ("keygen", "build", "push"):
        run(name, builder)

    for name in ("warmpipe.lock", "fleet.pub"):
        shutil.copy(builder / name, node)
    for name in ("pull", "check"):
        run(name, node, **scripts.NO_COMPILER)
    strict = {"WARMPIPE_CACHE_DIR": node / "cache", "WARMPIPE_ON_MISS": serving}
    with service(node, **strict, **scripts.NO_COMPILER) as served:
        deadline = time.monotonic() + 120
        while calls_of(node, "controlnet") < STEPS:  # Statistics are written every few seconds.
            assert time.monotonic() < deadline
            time.sleep(0.5)

    for kind in KINDS:
        numpy.testing.assert_allclose(served[kind], plain[kind], atol=1e-3, err_msg=kind)
    totals = warmpipe.Cache(node / "cache").stats()
    assert {each.outcome for each in totals.calls} == {"compiled"}
    assert calls_of(node, "unet") >= STEPS * (len(KINDS) - 1)
    assert (totals.misses, totals.compiles) == (0, 0)
