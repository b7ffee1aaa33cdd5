"""The driver calls that run a program: the checks of a steady call, the copies, the launches and the fault word.

The structures are those of cuda.h on a little-endian host. A kernel's parameter of 32 bits is the low half of its word.
"""

import enum
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from texpr.targets.cuda.commands import (
    FIRST_FREE,
    Argument,
    Commands,
    Operand,
    Script,
    address_of,
    finished,
    if_different,
    if_set,
    pair,
    until_equal,
)
from texpr.targets.cuda.flat_host import Address, FlatHost, FlatStep, GridLaunch, MapArgument, Number, Repetition
from texpr.targets.cuda.machine import VECTOR_BYTES

DECLINED = -1  # the status of a steady call that must go the general way. Nothing has been queued then
MAP_BYTES = 128  # of a tensor map, which is aligned to as many

# The words of a table. A call sets these, and then the addresses of its arrays, which start at GIVEN.
STREAM, GRAPH, CLEARS, CHECKS, GIVEN = range(FIRST_FREE, FIRST_FREE + 5)
# These lie before the table's start, and are set when it is made: the workspace's memory, which begins with the fault
# word; the arena; the mirror on the host of that memory's beginning, and its bytes; and the room for tensor maps.
MEMORY, ARENA, MIRROR, MIRROR_BYTES, MAPS = range(-5, 0)
CONTEXT, CAPTURE, FAULT = range(-8, -5)  # the driver writes these
WORDS_BEFORE = 8

_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # the unsigned CUtensorMapDataType of each size
_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_TO_128, _FILL_WITH_ZEROS = 0, 3, 2, 0
_DEPENDENT_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_ATTRIBUTE_WORDS = 9  # of a CUlaunchAttribute: its id, and then its value


class Way(enum.StrEnum):
    """How an array reaches the kernels. In every way but the first, they use a slot in the workspace."""

    DIRECT = "d"
    COPIED = "c"  # it is contiguous and on the GPU, and the script copies it
    MIRRORED = "m"  # it is a small input on the host. One copy uploads all of these
    APART = "a"  # the launcher fills or reads its slot


class Resident(NamedTuple):
    """What a program has on one GPU."""

    context: int
    functions: Mapping[str, int]
    weights: Sequence[int]
    dependent: Collection[str]  # the kernels that may start before the one before them has ended


class Arrays(NamedTuple):
    """What is known of a program's inputs and results."""

    is_read: Sequence[bool]
    is_written: Sequence[bool]
    bytes: Sequence[Number]


class Scripts:
    """The scripts for the calls whose arrays take the same ways, at any sizes and on any stream.

    After the given addresses, their table has those of the slots, the flat host program's numbers, and the address
    that each tensor map was last encoded for.
    """

    def __init__(self, host: FlatHost, resident: Resident, arrays: Arrays, ways: str, can_fault: bool) -> None:
        self._resident, self._arrays, self._ways = resident, arrays, ways
        commands = Commands()
        self._call, self.run = commands.call, commands.run
        self.is_given = [way in (Way.DIRECT, Way.COPIED) for way in ways]  # whether a call passes its address
        self.is_direct = [way == Way.DIRECT for way in itertools.compress(ways, self.is_given)]
        self._given = dict(zip(itertools.compress(itertools.count(), self.is_given), itertools.count(GIVEN)))
        self.slots = GIVEN + len(self._given)
        self.numbers = self.slots + len(ways)
        self._encoded = self.numbers + host.count
        self._maps: dict[MapArgument, int] = {}

        steps = list(map(self._step, host.steps))
        kernels = list(itertools.chain.from_iterable(steps))
        before, after = self._before(can_fault), self._after(can_fault)
        replay = self._call("cuGraphLaunch", Operand(GRAPH), Operand(STREAM))
        self.steps = list(map(finished, steps))
        self.before, self.kernels, self.after = finished(self._context() + before), finished(kernels), finished(after)
        self.steady = finished(self._context() + self._checks() + before + if_set(GRAPH, replay, kernels) + after)
        self.words, self.maps, self.row_words = self._encoded + len(self._maps), len(self._maps), commands.row_words

    def operand(self, argument: Address | Number) -> Operand:
        if not isinstance(argument, Address):
            return Operand(self.numbers + argument)
        offset, weights = self.numbers + argument.offset, self._resident.weights
        if (number := argument.buffer) < len(self._ways):
            return Operand(self._given[number] if self._ways[number] == Way.DIRECT else self.slots + number, offset)
        if (number := number - len(self._ways)) < len(weights):
            return Operand(offset, constant=weights[number])
        return Operand(ARENA if number == len(weights) else MEMORY, offset)

    def _context(self) -> Script:
        """A thread that has not used CUDA yet has no context, and the driver's API does not give it one."""
        bind = self._call("cuCtxSetCurrent", self._resident.context)
        return self._call("cuCtxGetCurrent", address_of(CONTEXT)) + if_set(CONTEXT, [], bind)

    def _checks(self) -> Script:
        """Declines if the stream is capturing, or if the arrays lie where the kernels cannot use them."""
        ask = self._call("cuStreamIsCapturing", Operand(STREAM), address_of(CAPTURE))
        script = if_set(STREAM, ask + if_set(CAPTURE, self._call("texpr.stop", DECLINED)))
        is_written, table = self._arrays.is_written, list[Argument]()
        for number in sorted(self._given, key=lambda number: not is_written[number]):
            mask = VECTOR_BYTES - 1 if self._ways[number] == Way.DIRECT else 0
            table += [Operand(self._given[number]), self.operand(self._arrays.bytes[number]), mask]
        written = sum(is_written[number] for number in self._given)
        return script + self._call("texpr.check_arrays", DECLINED, len(self._given), written, table)

    def _copies(self, chosen: Sequence[bool], inward: bool) -> Script:
        script = []
        for number, way in enumerate(self._ways):
            if way == Way.COPIED and chosen[number]:
                slot, given = Operand(self.slots + number), Operand(self._given[number])
                target, source = (slot, given) if inward else (given, slot)
                size = self.operand(self._arrays.bytes[number])
                script += self._call("cuMemcpyDtoDAsync_v2", target, source, size, Operand(STREAM))
        return script

    def _before(self, can_fault: bool) -> Script:
        script, memory, stream = self._copies(self._arrays.is_read, inward=True), Operand(MEMORY), Operand(STREAM)
        if Way.MIRRORED in self._ways:  # the mirror starts with a fault word of 0
            return script + self._call("cuMemcpyHtoDAsync_v2", memory, Operand(MIRROR), Operand(MIRROR_BYTES), stream)
        return script + if_set(CLEARS, self._call("cuMemsetD32Async", memory, 0, 1, stream)) if can_fault else script

    def _after(self, can_fault: bool) -> Script:
        script, stream = self._copies(self._arrays.is_written, inward=False), Operand(STREAM)
        fetch = self._call("cuMemcpyDtoHAsync_v2", address_of(FAULT), Operand(MEMORY), 4, stream)
        return script + if_set(CHECKS, fetch + self._call("cuStreamSynchronize", stream)) if can_fault else script

    def _step(self, step: FlatStep) -> Script:
        """The launcher queues a collective itself."""
        if not isinstance(step, Repetition):
            return self._launch(step) if isinstance(step, GridLaunch) else []
        counter, body = self.numbers + step.counter, [word for inner in step.steps for word in self._step(inner)]
        start, advance = (self._call("texpr.store", address_of(counter), x) for x in (0, Operand(counter, constant=1)))
        rounds = until_equal(body + advance, Operand(counter), self.operand(step.extent))
        return if_set(self.numbers + step.runs, start + rounds)

    def _launch(self, step: GridLaunch) -> Script:
        script, parameters = list[int](), [[self.operand(argument)] for argument in step.arguments]
        for described in step.maps:
            script += self._encode(described)
        pointers: list[Argument] = [*parameters, *(self._map(described) for described in step.maps)]
        function, stream = self._resident.functions[step.kernel], Operand(STREAM)
        blocks, shared_bytes = self.operand(step.blocks), self.operand(step.shared_bytes)
        if step.kernel in self._resident.dependent:
            grid = blocks._replace(constant=pair(0, 1)), pair(1, step.threads), pair(1, 1)
            config: Argument = [*grid, shared_bytes, stream, [_DEPENDENT_LAUNCH, 1, *[0] * (_ATTRIBUTE_WORDS - 2)], 1]
            script += self._call("cuLaunchKernelEx", config, function, pointers, 0)
        else:
            shape = blocks, 1, 1, step.threads, 1, 1
            script += self._call("cuLaunchKernel", function, *shape, shared_bytes, stream, pointers, 0)
        return if_set(self.numbers + step.runs, script)

    def _map(self, described: MapArgument) -> Operand:
        return Operand(MAPS, constant=MAP_BYTES * self._maps.setdefault(described, len(self._maps)))

    def _encode(self, described: MapArgument) -> Script:
        """A table is for one set of sizes, so a map is encoded again only if its tensor has moved."""
        target, address, rank = self._map(described), self.operand(described.address), len(described.box)
        sizes, strides = ([*map(self.operand, numbers)] for numbers in (described.sizes, described.strides))
        layout = _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_TO_128, _FILL_WITH_ZEROS
        box, steps, kind = _pairs(described.box), _pairs([1] * rank), _MAP_TYPES[described.element_bytes]
        script = self._call("cuTensorMapEncodeTiled", target, kind, rank, address, sizes, strides, box, steps, *layout)
        last = self._encoded + self._maps[described]
        return if_different(Operand(last), address, script + self._call("texpr.store", address_of(last), address))


def _pairs(fields: Sequence[int]) -> list[int]:
    """Returns the words that hold an array of 32-bit numbers."""
    return list(itertools.starmap(pair, itertools.zip_longest(fields[::2], fields[1::2], fillvalue=0)))
