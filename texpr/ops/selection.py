"""Operators whose results have a size that the data decides."""

import math
from typing import Any

from texpr.dsl import build, shapes, trace
from texpr.dsl import functions as fn
from texpr.dsl.data_sizes import data_size
from texpr.dsl.loops import counted_loop
from texpr.dsl.scalar import Scalar, apply, scalar, size
from texpr.dsl.shapes import Point
from texpr.dsl.tensor import Tensor, define, tensor
from texpr.errors import InvalidValue
from texpr.ir import index as ix
from texpr.ir.dtypes import BOOL, I32, I64
from texpr.ir.index import Index
from texpr.operator import op
from texpr.ops.movement import stack
from texpr.ops.sorting import argsort, choice, clamped, sort_key, taken
from texpr.ops.windows import over


def _packed(marks: Tensor, count: Index) -> Tensor:
    """Returns the positions of the first `count` marks along the last axis. Where there are fewer, the rest are 0."""
    ranks = build.scan(marks.astype(I64), -1)
    blank = define("positions", [*marks.dims[:-1], count], lambda _: scalar(0).astype(I64))
    return build.scatter_named(
        blank,
        [f"i{number}" for number in range(marks.ndim)],
        marks.dims,
        lambda *i: i[-1],
        lambda *i: (*i[:-1], clamped(ranks[i] - 1, count)),
        None,
        lambda *i: marks[i] & (scalar(count) > 0) & (ranks[i] <= count),
    )


def marked(marks: Tensor) -> Tensor:
    """Returns the positions of the true elements of a vector."""
    return _packed(marks, data_size(build.sum(marks), marks.dims[0]))


def coordinates(flat: Tensor, sizes: Point) -> list[Tensor]:
    """Returns, for each axis of a box, where some positions in the flattened box lie along it."""

    def along(axis: int) -> Tensor:
        def element(p: Point) -> Any:
            return (
                (flat.at(p) // ix.product(sizes[axis + 1 :]) % sizes[axis])
                if axis
                else flat.at(p) // ix.product(sizes[1:])
            )

        return define("coordinate", flat.dims, element)

    return list(map(along, range(len(sizes))))


@op
def nonzero(x: Tensor) -> Any:
    """For each axis, the positions along it of the elements that are not 0, in the order that they lie in."""
    x = tensor(x)
    if not x.ndim:
        raise InvalidValue("nonzero needs at least one axis")
    return tuple(coordinates(marked(x.astype(BOOL).reshape(-1)), x.dims))


def _along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    def element(p: Point) -> Scalar:
        return x.at([*p[:axis], size(positions.at([p[axis]]), "a position"), *p[axis + 1 :]])

    return define("chosen", [*x.dims[:axis], *positions.dims, *x.dims[axis + 1 :]], element)


@op
def compress(condition: Tensor, x: Tensor, axis: int | None = None) -> Any:
    """The entries of an axis, or of the flattened tensor, at which a vector of conditions holds."""
    condition, x = tensor(condition), tensor(x).reshape(-1) if axis is None else tensor(x)
    if condition.ndim != 1:
        raise InvalidValue(f"the condition {condition!r} must have one axis")
    return _along(x, marked(condition.astype(BOOL)), shapes.axis_number(axis or 0, x.ndim))


def _lexical_order(rows: Tensor) -> Tensor:
    """Returns the order of the rows of a matrix, by stable sorts from the last column to the first."""
    length, width = rows.dims
    if width is ix.ONE:
        return tensor(argsort(rows[:, 0]))

    def by_column(step: Index, state: list[Tensor]) -> list[Tensor]:
        column = define("column", [length], lambda p: rows.at([clamped(state[0].at(p), length), width - 1 - step]))
        return [taken(state[0], argsort(column), 0)]

    return counted_loop(by_column, [define("order", [length], lambda p: scalar(p[0]).astype(I64))], width)[0]


def distinct(x: Tensor, axis: int | None, is_sorted: bool = True) -> list[Tensor]:
    """Returns the distinct entries, where each first stands, which of them each entry is, and how often each occurs."""
    x = x.reshape(-1) if axis is None else x
    axis = shapes.axis_number(axis or 0, x.ndim)
    others, length = [other for other in range(x.ndim) if other != axis], x.dims[axis]
    rows = x.transpose([axis, *others]).reshape(length, ix.product(x.dims[other] for other in others))
    order = _lexical_order(rows)

    def key(place: Index, column: Point) -> Scalar:
        return sort_key(rows.at([clamped(order.at([place]), length), *column]))

    def is_new(p: Point) -> Any:
        before = ix.maximum(p[0] - 1, 0)
        return apply("eq", p[0], 0) | (over("sum", rows.dims[1:], lambda k: key(p[0], k) != key(before, k)) > 0)

    starts = marked(marks := define("is_new", [length], is_new))
    (count,) = starts.dims

    def occurrences(p: Point) -> Scalar:
        return apply("branch", apply("lt", p[0] + 1, count), starts.at([p[0] + 1]), length) - starts.at(p)  # type: ignore[no-any-return]

    firsts, counts = _along(order, starts, 0), define("counts", [count], occurrences)
    inverse = build.scatter(order, build.scan(marks, 0) - 1, lambda i: order[i])
    if not is_sorted:
        by_place = argsort(firsts)
        firsts, counts, inverse = firsts[by_place], counts[by_place], argsort(by_place)[inverse]
    return [_along(x, firsts, axis), firsts, inverse, counts]


@op
def unique(
    x: Tensor, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, axis: Any = None
) -> Any:
    """NumPy's unique. All NaNs count as one value."""
    values, firsts, inverse, counts = distinct(tensor(x), axis)
    inverse = inverse.reshape(tensor(x).dims) if axis is None else inverse
    extras = [y for y, wanted in ((firsts, return_index), (inverse, return_inverse), (counts, return_counts)) if wanted]
    return (values, *extras) if extras else values


def suppressed(corners: Tensor, scores: Tensor, overlap: Any, most: Any = None, least: Any = None) -> Tensor:
    """Returns the batch, class and box of each box that survives. Each class of each batch is judged by itself.

    `corners` is `[batch, boxes, 4]`, with two opposite corners, and `scores` is `[batch, classes, boxes]`. Boxes whose
    score is not above `least` are dropped first, and at most `most` of a class survive.
    """
    if corners.ndim != 3 or scores.ndim != 3:
        raise InvalidValue(f"{corners!r} and {scores!r} must each have three axes")
    for mine, theirs in zip(corners.dims, (scores.dims[0], scores.dims[2], ix.index(4))):
        trace.require_equal(mine, theirs, f"{corners!r} does not hold the boxes of {scores!r}")
    batch, classes, boxes = scores.dims
    places = define("places", scores.dims, lambda p: scalar(p[2]).astype(I64))
    totals: Any = scalar(boxes)
    if least is not None:
        totals = build.sum(is_high := scores > least, -1)
        places = _packed(is_high, data_size(fn.maximum(build.max(totals), 0), boxes, "candidates"))
    shape, width = places.dims, places.dims[2]
    is_real = define("is_real", shape, lambda p: scalar(p[2])) < (totals if least is None else totals[..., None])
    order = argsort(fn.where(is_real, taken(scores, places, 2), -math.inf), descending=True)
    places = taken(places, order, 2)

    def edge(side: int, pick: str) -> Tensor:
        def element(p: Point) -> Scalar:
            box = clamped(places.at(p), boxes)
            return apply(pick, *(corners.at([p[0], box, ix.index(side + offset)]) for offset in (0, 2)))

        return define("edge", shape, element)

    edges = [edge(side, pick) for pick in ("min", "max") for side in (0, 1)]
    area = (edges[2] - edges[0]) * (edges[3] - edges[1])

    def choose(_: Index, state: list[Tensor]) -> list[Any]:
        def first(p: Point) -> Scalar:
            def term(k: Point) -> Any:
                return choice(state[0].at([*p, *k]), scalar(k[0]).astype(I32), scalar(I32.highest).astype(I32))

            return over("min", [width], term)

        best = define("best", shape[:2], first)

        def survives(p: Point) -> Any:
            at = [*p[:2], clamped(best.at(p[:2]), width)]
            sides = (
                fn.maximum(fn.minimum(high.at(p), high.at(at)) - fn.maximum(low.at(p), low.at(at)), 0)
                for low, high in zip(edges[:2], edges[2:])
            )
            shared = next(sides) * next(sides)
            is_hidden = (shared > 0) & (shared / (area.at(p) + area.at(at) - shared) > overlap)
            return state[0].at(p) & (best.at(p[:2]) != scalar(p[2]).astype(I32)) & ~is_hidden

        return [define("alive", shape, survives), best]

    steps = width if most is None else ix.minimum(width, most, trace.current().facts)
    chosen = counted_loop(choose, [is_real], steps, "round")[1].transpose(1, 2, 0)
    found = marked((chosen < I32.highest).reshape(-1))
    image, kind, turn = coordinates(found, [batch, classes, steps])

    def box(p: Point) -> Scalar:
        at = [size(x.at(p), "a position") for x in (image, kind, turn)]
        return places.at([*at[:2], size(chosen.at(at), "a position")])

    return tensor(stack([image, kind, define("box", found.dims, box)], 1))


@op
def nms(boxes: Tensor, scores: Tensor, iou_threshold: Any, max_outputs: Any = None, score_threshold: Any = None) -> Any:
    """The positions of the boxes that non-maximum suppression keeps, best first. A box is two opposite corners."""
    most = None if max_outputs is None else shapes.extent_of(max_outputs, "max_outputs")
    return suppressed(tensor(boxes)[None], tensor(scores)[None, None], scalar(iou_threshold), most, score_threshold)[
        :, 2
    ]
