"""Times a small Flux pipeline on two Ulysses ranks, from torchrun's start to the first picture."""

import os
import statistics
import tempfile
import time

from support import ranks

WARM_RUNS = 3


def first_picture(way):
    import torch.distributed as dist

    from support import models, parallel

    pipe, call = parallel.pipeline("flux")
    pipe.transformer.enable_parallelism(config=parallel.SPLITS["ulysses"](dist.get_world_size()))
    dist.barrier()
    loaded = time.time()
    if way == "warmpipe":
        import warmpipe

        cached = warmpipe.attach(pipe, components=["transformer"])
    elif way == "torch.compile":
        pipe.transformer.compile(fullgraph=True)
    models.picture(pipe, **call)
    assert way != "warmpipe" or [report.state for report in cached.report()] == ["whole"]
    return loaded, time.time()


def launch(way, folder):
    started = time.time()
    caches = {"WARMPIPE_CACHE_DIR": f"{folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/theirs"}
    loaded, done = map(max, zip(*ranks.launch(2, first_picture, way, **caches), strict=True))
    return done - started, done - loaded


def main():
    os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
    first_picture.__module__ = "ranks"
    with tempfile.TemporaryDirectory() as folder:
        rows = {f"{way}, cold": [launch(way, folder)] for way in ("torch.compile", "warmpipe")}
        for way in ("eager", "torch.compile", "warmpipe") * WARM_RUNS:
            rows.setdefault(way, []).append(launch(way, folder))
    for way, runs in rows.items():
        whole, call = map(statistics.median, zip(*runs, strict=True))
        print(f"{way}: {whole:.1f} s from the launch, {call:.2f} s from the loaded pipeline")


if __name__ == "__main__":
    main()
