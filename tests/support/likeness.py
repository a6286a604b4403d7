"""Compares all that a caller can see of two calls."""

import itertools

import torch


def assert_same_outcome(attached, plain, arguments, *, may_overflow=False):
    """Values, strides, aliasing, types and exceptions.

    Whether a sum of values near the dtype's limit overflows depends on the order of its terms.
    """
    _assert_alike(_outcome(attached, arguments), _outcome(plain, arguments), may_overflow)


def assert_same_effects(*calls):
    """As above, for two pairs of a module and its own arguments. It compares their state too."""

    def effects(module, arguments):
        try:
            output = module(*arguments)
        except RuntimeError as error:
            output = str(error)
        return _seen([output, arguments, dict(module.named_buffers())], [])

    _assert_alike(*(effects(*call) for call in calls), may_overflow=False)


def _assert_alike(found, plain, may_overflow):
    (actual, actual_tensors), (expected, expected_tensors) = found, plain
    assert actual == expected
    for got, wanted in zip(actual_tensors, expected_tensors, strict=True):
        if may_overflow:
            got = got.where(got.isfinite() & wanted.isfinite(), wanted)
        scale = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        torch.testing.assert_close(got, wanted, atol=2e-4 * scale + 1e-5, rtol=0, equal_nan=True)


def _outcome(module, arguments):
    try:
        output = module(*arguments)
    except Exception as error:
        return (type(error), str(error), error.__context__), []
    given = [*filter(torch.is_tensor, arguments), *module.state_dict(keep_vars=True).values()]
    return _seen(output, given)


def _seen(output, given):
    tensors = []
    structure = _describe(output, tensors)
    relations = [
        (i, j, a is b)
        for (i, a), (j, b) in itertools.product(enumerate(tensors), enumerate(tensors + given))
        if a.numel() and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    ]
    return (structure, relations), [tensor.detach().clone() for tensor in tensors]


def _describe(value, tensors):
    if torch.is_tensor(value):
        tensors.append(value)
        layout = (value.stride(), value.storage_offset()) if value.numel() else ()
        return type(value), value.dtype, value.shape, layout, value.requires_grad
    parts = [*getattr(value, "__dict__", {}).items()]
    if isinstance(value, dict):
        parts += [(f"[{key}]", item) for key, item in value.items()]
    elif isinstance(value, tuple | list):
        parts += enumerate(value)
    elif not parts:
        return type(value), value
    return type(value), [(name, _describe(item, tensors)) for name, item in parts]
