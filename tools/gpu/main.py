"""Runs parts of the proof on a GPU. Each part stands alone, offline, within ten minutes."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from report import digits, markdown
from steps import Limits, Run, Step

HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
IS_TINY = "CUDA_STAND_IN" in os.environ
LIMITS = Limits(total=3600, shared=3000) if IS_TINY else Limits(total=560, shared=330)
NO_COMPILER = {"CXX": "/bin/false", "CC": "/bin/false"}

PIPELINE_CASES = {
    "channels-last SD": "test_pipelines.py::test_channels_last_stable_diffusion",
    "circular SD": "test_pipelines.py::test_circular_padding_under_cuda_graphs",
    "offloaded ControlNet": "test_pipelines.py::test_controlnet_under_model_offload",
    "upcasting SDXL": "test_upcasting.py::test_saved_and_loaded[sdxl-dtypes0]",
    "upcasting SVD": "test_upcasting.py::test_saved_and_loaded[svd-dtypes1]",
}
PRECISIONS = ("float16", "bfloat16", "float32", "tf32")
FILLS = "test_full_device.py"
ALSO_FILL = ("test_roll_out.py",)
# A file of the package, one of its texts, and what a copy of the package has in its place.
COSTS = {
    "shared blocks": ("graph/build.py", "share_blocks=may_share", "share_blocks=True"),
    "Inductor's own fusion": ("graph/compiler/cuda.py", "fusion.prepare()", "pass"),
    "no emulated casts": ("keys/recipe.py", 'precision_casts": True', 'precision_casts": False'),
}
# A figure, the two starts whose ratio is taken, and the most that it should be.
TARGETS = (
    ("step", "warmpipe, warm", "torch.compile, warm", 1.0),
    ("first", "warmpipe, warm", "eager, warm", 1.25),
    ("memory", "warmpipe, warm", "torch.compile, warm", 1.1),
    ("memory", "warmpipe, cold", "torch.compile, cold", 1.1),
)

Chains = list[list[Step]]
Stages = list[Chains]
"""Each stage begins once the one before has ended."""


class Parts:
    """Each public method returns the stages of one part."""

    def __init__(self, work: Path) -> None:
        self._work = work

    def first(self) -> Stages:
        job = [
            self._script("main job, cold", "main_job", self._work / "ddpm", "cold"),
            self._script("main job, warm", "main_job", self._work / "ddpm", "warm", **NO_COMPILER),
        ]
        margins = [[self._margins(precision)] for precision in PRECISIONS]
        cases = [[self._tests(name, case)] for name, case in PIPELINE_CASES.items()]
        return [*self._starts("sdxl", "reduce-overhead"), [job, *margins], cases]

    def flux(self) -> Stages:
        return self._starts("flux", "reduce-overhead")

    def max_autotune(self) -> Stages:
        return self._starts("short-flux", "max-autotune")

    def memory(self) -> Stages:
        return [[[self._situation("full_device")], [self._tests(FILLS, FILLS, alone=True)]]]

    def offload(self) -> Stages:
        return [[[self._situation(name)] for name in ("model_offload", "group_offload")]]

    def threads(self) -> Stages:
        return [[[self._situation("threads")]]]

    def costs(self) -> Stages:
        chains = [[self._start("sdxl", "warmpipe", "cold", "reduce-overhead", "as it is")]]
        for name, (file, old, new) in COSTS.items():
            package = shutil.copytree(ROOT / "src/warmpipe", self._work / name / "warmpipe")
            text = (package / file).read_text()
            assert text.count(old) == 1, f"{file} no longer has {old}"
            (package / file).write_text(text.replace(old, new))
            step = self._start("sdxl", "warmpipe", "cold", "reduce-overhead", name)
            step.variables["PYTHONPATH"] = f"{package.parent}:{os.environ['PYTHONPATH']}"
            chains.append([step])
        return [chains]

    def tests(self) -> Stages:
        elsewhere = {case.partition("::")[0] for case in (*PIPELINE_CASES.values(), FILLS)}
        files = sorted({path.name for path in ROOT.glob("tests/gpu/test_*.py")} - elsewhere)
        return [[[self._tests(file, file, alone=file in ALSO_FILL)] for file in files]]

    def _starts(self, model: str, mode: str) -> Stages:
        """Two chains, so that the device holds two copies of the model at most."""
        ours, theirs = (
            [self._start(model, way, start, mode) for start in ("cold", "warm")]
            for way in ("warmpipe", "torch.compile")
        )
        return [[[*ours, self._start(model, "eager", "warm", mode)], theirs]]

    def _margins(self, precision: str) -> Step:
        name = f"margin in {precision}"
        return self._script(name, "margins", precision, self._work / precision, WARMPIPE_VERIFY=1)

    def _start(self, model: str, way: str, start: str, mode: str, variant: str = "") -> Step:
        """A cold start has an empty disk. torch.compile's warm start has what that left."""
        kept = self._work / f"{model}-{way}-{variant}".replace(" ", "-")
        disk = kept / ("disk" if way == "torch.compile" else start)
        disk.mkdir(parents=True, exist_ok=True)
        variables = {"TMPDIR": disk, "TORCHINDUCTOR_CACHE_DIR": disk / "inductor"}
        variables |= {"TRITON_CACHE_DIR": disk / "triton"}
        variables |= NO_COMPILER if (way, start) == ("warmpipe", "warm") else {}
        subject = f"tiny-{model.removeprefix('short-')}" if IS_TINY else model
        name = f"{model}: {way}, {variant or start}"
        return self._script(name, "one_start", subject, way, start, mode, kept, **variables)

    def _situation(self, name: str) -> Step:
        return self._script(name.replace("_", " "), "situations", name, self._work / name)

    def _script(self, name: str, script: str, *arguments: object, **variables: object) -> Step:
        command = [sys.executable, HERE / f"{script}.py", *arguments]
        if IS_TINY:  # Devices of its own, which it may fill.
            variables["CUDA_STAND_IN_LEDGER"] = self._work / f"{name}.ledger"
        return Step(name, [*map(str, command)], {k: str(v) for k, v in variables.items()})

    def _tests(self, name: str, selection: str, *, alone: bool = False) -> Step:
        waiting = "import steps; steps.have_machine_alone(300); " if alone else ""
        command = [sys.executable, "-c", f"{waiting}import pytest; exit(pytest.main())"]
        options = ["-v", "-rsf", "--tb=short", "-p", "no:cacheprovider"]
        options.append(f"--basetemp={tempfile.mkdtemp(dir=self._work)}")
        return Step(name, [*command, *options, f"tests/gpu/{selection}"])


def summary(results: dict[str, dict]) -> str:
    columns = {"first": 1, "step": 1e3, "memory": 1e-6, "error": 1, "margin": 1}
    rows = [["step", "status", "first output, s", "step, ms", "peak memory, MB", "error", "margin"]]
    for name, found in results.items():
        figures = (
            digits(found[key] * unit) if key in found else "" for key, unit in columns.items()
        )
        rows.append([name, found["status"], *figures])
    lines = [markdown(rows), ""]
    for model in dict.fromkeys(name.partition(":")[0] for name in results):
        for figure, ours, theirs, most in TARGETS:
            own, other = (results.get(f"{model}: {n}", {}).get(figure) for n in (ours, theirs))
            if own and other:
                ratio = f"{own / other:.3f} of that of {theirs}"
                lines.append(f"{model}, {figure} of {ours}: {ratio} (target {most})")
    return "\n".join(lines)


def main() -> None:
    names = [name.replace("_", "-") for name in vars(Parts) if name[0] != "_"]
    parser = argparse.ArgumentParser(prog="tools/test-gpu", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=names)
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), metavar="DIR")
    parser.add_argument("--only", default="", metavar="TEXT", help="steps with this in their name")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        parts, run = Parts(Path(work)), Run(options.out, Path(work), LIMITS)
        for name in options.parts:
            for chains in getattr(parts, name.replace("-", "_"))():
                run.run([[step for step in chain if options.only in step.name] for chain in chains])
                (options.out / "summary.md").write_text(summary(run.results))
    print(f"\n{summary(run.results)}\nThe log and the results are in {options.out}.")
    sys.exit({found["status"] for found in run.results.values()} != {"passed"})


if __name__ == "__main__":
    main()
