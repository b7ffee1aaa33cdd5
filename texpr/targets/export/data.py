"""An exported folder's binary files: the weights, and samples of inputs with the reference's outputs."""

import contextlib
import itertools
import random
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from texpr.errors import InvalidValue, OutOfRange
from texpr.ir import index as ix
from texpr.ir import reference
from texpr.ir.dtypes import Array
from texpr.ir.program import Program
from texpr.runtime.samples import Dims, complete_dims, random_inputs

VERSION = 1
WEIGHTS_MAGIC, SAMPLES_MAGIC = "TXWEIGHT", "TXSAMPLE"

Pieces = list[bytes | memoryview]

_SIZES = ((37, 131, 67, 19), (5, 3, 7, 2), (1,))  # a sample's dims take these in turn
_MOST_SAMPLES = 2
_MOST_ELEMENTS = 1 << 19  # in all stages whose size follows the dims, so that the simulator takes seconds


def _header(magic: str, program_id: int, count: int) -> bytes:
    return struct.pack("<8sQQQ", magic.encode(), VERSION, program_id, count)


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def weights_file(program_id: int, weights: Sequence[Array]) -> Pieces:
    return [_header(WEIGHTS_MAGIC, program_id, sum(weight.nbytes for weight in weights)), *map(_raw, weights)]


def _sample_dims(program: Program) -> Iterator[Dims]:
    counts = [ix.product(stage.shape) for stage in (*program.inputs, *program.stages)]
    elements, seen = ix.total(count for count in counts if count.const is None), []
    for sizes in _SIZES:
        wanted = dict(zip(program.dims, itertools.cycle(sizes)))
        while ix.evaluate(elements, wanted) > _MOST_ELEMENTS and max(wanted.values()) > 3:
            largest = max(wanted, key=wanted.__getitem__)
            wanted[largest] = wanted[largest] // 4 * 2 + 1
        with contextlib.suppress(InvalidValue):
            if (dims := complete_dims(program, {}, wanted, random.Random(0))) not in seen:
                seen.append(dims)
                yield dims


def _samples(program: Program) -> Iterator[list[Array]]:
    """For each: the dims, the inputs, and each output's shape and value."""
    for dims in _sample_dims(program):

        def run(inputs: dict[str, Any]) -> dict[str, Array]:
            return reference.run(program, [inputs[stage.name] for stage in program.inputs], dims)

        try:
            inputs, outputs = random_inputs(program, dims, {}, run)
        except OutOfRange:
            continue
        arrays = [np.array([dims[var] for var in program.dims], np.int64), *(inputs[s.name] for s in program.inputs)]
        yield arrays + [array for value in outputs.values() for array in (np.array(value.shape, np.int64), value)]


def samples(program: Program) -> list[list[Array]]:
    return list(itertools.islice(_samples(program), _MOST_SAMPLES))


def samples_file(program_id: int, samples: Sequence[Sequence[Array]]) -> Pieces:
    pieces: Pieces = [_header(SAMPLES_MAGIC, program_id, len(samples))]
    for array in itertools.chain(*samples):
        pieces += [struct.pack("<Q", array.nbytes), _raw(array)]
    return pieces
