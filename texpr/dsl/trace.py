"""What is collected while an op's function runs on symbolic tensors: guards, and where they arose."""

import contextlib
import dis
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from texpr.dsl.hints import hint_for
from texpr.errors import InvalidType, InvalidValue, NoSuchAttribute, OutOfRange, TexprError
from texpr.ir import expr as ex
from texpr.ir import index as ix
from texpr.ir.expr import Const, Expr
from texpr.ir.index import Call, Facts, Index, Var
from texpr.ir.program import Collective, DataSize, Guard
from texpr.ir.text import Names, show

_DSL = str(Path(__file__).parent)
_MISTAKES: dict[type, type[TexprError]] = {
    TypeError: InvalidType,
    IndexError: OutOfRange,
    AttributeError: NoSuchAttribute,
    **dict.fromkeys((ValueError, ZeroDivisionError, OverflowError, RecursionError), InvalidValue),
}
_DIM_HINT = (
    ". A symbolic dim has no value until the op runs: use tx.sqrt, tx.minimum, tx.where or tx.require on it, "
    "or fix it with dims="
)


@dataclass
class Trace:
    op: str
    guards: dict[Expr, Guard] = field(default_factory=dict)
    facts: Facts = ()
    may_be_one: set[Var] = field(default_factory=set)  # declared dims, which broadcast at run time
    has_open_signs: bool = False  # whether only the run knows which end some slice's bound counts from
    fixes_signs: bool = False  # whether guards settle those signs
    doubts: int = 0  # how often `==` said False of sizes that may be equal, after such a slice
    collective: Collective | None = None  # the last so far
    place: str | None = None  # set by front ends whose source is not Python
    stage_name: str | None = None  # what those front ends call the stages being made
    dim_names: Names = field(default_factory=Names)  # those that are taken. The steps of its loops share this
    own_dims: set[Var] = field(default_factory=set)  # the steps and the sizes from data, which no input gives
    sizes: list[DataSize] = field(default_factory=list)
    is_step: bool = False  # whether this traces the step of a loop
    steps: tuple[Var, ...] = ()  # those of the loops around it
    made: dict[Hashable, Any] = field(default_factory=dict)  # see `remembered`
    is_differentiated: bool = False  # see `differentiating`


_active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def active() -> bool:
    return _active.get() is not None


def current() -> Trace:
    return _active.get() or Trace("")


@contextlib.contextmanager
def tracing(op: str, state: Trace | None = None) -> Iterator[Trace]:
    """Runs the body as the definition of `op`, and says in its errors where the mistake is."""
    trace = state or Trace(op)
    token = _active.set(trace)
    try:
        yield trace
    except Exception as error:
        place, step, in_sympy = None, error.__traceback__, False
        while step is not None:
            if is_users(step.tb_frame):
                place = f"{step.tb_frame.f_code.co_filename}:{step.tb_lineno}"
            in_sympy |= _library(step.tb_frame) == "sympy"
            step = step.tb_next
        where = f"op {op} ({trace.place or place or _full_location()})"
        if isinstance(error, TexprError):
            error.args = (f"{where}: {error}",)
        elif type(error) in _MISTAKES and (place or trace.place):
            # Python's own complaint about the user's line.
            is_dim = in_sympy or any(f"'{kind}'" in str(error) for kind in ("Symbol", "Add", "Mul", "floor"))
            hint = _DIM_HINT if is_dim else ". Ops or formulas nest too deeply" * (type(error) is RecursionError)
            raise _MISTAKES[type(error)](f"{where}: {str(error).strip()}{hint or hint_for(error)}") from error
        elif isinstance(error, NameError) and (hint := hint_for(error)):
            error.args = (f"{where}: {error}{hint}",)
        raise
    finally:
        _active.reset(token)


@contextlib.contextmanager
def stepping(facts: Facts = (), steps: tuple[Var, ...] = ()) -> Iterator[Trace]:
    """Runs the body as the step of a loop, which has guards and sizes of its own, and in which more facts hold."""
    outer = current()
    inner = replace(outer, guards={}, facts=outer.facts + facts, sizes=[], is_step=True)
    inner.steps, inner.made = outer.steps + steps, dict(outer.made)
    token = _active.set(inner)
    try:
        yield inner
    except Exception:
        outer.place = inner.place
        raise
    finally:
        _active.reset(token)
        outer.has_open_signs, outer.doubts = inner.has_open_signs, inner.doubts


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Runs the body as a formula whose gradient is wanted.

    Spellings that have the same values can have different gradients at a tie. The library then takes the one that has
    torch's, even where another would be faster.
    """
    trace = current()
    outer, trace.is_differentiated = trace.is_differentiated, True
    try:
        yield
    finally:
        trace.is_differentiated = outer


def remembered(key: Hashable, make: Callable[[], Any]) -> Any:
    """Returns what `make` gave for this key earlier in the op, or in the steps around this one, or else calls it."""
    made = current().made
    if key not in made:
        made[key] = make()
    return made[key]


def new_dim(name: str) -> Var:
    """Returns a dim that no input gives, with a name that no other dim of the op has."""
    trace = current()
    trace.own_dims.add(dim := ix.dim(trace.dim_names.fresh(name)))
    return dim


@contextlib.contextmanager
def at(place: str, stage_name: str | None) -> Iterator[None]:
    """Names the source of the stages and guards that the body makes. An error leaves it in force."""
    trace = current()
    outer = trace.place, trace.stage_name
    trace.place, trace.stage_name = place, stage_name
    yield
    trace.place, trace.stage_name = outer


def _library(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    return _library(frame) not in ("texpr", "sympy", "numpy", "contextlib", "functools")


def location() -> str:
    """Returns the user's file and line, without the folder: guards and faults keep it, and so do saved files."""
    place = _full_location()
    is_path = current().place is None or os.path.isabs(place) or place.startswith(os.pardir)  # and not an ONNX node
    return os.path.basename(place) if is_path else place


def _full_location() -> str:
    if (place := current().place) is not None:
        return place
    frame = sys._getframe()
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@functools.lru_cache(maxsize=256)
def _assignments(code: CodeType) -> dict[int, str]:
    """For each bytecode offset whose result goes straight into a variable, that variable."""
    found = {}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        if step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL")):
            name = step.argval if isinstance(step.argval, str) else step.argval[0]
            found.update(dict.fromkeys(range(before.offset, step.offset), name))
    return found


def stage_name(fallback: str) -> str:
    """The variable that the caller is about to assign, or else `fallback`."""
    if (name := current().stage_name) is not None:
        return name
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_DSL):
        frame = frame.f_back
    return _assignments(frame.f_code).get(frame.f_lasti, fallback)


def require(condition: Expr, reason: str, error: type[TexprError] = InvalidValue) -> None:
    """Refuses the op now if `condition` cannot hold; otherwise checks it at each call, unless it must hold."""
    _add_guard(condition, reason, error, lambda simple: f"{show(simple)} must hold ({location()}: {reason})")


def restate(guard: Guard) -> None:
    """Requires what a guard of another program does, with that guard's message."""
    _add_guard(guard.condition, guard.reason, guard.error, lambda _: guard.reason)


def _add_guard(condition: Expr, reason: str, error: type[TexprError], message: Callable[[Expr], str]) -> None:
    trace = current()
    simplified = ex.Rewriter(facts=trace.facts).expr
    condition = simplified(condition)
    if isinstance(condition, Const):
        if not condition.value:
            raise error(reason)
    elif condition not in trace.guards and condition not in map(simplified, filter(_is_short, trace.guards)):
        trace.guards[condition] = Guard(condition, message(condition), error)
        trace.facts += ex.facts_of(condition)


def _is_short(condition: Expr) -> bool:
    """Simplifying a longer guard again, each time that another is added, would take most of a compile."""
    return sum(x.bulk for node in ex.walk(condition) for x in node.indices()) <= 8


def require_equal(a: Index, b: Index, reason: str) -> Index:
    """Requires two sizes to agree, and returns the simpler one."""
    if a is b:
        return a
    a, b = sorted((a, b), key=lambda x: (len(list(x.calls())), len(x.free), len(x.terms)))
    clamp = b.atom
    if isinstance(clamp, Call) and clamp.op == "min" and a in (clamp.a, clamp.b):
        require(ex.compare("le", a, clamp.b if a is clamp.a else clamp.a), reason)
    else:
        require(ex.compare("eq", b, a), reason)
    return a


def proves(x: Index) -> bool:
    """Whether the guards so far show that `x >= 0`."""
    return ix.nonneg(x, current().facts)
