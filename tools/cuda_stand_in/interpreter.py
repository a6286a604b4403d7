"""Runs Triton IR in numpy. An operation that it doesn't know is an error."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cuda_stand_in.ttir import Operation, Region

_erf = np.vectorize(math.erf, otypes=[float])

# By the operation's name without its dialect, or libdevice's name without its affixes.
_ELEMENTWISE: dict[str, Any] = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf", "mul_rn"), np.multiply),
    **dict.fromkeys(("divf", "precise_divf", "div_rn"), np.divide),
    **dict.fromkeys(("remsi", "remui", "remf", "fmod"), np.fmod),
    **dict.fromkeys(("divsi", "divui"), lambda a, b: (a - np.fmod(a, b)) // b),
    **dict.fromkeys(("maxsi", "maximumf"), np.maximum),
    **dict.fromkeys(("minsi", "minimumf"), np.minimum),
    **dict.fromkeys(("absi", "absf"), np.abs),
    **dict.fromkeys(("sqrt", "precise_sqrt"), np.sqrt),
    **dict.fromkeys(("extf", "truncf", "extsi", "extui", "trunci", "fp_to_fp"), lambda a: a),
    **dict.fromkeys(("sitofp", "uitofp", "fptosi", "fptoui"), lambda a: a),
    **{"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor},
    **{"shli": np.left_shift, "shrsi": np.right_shift, "shrui": np.right_shift},
    **{"negf": np.negative},
    **{"maxnumf": np.fmax, "minnumf": np.fmin, "select": np.where, "clampf": np.clip},
    **{"pow": np.power, "erf": _erf, "rsqrt": lambda a: 1 / np.sqrt(a), "nearbyint": np.rint},
    **{"fma": lambda a, b, c: np.float64(a) * b + c, "dot": lambda a, b, c: np.float32(a) @ b + c},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tanh", "floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "signbit")},
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_UNSIGNED = ("extui", "uitofp", "shrui", "divui", "remui")
_FLOAT8 = {"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2}
_ENDINGS = ("scf.yield", "tt.reduce.return", "tt.return")
_HINTS = ("llvm.intr.assume", "gpu.barrier", "ttg.barrier")


def dtype_of(element: str) -> np.dtype:
    """A bfloat16 or a float8 is held as a float32."""
    held = {"i1": "?", **dict.fromkeys(("bf16", *_FLOAT8), "f4")}
    special = held.get(element, "i8" if element[0] == "!" else None)
    return np.dtype(special or f"{element[0]}{int(element[1:]) // 8}")


def _rounded(value: Any, element: str) -> np.ndarray:
    value = np.asarray(value).astype(dtype_of(element), copy=False)
    if element in _FLOAT8:
        return _unpacked(_packed(value, element), element)
    if element != "bf16":
        return value
    bits = value.view("u4")
    nearest = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("f4")
    return np.where(np.isnan(value), value, nearest)


def _pointee(operation: Operation) -> str:
    return next(kind.element[8:-1] for kind in operation.types if kind.element[0] == "!")


def _stored_as(element: str) -> np.dtype:
    return np.dtype(
        "u2" if element == "bf16" else "u1" if element in _FLOAT8 else dtype_of(element)
    )


def _packed(values: np.ndarray, element: str) -> np.ndarray:
    """The values as they lie in memory."""
    if element in _FLOAT8:
        return torch.tensor(values, device="cpu").to(_FLOAT8[element]).view(torch.uint8).numpy()
    return values.view("u4") >> 16 if element == "bf16" else values


def _unpacked(cells: np.ndarray, element: str) -> np.ndarray:
    if element in _FLOAT8:
        return torch.tensor(cells, device="cpu").view(_FLOAT8[element]).float().numpy()
    return (cells.astype("u4") << 16).view("f4") if element == "bf16" else cells


def _unsigned(value: Any) -> np.ndarray:
    value = np.asarray(value)
    return value.view(f"u{value.itemsize}")


class Memory:
    """One device's memory. Any other address is an error, as it is on a GPU."""

    def __init__(self, start: int, contents: Any) -> None:
        self._start, self._contents = start, contents

    def read(self, addresses: np.ndarray, element: str) -> np.ndarray:
        cells, places = self._locate(addresses, element)
        return _unpacked(cells[places], element)

    def write(self, addresses: np.ndarray, values: np.ndarray, element: str) -> None:
        cells, places = self._locate(addresses, element)
        cells[places] = _packed(values, element)

    def _locate(self, addresses: np.ndarray, element: str) -> tuple[np.ndarray, np.ndarray]:
        cells = np.frombuffer(self._contents, _stored_as(element))
        if (addresses < self._start).any():
            raise IndexError("an address is not in this device's memory")
        return cells, (addresses - self._start) // cells.itemsize


class Program:
    """One instance of a kernel, at one place in its grid."""

    def __init__(self, memory: Memory, place: Sequence[int], grid: Sequence[int]) -> None:
        self._memory, self._place, self._grid = memory, place, grid
        self._values: dict[str, Any] = {}

    def run(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        self._values.update(zip(region.arguments, arguments, strict=True))
        for operation in region.operations:
            operands = [self._values[name] for name in operation.operands]
            if operation.name in _ENDINGS:
                return operands
            if operation.name not in _HINTS:
                result = self._evaluate(operation, operands)
                results = result if operation.regions else [result]
                self._values.update(zip(operation.results, results, strict=False))
        return []

    def _evaluate(self, operation: Operation, operands: list[Any]) -> Any:
        name, text = operation.name.partition(".")[2], operation.text
        shape, element = operation.types[-1] if operation.types else ((), "i1")
        match name:
            case "constant":
                return _constant(text, shape, element)
            case "get_program_id" | "get_num_programs":
                axes = self._place if name == "get_program_id" else self._grid
                return np.int32(axes["xyz".index(text.split()[0])])
            case "make_range":
                return np.arange(_number(text, "start"), _number(text, "end"), dtype="i4")
            case "splat" | "broadcast":
                return np.broadcast_to(operands[0], shape)
            case "expand_dims" | "reshape":
                return np.reshape(operands[0], shape)
            case "trans":
                return operands[0].transpose(
                    [*map(int, text.split("i32:")[1].split(">")[0].split(","))]
                )
            case "bitcast":
                return operands[0] if element[0] == "!" else operands[0].view(dtype_of(element))
            case "cmpi" | "cmpf":
                return _COMPARISONS[text.partition(",")[0][-2:]](*operands)
            case "addptr":
                return (
                    operands[0] + np.int64(operands[1]) * _stored_as(_pointee(operation)).itemsize
                )
            case "load":
                return self._load(_pointee(operation), *operands)
            case "store":
                return self._store(_pointee(operation), *operands)
            case "assert":
                assert np.all(operands[0]), f"assertion failed: {text}"
                return None
            case "if":
                chosen = operation.regions[0 if operands[0] else 1 :]
                return self.run(chosen[0]) if chosen else []
            case "for":
                start, stop, step, *carried = operands
                for index in np.arange(start, stop, step, dtype=start.dtype):
                    carried = self.run(operation.regions[0], [index, *carried])
                return carried
            case "reduce":
                return self._reduce(operation.regions[0], _number(text, "axis"), operands)
            case "extern_elementwise":
                symbol = re.search(r'symbol = "__nv_(\w+)"', text)[1].replace("fmul", "mul")
                name = next(n for n in (symbol, symbol[:-1], symbol[1:]) if n in _ELEMENTWISE)
        if name in _UNSIGNED:
            operands = [*map(_unsigned, operands)]
        return _rounded(_ELEMENTWISE[name](*operands), element)

    def _load(self, element: str, addresses: Any, mask: Any = True, other: Any = 0) -> np.ndarray:
        mask = np.broadcast_to(mask, addresses.shape)
        values = np.full(addresses.shape, other, dtype_of(element))
        values[mask] = self._memory.read(addresses[mask], element)
        return values

    def _store(self, element: str, addresses: Any, values: Any, mask: Any = True) -> None:
        mask = np.broadcast_to(mask, addresses.shape)
        self._memory.write(addresses[mask], values[mask], element)

    def _reduce(self, combine: Region, axis: int, parts: list[Any]) -> list[Any]:
        """Sizes are powers of two, so halves can be combined until one element is left."""
        while parts[0].shape[axis] > 1:
            firsts, seconds = zip(*(np.split(part, 2, axis) for part in parts), strict=True)
            parts = self.run(combine, [*firsts, *seconds])
        return [part.squeeze(axis) for part in parts]


def _number(text: str, attribute: str) -> int:
    return int(re.search(rf"{attribute} = (-?\d+)", text)[1])


def _constant(text: str, shape: tuple[int, ...], element: str) -> np.ndarray:
    word = text.split()[0].removeprefix("dense<").removesuffix(">")
    if word in ("true", "false"):
        value = word == "true"
    elif word.startswith("0x"):  # The bits of an infinity or a NaN.
        bits, dtype = int(word, 16) << (16 if element == "bf16" else 0), dtype_of(element)
        value = np.array(bits, f"u{dtype.itemsize}").view(dtype)
    else:
        value = int(word) if element[0] == "i" else float(word)
    return np.broadcast_to(_rounded(value, element), shape)
