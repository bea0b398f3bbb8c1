"""Kernels, compiled by LLVM for the processor at hand when they are first needed.

A kernel is a writer and its fixed arguments. It is called with an instruction and a table of addresses. An
instruction is a row of integers: the kernel's address, two loop counts, and for each operand its place in the
table, its offset, and its stride in each loop, all in bytes.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from llvmlite import binding, ir

from dualrl_plugins.nn.native.lanes import BOOL, FLOAT, INT, Lanes

type Kernel = tuple[Any, ...]

HEADER, OPERAND, MAX_OPERANDS = 3, 4, 5
INSTRUCTION = HEADER + OPERAND * MAX_OPERANDS
BYTE, POINTER = ir.IntType(8), ir.PointerType()
STORED = {torch.float32: FLOAT, torch.int64: INT, torch.bool: BYTE}
SIGNATURE = ir.FunctionType(ir.VoidType(), [POINTER, POINTER])

FEATURES = binding.get_host_cpu_features()
LANES = 16 if FEATURES.get("avx512f") else 8


class Frame:
    """What a writer writes its kernel with."""

    def __init__(self, function: ir.Function) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.instruction, self.table = function.args
        self.outer, self.inner = self.word(1), self.word(2)

    def word(self, index: int) -> Any:
        return self.builder.load(self.builder.gep(self.instruction, [INT(index)], source_etype=INT), typ=INT)

    def operands(self, dtypes: Iterable[torch.dtype]) -> list[Operand]:
        return [Operand(self, HEADER + OPERAND * index, dtype) for index, dtype in enumerate(dtypes)]

    def filled(self, width: int, number: float = 0.0) -> Lanes:
        return Lanes(self.builder, ir.VectorType(FLOAT, width)(None)).constant(number)

    def loop(self, count: Any, body: Callable[..., Any], carried: Sequence[Lanes] = ()) -> Sequence[Lanes]:
        """`body(index, *carried)` gives what is carried on. `count` is at least 1."""
        builder = self.builder
        before, inside = builder.block, builder.append_basic_block()
        builder.branch(inside)
        builder.position_at_end(inside)
        starts = [INT(0), *(one.value for one in carried)]
        index, *held = merges = [builder.phi(start.type) for start in starts]
        results = body(index, *(Lanes(builder, one) for one in held)) or ()
        following = builder.add(index, INT(1))
        for merge, start, end in zip(merges, starts, [following, *(r.value for r in results)], strict=True):
            merge.add_incoming(start, before)
            merge.add_incoming(end, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("!=", following, count), inside, after)
        builder.position_at_end(after)
        return results

    def loops(self, body: Callable[[Any, Any], None]) -> None:
        """The inner loop within the outer."""
        self.loop(self.outer, lambda outer: self.loop(self.inner, lambda inner: body(outer, inner)))

    def only_if(self, condition: Lanes) -> Any:
        """A context for what is seldom done: when the first lane is true."""
        return self.builder.if_then(self.builder.extract_element(condition.value, INT(0)), likely=False)


class Operand:
    """A place in memory, which moves with the loops."""

    def __init__(self, frame: Frame, first_word: int, dtype: torch.dtype) -> None:
        self._builder = builder = frame.builder
        slot, offset, *self._strides = (frame.word(first_word + index) for index in range(OPERAND))
        base = builder.load(builder.gep(frame.table, [slot], source_etype=INT), typ=POINTER)
        self._start, self._dtype = builder.gep(base, [offset], source_etype=BYTE), dtype

    def at(self, *indices: Any) -> Place:
        """Where it is in that turn of the outer loop, and of the inner one if that is given."""
        builder, pointer = self._builder, self._start
        for index, stride in zip(indices, self._strides, strict=False):
            pointer = builder.gep(pointer, [builder.mul(index, stride)], source_etype=BYTE)
        return Place(builder, pointer, STORED[self._dtype])


class Place:
    """Vectors are read and written `skip` entries on from here."""

    def __init__(self, builder: ir.IRBuilder, pointer: Any, stored: Any) -> None:
        self._builder, self._pointer, self._stored = builder, pointer, stored

    def load(self, width: int, skip: int = 0) -> Lanes:
        builder, kind = self._builder, ir.VectorType(self._stored, width)
        value = builder.load(self._after(skip), typ=kind, align=1)
        return Lanes(builder, builder.icmp_signed("!=", value, kind(None)) if self._stored == BYTE else value)

    def store(self, lanes: Lanes, skip: int = 0) -> None:
        if self._stored == BYTE:
            value = self._builder.zext(lanes.to(BOOL).value, ir.VectorType(BYTE, lanes.width))
        else:
            value = lanes.to(self._stored).value
        self._builder.store(value, self._after(skip), align=1)

    def row(self, width: int, skip: int = 0) -> list[Lanes]:
        """A register at a time. LLVM would take a long vector of an odd width a lane at a time."""
        return [self.load(min(LANES, width - first), skip + first) for first in range(0, width, LANES)]

    def store_row(self, pieces: Iterable[Lanes], skip: int = 0) -> None:
        for index, piece in enumerate(pieces):
            self.store(piece, skip + index * LANES)

    def moved(self, entries: Lanes) -> Place:
        """As many entries on as the first lane says."""
        skip = self._builder.extract_element(entries.value, INT(0))
        return Place(
            self._builder, self._builder.gep(self._pointer, [skip], source_etype=self._stored), self._stored
        )

    def _after(self, skip: int) -> Any:
        if not skip:
            return self._pointer
        return self._builder.gep(self._pointer, [INT(skip)], source_etype=self._stored)


_addresses: dict[Kernel, int] = {}
_compiling = threading.Lock()


def addresses(kernels: Sequence[Kernel]) -> list[int]:
    """Those that this process has not yet compiled are compiled together."""
    with _compiling:
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in _addresses]:
            module, names = ir.Module(), [f"kernel_{len(_addresses) + n}" for n in range(len(missing))]
            for name, (writer, *fixed) in zip(names, missing, strict=True):
                frame = Frame(ir.Function(module, SIGNATURE, name))
                writer(frame, *fixed)
                frame.builder.ret_void()
            engine = _engine()
            engine.add_module(binding.parse_assembly(str(module)))
            engine.finalize_object()
            _addresses.update(zip(missing, map(engine.get_function_address, names), strict=True))
        return [_addresses[kernel] for kernel in kernels]


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        binding.get_host_cpu_name(), FEATURES.flatten(), jit=True
    )
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def _write_runner(frame: Frame) -> None:
    builder = frame.builder

    def call(index: Any) -> None:
        first_word = builder.mul(builder.add(index, INT(1)), INT(INSTRUCTION))
        instruction = builder.gep(frame.instruction, [first_word], source_etype=INT)
        kernel = builder.inttoptr(builder.load(instruction, typ=INT), SIGNATURE.as_pointer())
        builder.call(kernel, [instruction, frame.table])

    frame.loop(frame.outer, call)


@functools.cache
def runner() -> Callable[[int, int], None]:
    """Runs the instructions that follow its own, whose outer count says how many they are."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(*addresses([(_write_runner,)]))
