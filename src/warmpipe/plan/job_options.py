"""Makes jobs from options as people type them."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, get_args

from warmpipe.errors import UsageError
from warmpipe.integrations.notation import Need, Step
from warmpipe.integrations.plan_terms import SWITCHES, MadeUpArgument, Split
from warmpipe.keys.explain import quoted, shortened, suggestion
from warmpipe.keys.ranges import Dynamic, parse_dynamic
from warmpipe.keys.recipe import Mode
from warmpipe.plan import readers, techniques, tensor_files
from warmpipe.plan.job import MADE_UP_DTYPES, Job, Source
from warmpipe.system import settings

MAX_JOBS = 10_000
MAX_SIDE = 16_384
MAX_BATCH = 1024
MAX_CALL_KEYS = 100
MAX_RANKS = 256
MAX_ELEMENTS = 1 << 28
MAX_LINES = 10_000

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
_SOURCE_KEYS = {field.name for field in dataclasses.fields(Source)}


def _model(value: Any, folder: Path) -> str:
    """Reads a Hub id, a folder or a file. One beside the plan is found from wherever it is run."""
    model = readers.text(value)
    settings.path(model, "model")  # Refuses a bad path now, before torch is imported.
    is_pickle = model.lower().endswith((".ckpt", ".pt", ".pth", ".bin"))
    if is_pickle and not os.path.isdir(folder / model):
        raise ValueError("Such a file is a pickle, which can run code. Convert it to .safetensors")
    return str(folder / model) if folder != Path() and os.path.exists(folder / model) else model


def _function(value: Any) -> str:
    if not re.fullmatch(r"[\w.]+:\w+", readers.text(value)):
        raise ValueError('Write it as "module:function"')
    return readers.text(value)


def _dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError("Choose from float32, float16 and bfloat16")
    return _DTYPES[name]


def _device(value: Any) -> str:
    name = str(value).strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", name):
        raise ValueError("Choose from cpu, cuda and cuda:N")
    return name


def _mode(value: Any) -> str:
    name = re.sub("[_ ]", "-", str(value).strip().lower())
    if name not in get_args(Mode):
        raise ValueError(f"Choose from {', '.join(get_args(Mode))}")
    return name


def _size(value: Any) -> tuple[int, int]:
    sides = re.fullmatch(
        r"(\d{1,9})(?:\s*[xX\N{MULTIPLICATION SIGN}*]\s*(\d{1,9}))?", str(value).strip()
    )
    if not sides:
        raise ValueError('Write it as WIDTHxHEIGHT, such as "512x768"')
    width, height = int(sides[1]), int(sides[2] or sides[1])
    if not (min(width, height) > 0 and max(width, height) <= MAX_SIDE):
        raise ValueError(f"Each side must be from 1 to {MAX_SIDE}")
    return width, height


def _shapes(value: Any) -> tuple[MadeUpArgument, ...]:
    """Reads a table of `ARGUMENT = "[DTYPE] AxBxC"`."""
    if not isinstance(value, Mapping) or len(value) > MAX_CALL_KEYS:
        raise ValueError(f'Give up to {MAX_CALL_KEYS}, as in {{ prompt_embeds = "1x77x768" }}')
    found = []
    for argument, written in value.items():
        text = re.sub(r"(?<=\d)\s*[x*\N{MULTIPLICATION SIGN}]\s*", "x", str(written).lower())
        parts = re.fullmatch(r"\s*(?:([a-z]\S*)\s+)?([0-9]{1,9}(?:x[0-9]{1,9}){0,7})\s*", text)
        dtype = parts and _DTYPES.get(parts[1], parts[1])
        if not parts or dtype not in (None, *MADE_UP_DTYPES):
            raise ValueError('Write each as "1x77x768", or with a dtype as "int64 1x77"')
        shape = tuple(map(int, parts[2].split("x")))
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise ValueError(f"Give each tensor from 1 to {MAX_ELEMENTS} elements")
        found.append(MadeUpArgument(argument.strip(), shape, dtype))
    return tuple(found)


def _parallel(value: Any) -> Split | None:
    """Reads `ulysses=2,ring=2`, or such a table."""
    if not isinstance(value, Mapping):
        text = str(value).strip().lower()
        if readers.FLAGS.get(text) is False or text == "none":
            return None
        assignments = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
        pairs = [each.partition("=")[::2] for each in assignments]
    else:
        pairs = [*value.items()]
    degrees = {readers.key(name).removesuffix("_degree"): degree for name, degree in pairs}
    if not degrees or len(degrees) < len(pairs) or not degrees.keys() <= {*Split._fields}:
        raise ValueError(f"Write it like ulysses=2,ring=2, with any of {', '.join(Split._fields)}")
    split = Split(**{k: readers.count(v, "ranks", MAX_RANKS) for k, v in degrees.items()})
    if split.world_size > MAX_RANKS:
        raise ValueError(f"That is more than {MAX_RANKS} ranks")
    if split.world_size not in (split.ulysses * split.ring, split.tensor, split.ranks):
        raise ValueError("Only ulysses and ring go together. For more, use ranks and a factory")
    return split if split.world_size > 1 else None


def _dynamic(value: Any) -> Dynamic:
    return parse_dynamic(value) if isinstance(value, Mapping) else readers.flag(value)


def _lines(parse: Callable[[str], Any], value: Any) -> tuple[Any, ...]:
    """Reads `setup` or `needs`. An error quotes only the line that has it."""
    lines = value if isinstance(value, list) else [value]
    if len(lines) > MAX_LINES:
        raise ValueError(f"Give at most {MAX_LINES} lines")
    return tuple(_read("a line", line, parse) for line in lines)


def _texts(value: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping) or len(value) > MAX_CALL_KEYS:
        raise ValueError(f"Give a table of up to {MAX_CALL_KEYS} names and texts")
    return tuple(sorted((name.strip(), readers.text(text)) for name, text in value.items()))


def _switches(value: Any) -> tuple[tuple[str, str], ...]:
    spelled = {readers.key(name).replace(" ", "_"): name for name in SWITCHES}
    found = {spelled.get(readers.key(name), name): text for name, text in _texts(value)}
    for name, text in found.items():
        if name not in SWITCHES:
            raise ValueError(suggestion(name, SWITCHES) or f"Choose from {', '.join(SWITCHES)}")
        if not re.fullmatch(SWITCHES[name], text):
            raise ValueError(f"Write {name} as {SWITCHES[name].replace('|', ' or ')}")
    return tuple(found.items())


def _readers(folder: Path) -> dict[str, Callable[[Any], Any]]:
    """The reader of each key. The keys are the fields of `Source` and `Job`."""
    return {
        **dict.fromkeys(("model", "config"), partial(_model, folder=folder)),
        **dict.fromkeys(("factory", "prepare"), _function),
        **dict.fromkeys(("revision", "variant", "pipeline", "scheduler"), readers.text),
        "dtype": _dtype,
        "device": _device,
        "quantization": partial(techniques.read, partial(techniques.quantization, folder)),
        "layerwise_casting": partial(techniques.read, techniques.layerwise_casting),
        "offload": partial(techniques.read, techniques.offload),
        "step_cache": partial(techniques.read, techniques.step_cache),
        "setup": partial(_lines, Step.parse),
        "switches": _switches,
        "parallel": _parallel,
        "size": _size,
        "batch": partial(readers.count, things="images", most=MAX_BATCH),
        "mode": _mode,
        "dynamic": _dynamic,
        **dict.fromkeys(("guidance", "regional", "channels_last"), readers.flag),
        "components": readers.component_names,
        "tensors": partial(tensor_files.arguments, folder=folder),
        "shapes": _shapes,
        "needs": partial(_lines, Need.parse),
        "versions": _texts,
    }


def expand(table: Mapping[str, Any], folder: Path = Path()) -> list[Job]:
    """Makes the jobs of one `[[build]]` table: one for each combination of its lists' items.

    Relative paths in the table start at `folder`.
    """
    options = {readers.key(name): value for name, value in table.items()}
    if len(options) < len(table):
        raise UsageError("a key is given twice, in two spellings.")
    call = options.pop("call", {})
    if not isinstance(call, Mapping):
        raise UsageError("call must be a table, such as call = { num_inference_steps = 4 }.")
    if len(call) > MAX_CALL_KEYS:
        raise UsageError(
            f"the call has {len(call)} arguments. Give at most {MAX_CALL_KEYS}, "
            "each a parameter of the pipeline."
        )
    known = _readers(folder)
    for name in options.keys() - known.keys():
        hint = suggestion(name, [*known, "call"]) or "The pipeline's own go in [build.call]."
        if name.endswith("_embeds"):
            hint = f'Write tensors.{shortened(name)} = "FILE.safetensors".'
        raise UsageError(f"there is no key {quoted(name)}. {hint}")
    if ("model" in options) == ("factory" in options):
        raise UsageError("give either a model or a factory.")

    for name in ("components", "setup", "needs"):
        if isinstance(items := options.get(name), list) and list not in map(type, items):
            options[name] = [items]  # A flat list is one choice, not several.
    choices = {name: _listed(name, value) for name, value in options.items()}
    arguments = {name: _listed(name, value) for name, value in call.items()}
    if math.prod(map(len, (*choices.values(), *arguments.values()))) > MAX_JOBS:
        raise UsageError(f"its lists make more than {MAX_JOBS} combinations. Try dynamic = true.")
    choices = {name: [_read(name, each, known[name]) for each in choices[name]] for name in choices}
    if "factory" in choices and any(choices.get("quantization", ())):
        raise UsageError("a factory loads its own weights. Quantize them there, or give a model.")
    if "factory" in choices and "pipeline" in choices:
        raise UsageError("a factory chooses its own class. Drop pipeline, or give a model.")
    for key in ("tensors", "shapes"):
        for each in itertools.chain(*choices.get(key, ())):
            if each.argument in call:
                raise UsageError(f"{shortened(each.argument)} is in both call and {key}. Drop one.")
    jobs = []
    for chosen, passed in itertools.product(_combinations(choices), _combinations(arguments)):
        source = Source(**{name: chosen[name] for name in chosen if name in _SOURCE_KEYS})
        if source.parallel and source.parallel.ranks > 1 and not source.factory:
            raise UsageError("parallel has ranks, which is for a factory. Give a split instead.")
        if source.config and not source.is_single_file:
            raise UsageError("config is for a model that is a .safetensors file. Leave it out.")
        rest = {name: chosen[name] for name in chosen if name not in _SOURCE_KEYS}
        jobs.append(Job(source, call=passed, **rest))
    return jobs


def _listed(name: str, value: Any) -> list[Any]:
    if value == []:
        raise UsageError(f"{shortened(name)} is an empty list, so nothing would be built.")
    if name == "size" and isinstance(value, list) and [*map(type, value)] == [int, int]:
        raise UsageError(
            f'size = {value} is ambiguous. Write "{value[0]}x{value[1]}" for one size, or '
            f'["{value[0]}x{value[0]}", "{value[1]}x{value[1]}"] for two.'
        )
    return value if isinstance(value, list) else [value]


def _read(name: str, value: Any, reader: Callable[[Any], Any]) -> Any:
    try:
        return reader(value)
    except UsageError:
        raise
    except ValueError as error:
        advice = str(error) if str(error).endswith("?") else f"{error}."
        raise UsageError(f"{name} is {quoted(value)}. {advice}") from None


def _combinations(choices: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
