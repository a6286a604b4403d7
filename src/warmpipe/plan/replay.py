"""Checks a job against its needs, and makes the calls that the pipeline's own call has left out."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.fingerprint.values import Place
from warmpipe.integrations import components
from warmpipe.integrations.components import Component
from warmpipe.integrations.hooks import forward_place
from warmpipe.integrations.notation import STAND_INS, Called, Need, Shape
from warmpipe.keys import conditions
from warmpipe.keys.explain import printable, shortened
from warmpipe.keys.key import Key
from warmpipe.plan.job import Job
from warmpipe.plan.pipeline_calls import made_up_tensor
from warmpipe.serving.calls.needs import Asked
from warmpipe.serving.misses.warmup import Rehearsal, rehearsing
from warmpipe.serving.stats import logger
from warmpipe.serving.target import AttachedTarget

_OTHER_MODULE = (
    "the program's {0} is not the one that this table loads{1}. Make the program's change in "
    "`setup`, or in a function that `prepare` names. On a node that has this table's graphs, "
    "`cachectl why` names what differs. If you have changed the table on purpose, remove its needs"
)
_OTHER_REVISION = (
    "the program has share_revisions=False, and this table loads another revision. Give `attach` "
    "and the table the same `revision`, or build with the real weights"
)
_OTHER_ARGUMENTS = "Give the table the `call` that leads to it, or change the pipeline in `prepare`"


def rehearse(
    pipe: Any, job: Job, target: AttachedTarget, rehearsal: Rehearsal, arguments: dict[str, Any]
) -> dict[Need, str]:
    """Calls the pipeline, and then its components. Returns the unmet needs, with the reasons."""
    asked = Asked()
    with asked.collecting():
        try:
            target.rehearse(rehearsal, (), arguments)
        except WarmpipeError:
            raise
        except Exception as error:  # A record may lack an argument, such as an IP-Adapter's image.
            cause = f"{type(error).__name__}: {shortened(str(error), 200)}"
            logger.info("calling the components alone, as the pipeline's call failed: %s", cause)
            # Its last call of a component may be one that no graph could serve.
            rehearsal.problems.clear()
            asked.needs.clear()
        with rehearsing(rehearsal, ()):
            unmet = _repeat_the_rest(pipe, job, asked)
    for need in job.needs:
        if need.revision and need.revision != asked.revisions.get(need.component):
            unmet.setdefault(need, _OTHER_REVISION)
    require_any_scale(rehearsal.keys.values(), asked.numbers)
    return unmet


def _repeat_the_rest(pipe: Any, job: Job, asked: Asked) -> dict[Need, str]:
    served = {each.name: each for each in components.find(pipe, job.components)}
    device = getattr(pipe, "_execution_device", pipe.device)
    found = {}
    for need in job.needs:
        if need in asked.needs:
            continue
        if (component := served.get(need.component)) is None:
            found[need] = f"this table's pipeline has no {need.component}. Add it in `setup`"
            continue
        try:
            _repeat(need, component, _entry(component, job), device, asked)
        except Exception as error:
            cause = f"making that call with made-up values failed ({type(error).__name__}: {error})"
            found[need] = f"{cause}. {_OTHER_ARGUMENTS}"
        else:
            hint = f" (there, {printable(need.why_in_parts)})" if need.why_in_parts else ""
            found[need] = _OTHER_MODULE.format(need.component, hint)
        if _is_met(need, asked):
            del found[need]
    return found


def require_any_scale(keys: Iterable[Key], numbers: dict[str, float]) -> None:
    """Raises if a graph holds only for the number that stands in for a scale of the user's."""
    nudged = {name: n * 1.001 if n in STAND_INS else n for name, n in numbers.items()}
    for key in keys:
        for condition in key.call.conditions:
            if conditions.holds(condition, numbers) and not conditions.holds(condition, nudged):
                name = next(n for n in conditions.variables(condition) if numbers[n] != nudged[n])
                raise WarmpipeError(
                    f"the graph for {key.model.component} serves only one value of {name}, which "
                    f"a record does not hold. In the table, write that value for {numbers[name]}."
                )


def _is_met(need: Need, asked: Asked) -> bool:
    return {key for each in asked.needs for key in each.keys}.issuperset(need.keys)


def _entry(component: Component, job: Job) -> Any:
    """What to call. A need's inputs are those that the hooks have split among the ranks already."""
    if job.source.parallel and not job.source.offload:
        return dict.get(*forward_place(vars(component.module)))
    return component.module


def _repeat(
    need: Need, component: Component, entry: Any, device: torch.device, asked: Asked
) -> None:
    def call() -> None:
        given = need.arguments()
        args, kwargs = _made_up(given.args, device), _made_up(dict(given.kwargs), device)
        with _upcast(component, args):
            entry(*args, **kwargs)

    if need.component not in asked.scales:  # A first call shows where the scales are.
        call()
        if not asked.scales.get(need.component):
            return
    with _scales_set(asked.scales[need.component], need.zeros):
        call()


def _made_up(value: Any, device: torch.device) -> Any:
    match value:
        case Shape(dtype, sizes):
            return made_up_tensor(sizes, getattr(torch, dtype), device)
        case Called("cpu", [tensor]):
            return _made_up(tensor, torch.device("cpu"))
        case list() | tuple():
            return type(value)(_made_up(item, device) for item in value)
        case dict():
            return {name: _made_up(item, device) for name, item in value.items()}
    if value is ...:
        raise ValueError("one of its arguments is an object, which a record does not hold")
    return value


@contextlib.contextmanager
def _upcast(component: Component, args: tuple[Any, ...]) -> Iterator[None]:
    """Casts a float16 VAE for a float32 sample, as pipelines do for `force_upcast`."""
    model: Any = component.model
    is_wide = args and getattr(args[0], "dtype", None) == torch.float32
    with contextlib.ExitStack() as stack:
        if component.is_vae_half and is_wide and model.dtype == torch.float16:
            stack.callback(model.half)
            model.float()
        yield


@contextlib.contextmanager
def _scales_set(places: list[Place], zeros: int) -> Iterator[None]:
    """Turns the module's scales off and on, as a callback may do in the middle of a call."""
    before = [place.read() for place in places]
    try:
        for bit, (holder, key) in enumerate(places):
            holder[key] = 0.0 if zeros >> bit & 1 else holder[key] or 1.0
        yield
    finally:
        for (holder, key), value in zip(places, before, strict=True):
            holder[key] = value
