"""Updates replayed as machine code on a processor. Small networks are otherwise bound by torch's dispatch."""

import numbers
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dualrl_plugins.interfaces.objective import Batch
from dualrl_plugins.interfaces.solver import DualSolver

if TYPE_CHECKING:
    from dualrl_plugins.nn.native.recording import Recording
    from dualrl_plugins.nn.native.tape import Tape
    from dualrl_plugins.solvers.network_problem import NetworkProblem

# Fewer updates do not repay a recording. They go by number, so that a run resumes bit for bit.
FIRST_REPLAYED = 24
MAX_REHEARSALS = 3  # the first may fill a cache


class Tapes:
    """A tape for each kind of update. If one cannot be replayed, torch runs it and `obstacle` says why."""

    def __init__(self, problem: NetworkProblem) -> None:
        self._problem = problem
        self.obstacle: str | None = None
        self.recorded: dict[tuple, Tape] = {}
        self._layout: tuple | None = None
        self._block: Batch | None = None
        self._attributes: list[Any] = []
        self._in_doubt = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tapes, (self._problem,)  # a copy's tensors lie elsewhere

    def doubt(self) -> None:
        """Before the next replay, see whether an attribute has been changed by hand."""
        self._in_doubt = True

    def replay(self, solver: DualSolver) -> None:
        problem = self._problem
        if self.obstacle or problem.updates < FIRST_REPLAYED:
            return solver.step(problem)
        block, position = problem.feed.locate(problem.updates)
        if block is not self._block:
            self._take(block)
        for room, rows in self._fields:
            room[...] = rows[position]
        if self._in_doubt and self._attributes != _attributes(solver, problem.objective):
            self.recorded.clear()
        self._in_doubt = False
        kind = problem.trains_policy, problem.objective.progress.online, id(solver), torch.get_num_threads()
        if kind not in self.recorded and not self._record(solver, kind):
            return None
        tape = self.recorded[kind]
        tape.play()
        problem.statistics = tape.results or problem.statistics
        problem.updates += 1
        return None

    def _take(self, block: Batch) -> None:
        layout = tuple(None if field is None else (field.shape[1:], field.dtype) for field in block)
        if layout != self._layout:
            self.recorded.clear()
            self._held = Batch(*(None if field is None else field[0].clone() for field in block))
            self._rooms = [field.numpy() for field in self._held if field is not None]
        arrays = [field.numpy() for field in block if field is not None]
        self._block, self._layout, self._fields = block, layout, list(zip(self._rooms, arrays, strict=True))

    def _record(self, solver: DualSolver, kind: tuple) -> bool:
        """Do and undo the update until it repeats itself. One that cannot be replayed is left done."""
        from dualrl_plugins.nn.native.tape import Tape  # loads LLVM, which acting can do without

        problem, rehearsals = self._problem, list[Any]()
        updates, statistics = problem.updates, problem.statistics
        self._attributes = _attributes(solver, problem.objective)
        while len(rehearsals) < 2 or rehearsals[-1] != rehearsals[-2]:
            recording, results = self._rehearse(solver)
            rehearsals.append(recording.fingerprint())
            if self._attributes != _attributes(solver, problem.objective):
                recording.obstacle = "it assigns to an attribute, where it should change a tensor in place"
            elif len(rehearsals) == MAX_REHEARSALS and rehearsals[-1] != rehearsals[-2]:
                recording.obstacle = "it does not do the same each time"
            if recording.obstacle:
                self.obstacle = recording.obstacle
                return False
            recording.undo()
            problem.updates, problem.statistics = updates, statistics
        self.recorded[kind] = Tape(recording, results)
        return True

    def _rehearse(self, solver: DualSolver) -> tuple[Recording, dict[str, Tensor]]:
        from dualrl_plugins.nn.native.recording import Recording

        problem, recording = self._problem, Recording()
        earlier, problem.held_batch = problem.statistics, self._held
        try:
            with recording.listening():
                solver.step(problem)
        finally:
            problem.held_batch = None
        return recording, {} if problem.statistics is earlier else problem.statistics


def _attributes(*owners: Any) -> list[Any]:
    """All that can be reached from `owners`, but for what tensors hold."""
    found: list[Any] = []
    seen, waiting = set[int](), list(owners)
    while waiting:
        match one := waiting.pop():
            case Tensor():
                found.append(one.data_ptr() if one.layout == torch.strided else id(one))
            case None | numbers.Number() | str():
                found.append(one)
            case np.ndarray():
                found.append(hash(one.tobytes()))
            case type() | FunctionType() | ModuleType():
                found.append(id(one))
            case _ if id(one) not in seen:
                seen.add(id(one))
                holder = getattr(one, "__dict__", one)
                if isinstance(holder, dict | list | tuple | set):
                    waiting += holder.values() if isinstance(holder, dict) else holder
    return found
