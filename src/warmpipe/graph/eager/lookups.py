"""Finds the keys that running code looks up in dicts and sets.

A registry grows with whatever else a process loads. If a call only does `REGISTRY["gelu"]`, only
that entry decides whether its graph serves. Any other use, such as a loop, depends on all entries.
"""

import ast
import builtins
import functools
import inspect
import linecache
import types
from collections import defaultdict
from typing import Any, NamedTuple

from warmpipe.graph.fingerprint import bytecode, readings

_OWN_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)


class _Use(NamedTuple):
    """An expression that may be a container. `key` is set if the code only looks up that key."""

    container: ast.expr
    method: str = ""
    key: ast.expr | None = None


class Lookups:
    """The keys that one run looked up in each container."""

    def __init__(self) -> None:
        self._keys: dict[int, tuple[object, list[object]]] = {}
        self._whole: dict[int, object] = {}
        self.unclear: set[str] = set()
        """The names of values whose uses were not followed."""

    def can_follow(self, frame: types.FrameType) -> bool:
        """Whether a function that is starting names a dict or set, and its source is available."""
        code = frame.f_code
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        classes = (first if issubclass(type(first), type) else type(first)).__mro__  # type: ignore[union-attr]
        scopes = [frame.f_globals, *map(vars, classes)]
        named = (scope.get(name) for scope in scopes for name in code.co_names)
        return any(issubclass(type(each), dict | set) for each in (first, *named)) and (
            code in readings.as_written(str(frame.f_globals.get("__name__")))
        )

    def see_line(self, frame: types.FrameType) -> None:
        for use in _uses_by_line(frame.f_code.co_filename).get(frame.f_lineno, ()):
            try:
                container = _value(use.container, frame)
            except (AttributeError, LookupError):
                self.unclear.add(getattr(use.container, "attr", ""))
                continue
            if issubclass(type(container), dict | set):
                try:
                    self._note(container, use, frame)
                except (AttributeError, LookupError):
                    self._whole[id(container)] = container

    def keys_of(self, name: str, container: object) -> list[object] | None:
        """Returns the keys that were looked up, or `None` if more may have been read."""
        is_keyed = id(container) in self._keys and id(container) not in self._whole
        return self._keys[id(container)][1] if is_keyed and name not in self.unclear else None

    def _note(self, container: Any, use: _Use, frame: types.FrameType) -> None:
        if use.key is None:
            raise LookupError
        keys = self._keys.setdefault(id(container), (container, []))[1]
        # If a subclass overrides the method, that method's own lines show which key it uses.
        is_overridden = inspect.isfunction(getattr(type(container), use.method, None))
        if not is_overridden or isinstance(use.container, ast.Call):
            keys.append(_value(use.key, frame))


def identity_asked(frame: types.FrameType) -> str | None:
    """Returns "id" or "hash" if the next line may ask for that of a tensor, or of other data.

    The answer differs from call to call. That of a function, a class or a module does not.
    """
    code, line = frame.f_code, frame.f_lineno
    for name in {"id", "hash"}.intersection(code.co_names) - frame.f_globals.keys():
        if name not in bytecode.on_lines(code, {line}).globals:
            continue
        uses = _identified_by_line(code.co_filename).get((line, name), [None])
        try:
            if not all(each and callable(_value(each, frame)) for each in uses):
                return name
        except (AttributeError, LookupError):
            return name
    return None


@functools.lru_cache(maxsize=64)
def _identified_by_line(file: str) -> dict[tuple[int, str], list[ast.expr | None]]:
    """By line and name, the argument of each use of that name. It is `None` if that is no call."""
    nodes = [*ast.walk(ast.parse("".join(linecache.getlines(file))))]
    called = {node.func: node.args[0] for node in nodes if isinstance(node, ast.Call) and node.args}
    found = defaultdict(list)
    for node in nodes:
        if isinstance(node, ast.Name):
            found[node.lineno, node.id].append(called.get(node))
    return found


def _value(node: ast.expr, frame: types.FrameType) -> Any:
    """Evaluates a simple expression without running the model's code, or raises `LookupError`."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            scopes = frame.f_locals, frame.f_globals, vars(builtins)
            return next((scope for scope in scopes if name in scope), scopes[0])[name]
        case ast.Attribute(owner, "__class__") | ast.Call(ast.Name("type"), [owner]):
            return type(_value(owner, frame))
        case ast.Attribute(owner, name):
            found = inspect.getattr_static(_value(owner, frame), name)
            if not hasattr(type(found), "__get__"):
                return found
        case ast.Call(ast.Name("super"), []):
            return frame.f_locals[frame.f_code.co_varnames[0]]
        case ast.Call(ast.Name("str"), [inner]):
            if issubclass(type(value := _value(inner, frame)), type | str | int):
                return str(value)
    raise LookupError


@functools.lru_cache(maxsize=64)
def _uses_by_line(file: str) -> dict[int, list[_Use]]:
    nodes = [*ast.walk(ast.parse("".join(linecache.getlines(file))))]
    keyed = {use.container: use for use in map(_as_look_up, nodes) if use}
    # The hook sees a line before it runs, so a name that this line assigns has no value yet.
    assigned = {
        (node.lineno, node.id)
        for node in nodes
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    inside = {inner for node in nodes if isinstance(node, _OWN_SCOPES) for inner in ast.walk(node)}
    uses = defaultdict(list)
    for node in nodes:
        is_super = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super"
        if isinstance(node, ast.expr) and (is_super or isinstance(node, ast.Name | ast.Attribute)):
            use = keyed.get(node, _Use(node))
            names = [getattr(part, "id", "") for part in ast.walk(use.key or node)]
            if node in inside or any((node.lineno, name) in assigned for name in names):
                use = _Use(node)
            uses[node.lineno].append(use)
    return uses


def _as_look_up(node: ast.AST) -> _Use | None:
    match node:
        case ast.Subscript(container, key, ast.Load()):
            return _Use(container, "__getitem__", key)
        case ast.Call(ast.Attribute(container, "get" | "__getitem__" as method), [key, *_]):
            return _Use(container, method, key)
        case ast.Compare(key, [ast.In() | ast.NotIn()], [container]):
            return _Use(container, "__contains__", key)
    return None
