"""Random programs with loops, sorts and sizes from data. Each is one Python function, which NumPy can run too."""

import random
from types import SimpleNamespace

import numpy as np

import texpr as tx
from tests.support import normal


def _recur(step, state, extent):
    kept = []
    for t in range(extent):
        state, own = step(t, state)
        kept.append(own)
    return state, np.stack(kept)


def _top(x, count):
    order = np.argsort(-x, -1, stable=True)[..., :count]
    return np.take_along_axis(x, order, -1), order


def _scatter_add(target, values, places):
    np.add.at(target := target.copy(), (slice(None), places), values)
    return target


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ["tanh", "where", "sum", "max", "flip", "concatenate", "sort", "compress"]},
    **{"recur": _recur, "topk": _top, "constant": np.asarray, "cumsum": np.cumsum, "scatter_add": _scatter_add},
    **{"unique": np.unique, "size_from": lambda count, _=None: int(count), "arange": np.arange, "nonzero": np.nonzero},
    zeros=lambda shape: np.zeros(shape, np.float32),
    number=np.float32,
)
TEXPR = SimpleNamespace(
    **{name: getattr(tx, name) for name in ["tanh", "where", "sum", "max", "recur", "constant", "size_from"]},
    **{name: getattr(tx.ops, name) for name in ["flip", "concatenate", "sort", "compress", "topk", "zeros", "unique"]},
    **{"cumsum": tx.scan, "arange": tx.ops.arange, "nonzero": tx.ops.nonzero, "number": lambda t: tx.cast(t, "f32")},
    scatter_add=lambda target, values, places: tx.scatter(target, values, lambda b, d: (b, places[d]), "sum"),
)


class Flow:
    """`x` is `[L, B, D]`, `h` is `[B, D]` and `ids` is `[L, D]`, with values below D. D is fixed for even seeds."""

    def __init__(self, seed):
        self.seed, self.width = seed, random.Random(seed).choice([3, 16, 40, 70]) if seed % 2 == 0 else None
        width = self.width or "D"
        types = {"x": f"f32[L, B, {width}]", "h": f"f32[B, {width}]", "ids": f"i32[L, {width}]"}
        self.op = tx.op(**types)(lambda x, h, ids: self.run(TEXPR, x, h, ids))

    def inputs(self, rng):
        length, batch, width = rng.choice([1, 2, 5, 9]), rng.choice([1, 2, 7]), self.width or rng.choice([2, 5, 33, 67])
        ids = np.random.default_rng(rng.randrange(99)).integers(0, width, (length, width), np.int32)
        return normal(length, batch, width, seed=rng.randrange(99)), normal(batch, width), ids

    def run(self, m, x, h, ids):
        rng = random.Random(self.seed)
        results = []
        for _ in range(rng.choice([1, 1, 2])):
            last, every = self._loop(m, rng, x, h, ids)
            results += rng.choice([[last], [every], [every.transpose(1, 0, 2)], [last, m.sum(every, axis=0)]])
            x, h = rng.choice([(x, last), (every, h), (x * 2 + 1, h)])
        for _ in range(rng.choice([0, 1, 1, 2])):
            results.append(self._counted(m, rng, x, h, ids))
        return tuple(results)

    def _loop(self, m, rng, x, h, ids, depth=0):
        seed, count, outside = rng.random(), rng.choice([1, 1, 2, 3]), m.tanh(h * 0.5)
        length = x.shape[0]

        def step(t, states):
            own = random.Random(seed)
            pool = [*states, x[t], own.choice([x[length - 1 - t], x[t // 2], outside, m.tanh(x[t] * outside)])]
            for _ in range(own.randint(1, 5)):
                pool.append(self._value(m, own, pool, t, x, ids, depth))
            following = tuple(m.tanh(pool[-1]) if not n else own.choice(pool) * 0.5 for n in range(count))
            following = own.choice([following, following[::-1], (*following[:1], *states[:-1])])
            return following, own.choice([following[0], pool[-1], own.choice(pool)])

        starts = tuple(rng.choice([h, m.zeros(h.shape), x[0], outside]) for _ in range(count))
        last, every = m.recur(step, starts, length)
        return rng.choice(last), every

    def _value(self, m, rng, pool, t, x, ids, depth):
        a, b = rng.choice([pool[0], pool[-1], rng.choice(pool)]), rng.choice(pool)
        kinds = [
            lambda: a * m.tanh(b) + rng.choice(pool),
            lambda: a - b * 0.5,
            lambda: m.where(ids[t] % 2 == 0, a, b),
            lambda: a + m.number(t) * 0.125,
            lambda: a - m.max(b, axis=1, keepdims=True),
            lambda: a * m.tanh(m.sum(x[t], axis=1, keepdims=True)),
        ]
        if self.seed % 5 == 0:  # the elements of a row meet only in reductions, so a GPU's threads can share them
            return rng.choice([*kinds, lambda: a + m.sum(a * m.tanh(b), axis=1, keepdims=True) * 0.03])()
        kinds += [
            lambda: a + m.sum(a * m.tanh(b), axis=0) * 0.125,
            lambda: m.flip(a, 1) + b,
            lambda: m.concatenate([a[:, 1:], b[:, :1]], 1),
            lambda: a[:, ids[t]],
            lambda: m.tanh(m.cumsum(a, 1) * 0.125),
            lambda: m.scatter_add(a, b * 0.25, ids[t]),
            lambda: m.sum(a[:, :, None] * m.tanh(b)[:, None], axis=1) * 0.03,
            lambda: a + m.sum(x[: t + 1], axis=0) * 0.25,
        ]
        kinds += (
            [lambda: a @ m.constant(normal(self.width, self.width) / np.float32(self.width))] * 3 * bool(self.width)
        )
        kinds += [lambda: m.sort(a), lambda: self._loop(m, rng, x, a, ids, 1)[0]] * (not depth and rng.random() < 0.4)
        return rng.choice(kinds)()

    def _counted(self, m, rng, x, h, ids):
        """Only integers decide a size, so that rounding cannot change it."""
        is_chosen = ids[0] % 3 == rng.randrange(3)
        chosen = rng.choice(
            [
                lambda: m.compress(is_chosen, h, axis=1),
                lambda: h[:, m.nonzero(ids > rng.randrange(4))[1]],
                lambda: h[:, m.unique(ids)],
                lambda: h[:, : m.size_from(ids[0, 0], h.shape[1])],
                lambda: h[:, m.arange(m.size_from(ids[0, 0] * 3)) % 2],
                lambda: h[:, m.topk(ids[0], 2)[1]],
            ]
        )()
        return rng.choice(
            [
                lambda: chosen,
                lambda: m.tanh(chosen).T * 2,
                lambda: m.sum(chosen, axis=1),
                lambda: m.cumsum(m.flip(chosen, 1), 1),
                lambda: chosen.T @ h,
                lambda: m.sort(chosen),
                lambda: m.concatenate([chosen, h], 1),
                lambda: m.compress(m.arange(chosen.shape[1]) % 2 == 0, chosen, axis=1),
            ]
        )()
