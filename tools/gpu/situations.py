"""`situations.py NAME CACHE`: SDXL's UNet on a full device, offloaded, or under threads."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from accelerate import cpu_offload_with_hook
from checks import IS_TINY, TOLERANCES, nearly_full, require_whole, show_progress
from contenders import step
from one_start import step_seconds
from steps import have_machine_alone, report
from subjects import GPU_SUBJECTS
from timing import timed

import warmpipe
from support.gpu_memory import MARGIN, peak_of
from support.twins import distance

MODE = "reduce-overhead"
THREADS = 4
BUILD_SECONDS = 240


def make() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    module, args = GPU_SUBJECTS["tiny-sdxl" if IS_TINY else "sdxl"]()
    return module.to(memory_format=torch.channels_last), args


def require_close(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    error = max(distance(*pair) for pair in zip(outputs, expected, strict=True))
    report(error=error)
    assert error < TOLERANCES[torch.float16]


def full_device(cache: str) -> None:
    """A cold start with the memory of eager code's peak, and the margin."""
    module, args = make()
    have_machine_alone(BUILD_SECONDS)
    with nearly_full(lambda: step(module, *args)) as (peak, expected):
        cached = warmpipe.attach(module, cache_dir=cache, mode=MODE)
        first, output = timed(lambda: step(module, *args))
        report(first=first, eager_memory=peak)
        seconds = step_seconds(lambda: module(*args))
        memory, replays = torch.cuda.max_memory_reserved(), cached.stats.replayed_calls
        report(step=seconds, memory=memory, replays=replays)
        require_close([output, step(module, *args)], [expected] * 2)
    require_whole(cached, compiles=1, replayed=False)


def model_offload(cache: str) -> None:
    module, args = make()
    _, hook = cpu_offload_with_hook(module, "cuda")
    _offloaded(module, args, cache, hook.offload)


def group_offload(cache: str) -> None:
    module, args = make()
    module.cpu().enable_group_offload(torch.device("cuda"), num_blocks_per_group=1)
    _offloaded(module, args, cache, lambda: None)


def _offloaded(module: torch.nn.Module, args: tuple, cache: str, rest: Callable[[], None]) -> None:
    def twice() -> list[torch.Tensor]:
        outputs = [step(module, *args).cpu() for _ in range(2)]
        rest()
        return outputs

    eager_peak, expected = peak_of(twice)
    cached = warmpipe.attach(module, cache_dir=cache, mode=MODE)
    peak, outputs = peak_of(twice)
    report(memory=peak, eager_memory=eager_peak, compiles=cached.stats.compiles)
    require_close(outputs, expected)
    assert cached.stats.compiled_calls > 0 == cached.stats.eager_calls, cached.stats
    assert IS_TINY or peak <= eager_peak * MARGIN


def threads(cache: str) -> None:
    """Threads serve on their own streams, during a background build and after it."""
    module, (sample, *rest) = make()
    samples = [sample * (1 + n / THREADS) for n in range(THREADS)]
    expected = [step(module, each, *rest).cpu() for each in samples]
    cached = warmpipe.attach(module, cache_dir=cache, mode=MODE, on_miss="background")
    streams = [torch.cuda.Stream() for _ in samples]

    def serve(own: torch.Tensor, stream: torch.cuda.Stream) -> torch.Tensor:
        with torch.no_grad(), torch.cuda.stream(stream):
            return step(module, own, *rest).cpu()

    outputs = []
    with ThreadPoolExecutor(THREADS) as pool:
        outputs += pool.map(serve, samples, streams)
        while not cached.wait(2):
            outputs += pool.map(serve, samples, streams)
        for _ in range(5):
            outputs += pool.map(serve, samples, streams)
    stats = cached.stats
    report(eager_calls=stats.eager_calls, replays=stats.replayed_calls)
    require_close(outputs, expected * (len(outputs) // THREADS))
    assert (stats.compiles, stats.captures, stats.uncaptured_calls) == (1, 1, 0), stats
    assert stats.replayed_calls >= 4 * THREADS, stats


if __name__ == "__main__":
    show_progress()
    with torch.no_grad():
        globals()[sys.argv[1]](sys.argv[2])
