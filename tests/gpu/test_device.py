"""What the other tests rely on. A real device and the stand-in must both pass."""

import os

import pytest
import torch

from support import gpu, models, scripts
from support.twins import distance

pytestmark = pytest.mark.gpu


def test_eager_code_gives_the_cpus_picture():
    expected = models.picture(models.stable_diffusion())
    assert distance(models.picture(models.stable_diffusion().to("cuda")), expected) < 5e-3


def test_a_replay_reads_the_captured_addresses():
    weight, total = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += weight * 2
    assert total.tolist() == [0] * 4
    graph.replay()
    assert total.tolist() == [2] * 4
    stale = weight.fill_(5).data
    weight.data = torch.zeros(4, device="cuda")
    graph.replay()
    assert total.tolist() == (stale * 2 + 2).tolist()


def test_a_capture_must_not_wait():
    script = """
        value = torch.ones(1, device="cuda")
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                value.item()
        except RuntimeError as error:
            report(error=str(error))
    """
    assert "capture" in scripts.run(script)["error"]


def test_a_blocking_copy_is_seen_to_wait():
    with pytest.raises(AssertionError, match="the host waited"), gpu.never_waiting():
        torch.ones(1).cuda()


def test_a_bad_index_ends_the_context():
    script = """
        table, errors = torch.ones(4, 2, device="cuda"), []
        for index in (9, 0):
            try:
                table.index_select(0, torch.tensor([index], device="cuda")).cpu()
            except RuntimeError as error:
                errors.append("device-side assert" in str(error))
        report(errors=errors)
    """
    assert scripts.run(script)["errors"] == [True, True]


COUNTED = """
    from cuda_stand_in import counting
    left, right = torch.empty(4096, 1 << 20, device="cuda"), torch.empty(1 << 20, 8, device="cuda")
    (left @ right).sum().item()
    eager = dict(counting.moved), counting.waits.value
    module = torch.nn.Tanh().eval()
    with torch.no_grad(), warmpipe.attach(module, cache_dir=sys.argv[1], mode="reduce-overhead"):
        module(right)
        counting.moved.clear()
        module(right)
    report(eager=eager, replayed=sorted(counting.moved.values()))
"""


@pytest.mark.compiles
def test_work_that_is_only_counted(tmp_path):
    if "CUDA_STAND_IN" not in os.environ:
        pytest.skip("only the stand-in counts")
    ran = scripts.run(COUNTED, tmp_path / "cache", CUDA_STAND_IN_COUNTS=tmp_path)
    (moved, waits), size = ran["eager"], 8 << 22
    assert (moved["mm"], waits) == ((4096 << 22) + size + 4096 * 8 * 4, 1)
    assert ran["replayed"] == [2 * size] * 3  # The copy in, the kernel, and the copy out.
