"""The transitions that an agent learns from: its dataset, then what it collects."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.data.fields import map_leaves as map_leaves
from dualrl_plugins.data.masks import MASKS

MAX_PENDING = 1024
SIGNED = {np.uint16: np.int32, np.uint32: np.int64, np.uint64: np.int64}  # torch cannot gather the former


class Transitions(NamedTuple):
    """Rows of arrays or tensors. Observations may be dicts of them; absent fields are None."""

    observations: Any
    actions: Any
    rewards: Any
    next_observations: Any
    terminations: Any
    truncations: Any
    costs: Any = None
    action_masks: Any = None
    next_action_masks: Any = None

    @classmethod
    def of(cls, dataset: Dataset) -> Transitions:
        return cls(*(getattr(dataset, field) for field in cls._fields))

    def rows(self, index: Any) -> Transitions:
        return map_leaves(lambda leaf: leaf[index], self)


def as_tensors(tree: Any, device: torch.device) -> Any:
    """Tensors that share the arrays' memory where they can."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # read-only arrays are only read
        return map_leaves(lambda leaf: _tensor(np.ascontiguousarray(leaf), device), tree)


def _tensor(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.as_tensor(array.astype(SIGNED.get(array.dtype.type, array.dtype), copy=False), device=device)


class Replay:
    """Rows resident on a device. A dataset's stay for good; of the rest, the latest `capacity` do."""

    def __init__(self, dataset: Dataset | None, capacity: int, device: torch.device) -> None:
        self._storage = None if dataset is None else as_tensors(Transitions.of(dataset), device)
        self.n_offline = 0 if dataset is None else len(dataset)
        self._capacity, self._device = capacity, device
        self._n_written = 0
        self.dataset = dataset
        self._pending: list[Transitions] = []

    def add(self, transitions: Transitions) -> None:
        """Take NumPy rows. They are copied in bulk later, since most steps read nothing."""
        self._pending.append(transitions)
        if len(self._pending) >= MAX_PENDING:
            self._flush()

    def __len__(self) -> int:
        self._flush()
        return self.n_offline + min(self._n_written, self._capacity)

    @property
    def n_added(self) -> int:
        """How many rows there have been, with those that were since dropped."""
        self._flush()
        return self.n_offline + self._n_written

    @property
    def data(self) -> Transitions:
        """Every row, as tensors, in no set order."""
        return self.take(slice(len(self)))

    def take(self, index: Tensor | slice) -> Transitions:
        self._flush()
        if self._storage is None:
            raise ValueError("The agent has no data yet.")
        if isinstance(index, slice):
            return self._storage.rows(index)
        return map_leaves(lambda leaf: leaf.index_select(0, index), self._storage)

    def sample(self, size: int, rng: np.random.Generator) -> Transitions:
        return self.take(torch.as_tensor(rng.integers(len(self), size=size), device=self._device))

    def slots_by_age(self, ages: Tensor) -> Tensor:
        """Where rows lie that are `ages` rows older than the newest. A dataset's are the oldest."""
        n_rows = len(self)
        collected = self.n_offline + (self._n_written - 1 - ages) % self._capacity
        return torch.where(ages < n_rows - self.n_offline, collected, n_rows - 1 - ages)

    def collected(self) -> Transitions | None:
        """The rows that came through `add`, oldest first, as NumPy arrays."""
        kept = len(self) - self.n_offline
        if not kept:
            return None
        return map_leaves(lambda leaf: leaf.cpu().numpy(), self.take(self._slots(-kept, 0)))

    def _slots(self, start: int, stop: int) -> Tensor:
        """Where the rows from `start` to `stop`, counted from the next one to be written, belong."""
        positions = torch.arange(self._n_written + start, self._n_written + stop, device=self._device)
        return self.n_offline + positions % self._capacity

    def _flush(self) -> None:
        if not self._pending:
            return
        known = [rows for rows in (self._storage, *self._pending) if rows and rows.action_masks is not None]
        if known:  # rows that came without masks allow every action
            width = known[0].action_masks.shape[1]
            self._pending = [_masked(rows, width, lambda masks: masks) for rows in self._pending]
            if self._storage:
                self._storage = _masked(self._storage, width, lambda masks: _tensor(masks, self._device))
        joined = map_leaves(lambda *leaves: np.concatenate(leaves)[-self._capacity :], *self._pending)
        new = map_leaves(lambda leaf: _tensor(leaf, self._device), joined)
        self._pending.clear()
        count = len(new.actions)
        storage = self._storage or new.rows(slice(0))
        needed = min(self._n_written + count, self._capacity)
        if self.n_offline + needed > len(storage.actions):
            length = self.n_offline + min(max(2 * needed, self.n_offline // 8), self._capacity)
            storage = map_leaves(lambda old, rows: _grown(old, rows, length), storage, new)
        slots = self._slots(0, count)
        map_leaves(lambda leaf, rows: leaf.index_copy_(0, slots, rows.to(leaf.dtype)), storage, new)
        self._storage = storage
        self._n_written += count


def _masked(rows: Transitions, width: int, convert: Callable[[np.ndarray], Any]) -> Transitions:
    absent = [name for name in MASKS if getattr(rows, name) is None]
    return rows._replace(**{name: convert(np.ones((len(rows.actions), width), bool)) for name in absent})


def _grown(old: Tensor, rows: Tensor, length: int) -> Tensor:
    grown = old.new_empty((length, *old.shape[1:]), dtype=torch.promote_types(old.dtype, rows.dtype))
    grown[: len(old)] = old
    return grown
