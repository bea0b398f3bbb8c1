"""Doing recorded work again, on whatever its tensors now hold."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualrl_plugins.nn.native import operations, recording
from dualrl_plugins.nn.native.program import Linked, Program
from dualrl_plugins.nn.native.recording import Entry, Recording, map_tree
from dualrl_plugins.nn.native.views import Memory, View


class Tape:
    """`results` is a tree of tensors from the recorded work. Each `play` refills the attribute's."""

    def __init__(self, recorded: Recording, results: Any) -> None:
        results, program = map_tree(recorded.view, Tensor, results), Program()
        self.left_to_torch: list[_TorchCall] = []
        for entry in recorded.entries:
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


def _plan(program: Program, entry: Entry) -> bool:
    operation, arguments, options, out, _ = entry
    if not hasattr(operation, "overloadpacket"):
        operation(program, *arguments)
        return True
    name = operation.overloadpacket.__name__.removesuffix("_")
    options = {key: value for key, value in options.items() if key != "out"}
    is_plain = operation.namespace == "aten" and isinstance(out, View)
    return is_plain and operations.plan(program, name, out, arguments, options)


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
        return [(argument.name, str(argument.type)) for argument in form._schema.arguments]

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
