"""Tensors as a plan sees them: where their entries lie, but not what they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, UntypedStorage


@dataclass(eq=False, slots=True)
class Memory:
    size: int  # in bytes


@dataclass(frozen=True, slots=True)
class View:
    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def empty(cls, *shape: int, dtype: torch.dtype = torch.float32) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Memory(math.prod(shape) * dtype.itemsize), dtype, shape, strides)

    @classmethod
    def of(cls, tensor: Tensor, memory: Memory) -> View:
        return cls(memory, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def tensor(self, storage: UntypedStorage, start: int = 0) -> Tensor:
        """Its entries, if its memory begins `start` bytes into `storage`."""
        offset = self.offset + start // self.dtype.itemsize
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, offset, self.shape, self.strides)

    def __getitem__(self, index: int) -> View:
        return self.select(0, index)

    def select(self, axis: int, index: int) -> View:
        axis %= len(self.shape)
        shape, strides = ((*old[:axis], *old[axis + 1 :]) for old in (self.shape, self.strides))
        return View(self.memory, self.dtype, shape, strides, self.offset + index * self.strides[axis])

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        return View(
            self.memory, self.dtype, tuple(shape), self.strides, self.offset + start * self.strides[axis]
        )

    def unsqueeze(self, axis: int) -> View:
        axis %= len(self.shape) + 1
        shape, strides = self.shape, self.strides
        return replace(
            self, shape=(*shape[:axis], 1, *shape[axis:]), strides=(*strides[:axis], 0, *strides[axis:])
        )

    def transposed(self) -> View:
        return View(self.memory, self.dtype, self.shape[::-1], self.strides[::-1], self.offset)

    def spread(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Its strides when it is broadcast to `shape`."""
        own = (stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return (*[0] * (len(shape) - len(self.shape)), *own)
