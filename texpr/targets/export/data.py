"""An exported folder's binary files: the weights, and samples of inputs with the reference's outputs."""

import contextlib
import itertools
import random
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from texpr.checks.samples import Oracle, Sample, samples
from texpr.checks.sizes import Dims, affordable_dims
from texpr.checks.weakness import weaknesses
from texpr.errors import InvalidValue, OutOfRange
from texpr.graph.precision import Rules
from texpr.ir.dtypes import Array
from texpr.ir.program import Program

WEIGHTS_MAGIC, WEIGHTS_VERSION = "TXWEIGHT", 1
SAMPLES_MAGIC, SAMPLES_VERSION = "TXSAMPLE", 2

Pieces = list[bytes | memoryview]

_SIZES = ((37, 131, 67, 19), (5, 3, 7, 2), (1,))  # a sample's dims take these in turn
_MOST_WORK = 1 << 23  # which keeps the file small, and the simulator to seconds


def _header(magic: str, version: int, program_id: int, count: int) -> bytes:
    return struct.pack("<8sQQQ", magic.encode(), version, program_id, count)


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def weights_file(program_id: int, weights: Sequence[Array]) -> Pieces:
    size = sum(weight.nbytes for weight in weights)
    return [_header(WEIGHTS_MAGIC, WEIGHTS_VERSION, program_id, size), *map(_raw, weights)]


def _sample_dims(program: Program) -> Iterator[Dims]:
    seen = []
    for sizes in _SIZES:
        wanted = dict(zip(program.dims, itertools.cycle(sizes)))
        with contextlib.suppress(InvalidValue):
            if (dims := affordable_dims(program, {}, wanted, _MOST_WORK, random.Random(0))) not in seen:
                seen.append(dims)
                yield dims


def check_for(program: Program, precision: Rules, stores_narrow: bool = False) -> tuple[list[Sample], list[str]]:
    """The samples, and the reasons why they make a weak check, if they do."""
    oracle, found = Oracle(program, precision, stores_narrow=stores_narrow), []
    with contextlib.suppress(OutOfRange, InvalidValue):  # the folder is of use without samples
        found = samples(oracle, _sample_dims(program), {}, _MOST_WORK)
    return found, weaknesses(oracle, found) if found else []


def samples_file(program_id: int, program: Program, found: Sequence[Sample]) -> Pieces:
    """Each sample is the dims, the inputs, and for each output its shape, its allowed errors and its value."""
    arrays: list[Array] = []
    for sample in found:
        arrays.append(np.array([sample.dims[var] for var in program.dims], np.int64))
        arrays += [sample.inputs[stage.name] for stage in program.inputs]
        for name, value in sample.expected.items():
            allowed = sample.allowed[name] if program.outputs[name].dtype.is_float else np.zeros(0)
            arrays += [np.array(value.shape, np.int64), allowed, value]
    pieces: Pieces = [_header(SAMPLES_MAGIC, SAMPLES_VERSION, program_id, len(found))]
    return pieces + [piece for array in arrays for piece in (struct.pack("<Q", array.nbytes), _raw(array))]
