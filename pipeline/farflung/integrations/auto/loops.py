"""Reading a script's loops from its source, to learn when its training will end, and what ends it.

Nothing of the script is run: a bound is worked out only if it is made of names, numbers and arithmetic.
"""

import ast
import inspect
import linecache
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

_PASSING_ON = ("enumerate", "iter", "tqdm", "track")
"""These give all of their first argument's items."""
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_Loop = ast.For | ast.While


@dataclass(frozen=True)
class Site:
    code: CodeType
    line: int


@dataclass
class Pass:
    """One iterator of a DataLoader."""

    loader: Any
    batches: int = 0
    site: Site | None = None
    """Where the script took its first batch."""
    source: Iterator[Any] | None = None
    """In place of the loader's own batches."""


def script_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the inside out, without PyTorch's, Farflung's, and those of the generators that hand batches on."""
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "farflung") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            yield frame
        frame = frame.f_back


def site_of(frame: FrameType) -> Site:
    frame = next(script_frames(frame), frame)
    return Site(frame.f_code, frame.f_lineno)


def names_join(frame: FrameType) -> bool:
    """Whether code that is running has imported Farflung, and would call its `join`."""
    for caller in script_frames(frame):
        for value in (*caller.f_globals.values(), *caller.f_locals.values()):
            if type(value) is ModuleType and value.__name__ == "farflung" and _calls_join(caller.f_code.co_filename):
                return True
            if inspect.isfunction(value) and (value.__module__, value.__name__) == ("farflung.learner.join", "join"):
                return True
    return False


def _calls_join(filename: str) -> bool:
    source = "".join(linecache.getlines(filename))
    return not source or "farflung.join" in source or "import farflung as" in source


@dataclass(frozen=True)
class Counter:
    """A loop `for name in range(...)`. It counts from the 0 or 1 with which it would begin, had it not been resumed."""

    frame: FrameType
    name: str
    first: int
    total: int

    @property
    def done(self) -> int:
        """The turns before the present one."""
        value = self.frame.f_locals.get(self.name)
        return value - self.first if type(value) is int else 0


@dataclass(frozen=True)
class Shape:
    """The loops around a step."""

    over_loader: bool = False
    """Whether the innermost takes a batch of the DataLoader in each turn."""
    epochs: int | None = None
    """If nothing but the end of so many passes ends the training."""
    counter: Counter | None = None
    """Of those epochs; or else of the steps, if one loop counts them all."""


def _enclosing(frame: FrameType) -> list[_Loop] | None:
    """The loops of a frame's own function that it is in, from the inside out. None without its source."""
    try:
        node: ast.AST | None = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)) or "?")
    except SyntaxError:
        return [] if frame.f_code.co_filename.startswith("<frozen") else None
    found: list[_Loop] = []
    while node is not None:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            found.clear()
        elif isinstance(node, _Loop):
            found.append(node)
        children: Iterator[Any] = ast.iter_child_nodes(node)
        node = next((n for n in children if getattr(n, "lineno", 1 << 30) <= frame.f_lineno <= n.end_lineno), None)
    return found[::-1]


def _call_name(node: ast.expr) -> str:
    return getattr(node.func, "id", getattr(node.func, "attr", "?")) if isinstance(node, ast.Call) else ""


def _iterated(loop: ast.For) -> ast.expr:
    node = loop.iter
    while isinstance(node, ast.Call) and _call_name(node) in _PASSING_ON and node.args:
        node = node.args[0]
    return node


def _value(node: ast.expr, frame: FrameType) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return frame.f_locals[name] if name in frame.f_locals else frame.f_globals[name]
        case ast.Attribute(owner, name):
            return getattr(_value(owner, frame), name)
        case ast.Subscript(owner, key):
            return _value(owner, frame)[_value(key, frame)]
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_value(left, frame), _value(right, frame))
        case ast.Call(ast.Name("int"), [inner]):
            return int(_value(inner, frame))
        case ast.Call(ast.Attribute(ast.Attribute(ast.Name("os"), "environ"), "get"), [*arguments]):
            return _value(node.func, frame)(*(_value(one, frame) for one in arguments))
    raise LookupError


def _counter(frame: FrameType, loop: _Loop) -> Counter | None:
    call = _iterated(loop) if isinstance(loop, ast.For) else None
    if not (isinstance(call, ast.Call) and _call_name(call) in ("range", "trange") and len(call.args) in (1, 2)):
        return None
    assert isinstance(loop, ast.For)
    *start, stop = call.args
    counts_from_one = isinstance(stop, ast.BinOp) and getattr(stop.right, "value", None) == 1
    try:
        first = (
            _value(start[0], frame) if start and isinstance(start[0], ast.Constant) else len(start) * counts_from_one
        )
        total = operator.index(_value(stop, frame)) - first
    except (LookupError, AttributeError, TypeError, ValueError):
        return None
    return Counter(frame, loop.target.id, first, total) if isinstance(loop.target, ast.Name) and total > 0 else None


def _goes_through_optimizers(loop: _Loop, frame: FrameType) -> bool:
    names = (
        [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)] if isinstance(loop, ast.For) else []
    )
    return any(hasattr(frame.f_locals.get(name), "param_groups") for name in names)


def _can_be_left(loop: _Loop) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))


def _sets_the_rate(node: ast.AST, frame: FrameType, depth: int = 2) -> bool:
    """Whether it writes a group's "lr", by itself or in a function that it names."""
    for part in ast.walk(node):
        match part:
            case ast.Subscript(slice=ast.Constant("lr"), ctx=ast.Store()):
                return True
            case ast.Call(ast.Name(name)) if depth and inspect.isfunction(frame.f_globals.get(name)):
                with suppress(OSError, SyntaxError):
                    if _sets_the_rate(ast.parse(inspect.getsource(frame.f_globals[name])), frame, depth - 1):
                        return True
    return False


def read_shape(frame: FrameType, batches_from: Site | None) -> Shape:
    around: list[tuple[FrameType, _Loop]] = []
    for caller in script_frames(frame):
        loops = _enclosing(caller)
        if loops is None:
            return Shape()
        around += [(caller, loop) for loop in loops if not _goes_through_optimizers(loop, caller)]
    if not around:
        return Shape()
    (inner_frame, inner), *outer = around
    over_loader = (
        isinstance(inner, ast.For)
        and batches_from is not None
        and batches_from.code is inner_frame.f_code
        and inner.lineno <= batches_from.line < inner.body[0].lineno
    )
    if not over_loader:
        return Shape(counter=None if outer else _counter(inner_frame, inner))
    assert isinstance(inner, ast.For)
    counter = _counter(*outer[0]) if len(outer) == 1 else None
    if (
        _call_name(_iterated(inner))
        or _can_be_left(inner)
        or _sets_the_rate(inner, inner_frame)
        or (outer and not counter)
    ):
        return Shape(over_loader)
    return Shape(over_loader, counter.total if counter else 1, counter)
