"""Tries one model, attached beside a plain twin."""

import tempfile
import time
import traceback

import rows
import torch
from checkout import Case
from rows import Row

import warmpipe
from support.layers import eager_layer_calls, share_in_graphs

STEPS = 3
SLOW_STEPS, SLOW_SECONDS = 2, 2
"""A model with a slower call than this gets fewer."""
TOLERANCE = 1e-3
"""Of the error's norm over the output's, in float32."""
HALF_TOLERANCE = 0.05


class Wrong(Exception):
    """The attached model did not behave as the plain one."""


def try_model(name, testers, *, eager_only, caches=None):
    problems = []
    for tester in testers:
        try:
            case = Case(tester)
            plain = case.model()
            expected = _reference(case, plain)
            break
        except Exception as error:
            problems.append(f"{type(tester).__name__}: {_told(error)}")
    else:
        return Row(name, rows.NOT_TRIED, note=problems[0])
    if eager_only:
        return Row(name, rows.LOADS, note=type(tester).__name__)

    row = Row(name, rows.RIGHT)
    # A cache of its own: it remembers failures, which the next run must meet again.
    # A thread may still write its counts there while the folder is removed.
    folder = tempfile.TemporaryDirectory(prefix="warmpipe-models-", ignore_cleanup_errors=True)
    with folder as temporary:
        cache_dir = f"{caches}/{name}" if caches else temporary
        try:
            _try_attached(case, plain, expected, cache_dir, row)
        except Exception as error:
            traceback.print_exc()
            row.result, row.note = rows.WRONG, _told(error)
    return row


def _reference(case, plain):
    """What the plain model gives at each step. Agreeing with it must prove something."""
    started, expected = time.process_time(), []
    layers = eager_layer_calls(lambda: expected.append(_contents(case.call(plain, 0))))
    is_slow = time.process_time() - started > SLOW_SECONDS
    outputs = [value for path, value in expected[0].items() if path.startswith("output")]
    if not any(torch.is_tensor(out) and out.isfinite().all() and out.any() for out in outputs):
        raise ValueError("the plain model gives only NaN or zeros")
    if not layers:
        raise ValueError("the model calls no linear or convolution layer")
    if not is_slow:
        _compare_steps(case, case.model(), expected, "a second plain model")
    steps = range(1, SLOW_STEPS if is_slow else STEPS)
    return expected + [_contents(case.call(plain, step)) for step in steps]


def _try_attached(case, plain, expected, cache_dir, row):
    model = case.model()
    with warmpipe.attach(model, cache_dir=cache_dir) as cached:
        _compare_steps(case, model, expected, "the first attachment")
        compiled_calls = cached.stats.compiled_calls
        row.share = share_in_graphs(
            lambda: case.call(model, STEPS), lambda: case.call(plain, STEPS)
        )
        row.graphs = cached.stats.compiles + cached.stats.reuses
        row.reused = cached.stats.reuses
        reports = [report for report in cached.report() if report.state != "unused"]
    states = {report.state for report in reports} or {"eager"}
    row.served = {("whole",): rows.WHOLE, ("eager",): rows.EAGER}.get((*states,), rows.IN_PARTS)
    row.note = _why(reports) if reports else "none of its components is called"

    # A component with no graph at all raises by design.
    on_miss = "eager" if "eager" in states else "raise"
    model = case.model()
    with warmpipe.attach(model, cache_dir=cache_dir, on_miss=on_miss) as cached:
        _compare_steps(case, model, expected, "the second attachment")
        stats = cached.stats
    if stats.compiles or stats.reuses or (compiled_calls and not stats.compiled_calls):
        raise Wrong(f"the second attachment did not start warm: {stats}")


def _why(reports):
    names = {}
    for report in reports:
        if report.state != "whole" and report.uncompiled:
            names.setdefault(report.uncompiled[0].reason, []).append(report.name)
    if len(reports) == 1:
        return "".join(names)
    return "; ".join(f"{', '.join(named)}: {reason}" for reason, named in names.items())


def _compare_steps(case, model, expected, who):
    for step, wanted in enumerate(expected):
        where = f"{who}, call {step + 1}"
        try:
            got = _contents(case.call(model, step))
        except Exception as error:
            raise Wrong(f"{where}: {_told(error)}") from error
        if unmatched := got.keys() ^ wanted.keys():
            raise Wrong(f"{where}: only one of them has {min(unmatched)}")
        for path in wanted:
            if difference := _difference(got[path], wanted[path]):
                raise Wrong(f"{where}: {path} {difference}")


def _difference(got, wanted):
    if not (torch.is_tensor(got) and torch.is_tensor(wanted)):
        same = type(got) is type(wanted) and got == wanted
        return None if same else f"is {got!r}, not {wanted!r}"
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return None if torch.equal(got, wanted) else "has other values"
    finite = wanted.isfinite()
    if not torch.equal(got.isfinite(), finite):
        return "has other values that are not finite"
    tolerance = HALF_TOLERANCE if wanted.element_size() < 4 else TOLERANCE
    error, size = (
        (part.abs().double().norm()) for part in ((got - wanted)[finite], wanted[finite])
    )
    return f"is off by {error / size:.2g} of its norm" if error > tolerance * size else None


def _contents(outcome):
    """Every tensor, plain value and type in a call's output and arguments, by its path."""
    found, seen = {}, set()

    def walk(path, value):
        if torch.is_tensor(value):
            found[path] = value.detach().clone()
        elif isinstance(value, bool | int | float | str | None):
            found[path] = value
        elif id(value) not in seen or isinstance(value, tuple):
            seen.add(id(value))
            found[path] = type(value)
            if isinstance(value, dict):
                parts = value.items()
            elif isinstance(value, list | tuple):
                parts = enumerate(value)
            else:
                parts = getattr(value, "__dict__", {}).items()
            for name, item in parts:
                walk(f"{path}.{name}", item)

    walk("output", outcome[0])
    walk("arguments", outcome[1])
    return found


def _told(error):
    return str(error) if isinstance(error, Wrong) else f"{type(error).__name__}: {error}"
