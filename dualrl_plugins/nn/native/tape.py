"""Doing recorded work again, on whatever its tensors now hold."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.nn.native import operations, recording
from dualrl_plugins.nn.native.program import Linked, Program
from dualrl_plugins.nn.native.recording import Entry, Recording, declared_arguments, map_tree
from dualrl_plugins.nn.native.views import Memory, View

BLOCK = 8192


class Tape:
    """`results` is a tree of tensors from the recorded work. Each `play` refills the attribute's."""

    def __init__(self, recorded: Recording, results: Any) -> None:
        results, program = map_tree(recorded.view, Tensor, results), Program()
        self.left_to_torch: list[_TorchCall] = []
        for entry in _in_blocks(recorded.entries):
            if not _plan(program, entry):
                self.left_to_torch.append(call := _TorchCall(entry))
                program.pause(operations.views_in([*entry[1:], list(entry.options.values())]), call)
        self._given = recorded.outside | recorded.literals
        kept: list[Memory] = []
        map_tree(lambda view: kept.append(view.memory), View, results)
        self._linked = Linked(program, list(self._given), kept)
        self._room = self._linked.new_room()
        for call in self.left_to_torch:
            call.bind(self._tensor)
        self.results = map_tree(self._tensor, View, results)

    def _tensor(self, view: View) -> Tensor:
        if view.memory in self._given:
            return view.tensor(self._given[view.memory])
        return view.tensor(self._room, self._linked.starts[view.memory])

    def play(self) -> None:
        self._linked.run(self._room, [storage.data_ptr() for storage in self._given.values()])


def record(work: Callable[[], Any]) -> Tape | None:
    """A tape of `work`, which must change nothing. None if it cannot be replayed."""
    recorded = Recording()
    with recorded.listening():
        results = work()
    return None if recorded.obstacle else Tape(recorded, results)


def _in_blocks(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Operations that follow each other along long vectors, as Adam's do, go a cacheful at a time."""
    for length, group in itertools.groupby(entries, _length_if_long):
        if not length:
            yield from group
            continue
        chain = list(group)
        for start in range(0, length, BLOCK):

            def part(view: View, start: int = start, size: int = min(BLOCK, length - start)) -> View:
                return view.narrow(0, start, size) if view.shape == (length,) else view  # noqa: B023

            yield from (Entry(*map_tree(part, View, entry)) for entry in chain)


def _length_if_long(entry: Entry) -> int:
    """Each vector must be a whole memory, so that no entry depends on another at a different place."""
    out = entry.results
    if _name(entry) not in operations.FORMULAS or not isinstance(out, View) or len(out.shape) != 1:
        return 0
    views = [out, *operations.views_in(entry.arguments)]
    vectors = [view for view in views if view.memory.size > view.dtype.itemsize]
    is_whole = all(view == replace(View.empty(*out.shape), memory=view.memory) for view in vectors)
    is_whole = is_whole and all(view.memory.size == out.shape[0] * view.dtype.itemsize for view in vectors)
    return out.shape[0] if is_whole and out.shape[0] > 8 * BLOCK else 0


def _name(entry: Entry) -> str | None:
    """Of one of torch's own operations, whether or not it works in place."""
    is_torchs = getattr(entry.operation, "namespace", None) == "aten"
    return entry.operation.overloadpacket.__name__.removesuffix("_") if is_torchs else None


def _plan(program: Program, entry: Entry) -> bool:
    operation, arguments, options, out, _ = entry
    if not hasattr(operation, "overloadpacket"):
        operation(program, *arguments)
        return True
    name, options = _name(entry), {key: value for key, value in options.items() if key != "out"}
    return (
        name is not None and isinstance(out, View) and operations.plan(program, name, out, arguments, options)
    )


class _TorchCall:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry

    def bind(self, tensor: Callable[[View], Tensor]) -> None:
        operation, *trees, changed = self.entry
        arguments, options, results = map_tree(tensor, View, trees)
        self._rooms = results if isinstance(results, list) else [results]
        if not changed and isinstance(results, Tensor) and (direct := _with_out(operation)):
            operation, options, self._rooms = direct, options | {"out": results}, []
        self._call = functools.partial(operation, *arguments, **options)

    def __call__(self) -> None:
        found = self._call()
        for room, result in zip(
            self._rooms, found if isinstance(found, list | tuple) else [found], strict=False
        ):
            if isinstance(room, Tensor) and room is not result:
                room.copy_(result)


@functools.cache
def _with_out(operation: Any) -> Any:
    """The form of `operation` that writes where it is told to, which saves a copy."""

    def declared(form: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in declared_arguments(form)]

    packet = operation.overloadpacket
    forms = (getattr(packet, name) for name in packet.overloads())
    wanted = [*declared(operation), ("out", "Tensor")]
    return next(
        (form for form in forms if declared(form) == wanted and torch.Tag.generated not in form.tags), None
    )


def run(plan: Callable[..., None], setting: Any, *tensors: Tensor | None) -> None:
    """Do `plan(program, setting, *tensors)` now, and note it if work is being recorded."""
    if (recorded := recording.current()) and not recorded.is_paused:
        with recorded.paused():
            recorded.note_plan(plan, [setting, *tensors])
            return run(plan, setting, *tensors)
    linked = _linked(plan, setting, *(None if one is None else (one.shape, one.stride()) for one in tensors))
    linked.run(linked.new_room(), [one.data_ptr() for one in tensors if one is not None])


@functools.lru_cache(256)
def _linked(plan: Callable[..., None], setting: Any, *layouts: tuple[Sequence[int], ...] | None) -> Linked:
    views = [one and View(Memory(0), torch.float32, *map(tuple, one)) for one in layouts]  # type: ignore[arg-type]
    plan(program := Program(), setting, *views)
    return Linked(program, [view.memory for view in views if view])
