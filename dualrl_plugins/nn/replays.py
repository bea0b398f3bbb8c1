"""Work on tensors that is done again and again with new arguments, replayed as machine code."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

WORTH_RECORDING = 250  # updates. Fewer do not repay the compiling
MAX_KEPT = 12


class Snapshot:
    """An argument that is made anew now and then. Its attributes are all that its methods read."""


def opts_in(owner: Any) -> bool:
    """Whether its own class says `is_replayable`. A subclass may add Python that a replay would skip."""
    return vars(type(owner)).get("is_replayable", False)


class Replays:
    """A tape for each piece of work, and for each shape of its arguments.

    Those are tensors, `Snapshot`s, lists of them, and constants. Whatever else the work reads
    must be changed in place, or be named in `key`. Work that cannot be replayed is left to torch.
    """

    def __init__(self, *generators: torch.Generator) -> None:
        """`generators` are those that the work draws from."""
        self._generators = generators
        self.recorded: dict[Hashable, tuple[list[Tensor], Any]] = {}
        self.obstacle: str | None = None
        self.is_on = False
        self.key: Hashable = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Replays, self._generators  # a copy's tensors lie elsewhere

    def __call__(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """`work(*arguments)`. The tensors that it returns hold until the next such call."""
        if not self.is_on or self.obstacle:
            return work(*arguments)
        leaves: list[Any] = []
        _map(leaves.append, arguments, leaves.append)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        kinds = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        key = work, self.key, torch.get_num_threads(), *kinds
        if key not in self.recorded:
            results = self._record(key, work, arguments)
            if self.obstacle:
                return results
        rooms, tape = self.recorded[key]
        for room, tensor in zip(rooms, tensors, strict=True):
            room.copy_(tensor.detach())
        tape.play()
        return tape.results

    @torch.inference_mode(False)
    def _record(self, key: Hashable, work: Callable[..., Any], arguments: Any) -> Any:
        """Do the work and undo it, so that a run is the same wherever it is resumed."""
        from dualrl_plugins.nn.native.recording import Recording
        from dualrl_plugins.nn.native.tape import Tape  # loads LLVM, which acting can do without

        recording, rooms = Recording(), list[Tensor]()

        def hold(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                rooms.append(leaf := leaf.detach().clone(memory_format=torch.contiguous_format))
            return leaf

        held, states = _map(hold, arguments), [generator.get_state() for generator in self._generators]
        with recording.listening():
            results = work(*held)
        self.obstacle = recording.obstacle
        if not self.obstacle:
            recording.undo()
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            if len(self.recorded) == MAX_KEPT:
                del self.recorded[next(iter(self.recorded))]
            self.recorded[key] = rooms, Tape(recording, results)
        return results


def _map(function: Callable[[Any], Any], tree: Any, on_kind: Callable[[type], Any] = id) -> Any:
    if isinstance(tree, list | tuple):
        return [_map(function, branch, on_kind) for branch in tree]
    if not isinstance(tree, Snapshot):
        return function(tree)
    on_kind(type(tree))
    mapped = copy.copy(tree)
    vars(mapped).update({name: _map(function, branch, on_kind) for name, branch in vars(tree).items()})
    return mapped
