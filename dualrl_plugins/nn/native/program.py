"""A list of kernels to run, and the memory that they run on."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from dualrl_plugins.nn.native import kernels
from dualrl_plugins.nn.native.views import Memory, View

CACHE_LINE = 64
NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


class Walk(NamedTuple):
    """An operand: where `view` starts, and how many entries it moves in each turn of the two loops."""

    view: View
    outer: int = 0
    inner: int = 0


class Step(NamedTuple):
    kernel: kernels.Kernel
    counts: tuple[int, int]
    operands: Sequence[Walk]


class Pause(NamedTuple):
    """A point at which the program hands back control, for work that no kernel does."""

    operands: Sequence[Walk]
    work: Any


class Program:
    def __init__(self) -> None:
        self.steps: list[Step | Pause] = []
        self.numbers: list[float] = []
        self.constants = Memory(0)
        self.fault = self.constant(0)  # which a kernel sets if an index is out of range

    def add(self, kernel: kernels.Kernel, counts: tuple[int, int], *operands: Walk) -> None:
        if min(counts) > 0:
            self.steps.append(Step(kernel, counts, operands))

    def pause(self, views: Sequence[View], work: Any) -> None:
        self.steps.append(Pause([Walk(view) for view in views], work))

    def constant(self, number: float) -> View:
        """Each takes eight bytes."""
        self.numbers.append(number)
        dtype = NUMBER_TYPES[type(number)]
        return View(self.constants, dtype, (), (), (len(self.numbers) - 1) * 8 // dtype.itemsize)


class Linked:
    """A program that is ready to run. It is `given` some memory by address, and the rest lies in one room.

    There, what is no longer needed makes way for what is, so that the work stays in cache. `kept` never does.
    """

    def __init__(self, program: Program, given: Sequence[Memory], kept: Collection[Memory] = ()) -> None:
        self._constants = np.zeros(len(program.numbers), np.int64)
        with np.errstate(over="ignore"):
            for index, number in enumerate(program.numbers):
                kind = np.float32 if isinstance(number, float) else type(number)
                self._constants[index : index + 1].view(kind)[0] = number
        slots = {memory: slot for slot, memory in enumerate([program.constants, *given], 1)}
        self.starts, self.room_size = _lay_out(program.steps, slots, kept)
        self._table, self._constants_address = ctypes.c_int64 * (len(given) + 2), self._constants.ctypes.data

        found = iter(kernels.addresses([step.kernel for step in program.steps if isinstance(step, Step)]))
        self._code = code = np.zeros((len(program.steps) + 1, kernels.INSTRUCTION), np.int64)
        self._parts: list[tuple[int | None, Any]] = []  # instructions to run, and then a pause's work
        head = 0  # the runner's own instruction, which takes the place of the pause before
        for row, step in enumerate([*program.steps, Pause((), None)], 1):
            if isinstance(step, Pause):
                code[head, 1] = count = row - head - 1
                self._parts.append((code[head].ctypes.data if count else None, step.work))
                head = row
                continue
            words = [next(found), *step.counts]
            for view, outer, inner in step.operands:
                size, start = view.dtype.itemsize, self.starts.get(view.memory, 0)
                words += slots.get(view.memory, 0), start + view.offset * size, outer * size, inner * size
            code[row, : len(words)] = words
        self._run: Callable[..., None] = kernels.runner()

    def new_room(self) -> torch.UntypedStorage:
        return torch.UntypedStorage(self.room_size, device="cpu")

    def run(self, room: torch.UntypedStorage, addresses: Sequence[int]) -> None:
        table = self._table(room.data_ptr(), self._constants_address, *addresses)
        for instructions, work in self._parts:
            if instructions is not None:
                self._run(instructions, table)
            if self._constants[0]:
                self._constants[0] = 0
                raise IndexError("An index of gather, index_select or x[index] is out of range.")
            if work is not None:
                work()


def _lay_out(
    steps: Sequence[Step | Pause], given: Collection[Memory], kept: Collection[Memory]
) -> tuple[dict[Memory, int], int]:
    used = [
        dict.fromkeys(walk.view.memory for walk in step.operands if walk.view.memory not in given)
        for step in steps
    ]
    used.append(dict.fromkeys(memory for memory in kept if memory not in given))
    last = {memory: index for index, memories in enumerate(used) for memory in memories}
    starts: dict[Memory, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    size = 0
    for index, memories in enumerate(used):
        for memory in memories:
            if memory not in starts:
                if free[memory.size]:
                    starts[memory] = free[memory.size].pop()
                else:
                    starts[memory], size = size, size + -(-memory.size // CACHE_LINE) * CACHE_LINE
        for memory in memories:
            if last[memory] == index < len(steps):
                free[memory.size].append(starts[memory])
    return starts, size
