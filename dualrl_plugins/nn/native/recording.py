"""Noting every operation that torch does, those of the backward pass too, while it does them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor, UntypedStorage
from torch.fx.operator_schemas import get_signature_for_torch_op
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # the documented place of this class

from dualrl_plugins.nn.native.views import Memory, View

READS = {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "__repr__"}  # which dispatch never sees
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

_active = threading.local()


class Entry(NamedTuple):
    """An operation of torch's, or a function that plans kernels. Views stand in for its tensors."""

    operation: Any
    arguments: Sequence[Any]
    options: dict[str, Any]
    results: Any = None
    changed: Sequence[View] = ()


def map_tree(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tree(function, kind, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_tree(function, kind, branch) for branch in tree]
    return tree


@functools.cache
def declared_arguments(operation: Any) -> list[Any]:
    schemas: Any = get_signature_for_torch_op(operation, return_schemas=True)[1]
    return schemas[0].arguments


def current() -> Recording | None:
    return getattr(_active, "recording", None)


class Recording:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.outside: dict[Memory, UntypedStorage] = {}  # what was there before
        self.literals: dict[Memory, UntypedStorage] = {}  # from Python's numbers
        self.obstacle: str | None = None  # why doing the same again would not repeat the work
        self._memories: dict[int, tuple[Memory, UntypedStorage]] = {}  # held, so no address is used twice
        self._originals: dict[Memory, UntypedStorage] = {}
        self.is_paused = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _active.recording = self
        try:
            with _Reads(self), _Operations(self):
                yield
        finally:
            _active.recording = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def undo(self) -> None:
        """Put back what the work changed in the tensors that were there before."""
        for memory, original in self._originals.items():
            self.outside[memory].copy_(original)

    def view(self, tensor: Tensor, *, new: bool = False) -> View:
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (plain and tensor.is_cpu) or tensor.is_complex():
            self.obstacle = "it uses a tensor that is sparse, complex, of a subclass or on another device"
            return View.empty()
        storage = tensor.untyped_storage()
        if (address := storage.data_ptr()) not in self._memories:
            self._memories[address] = (memory := Memory(storage.nbytes())), storage
            if not new:
                self.outside[memory] = storage
        memory, _ = self._memories[address]
        if storage.nbytes() > memory.size:
            self.obstacle = "it uses tensors that share memory through NumPy"
        return View.of(tensor, memory)

    def note(self, operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        """Do one of torch's operations."""
        name = operation.overloadpacket.__name__
        if name == "lift_fresh":
            return self._note_literal(operation, *arguments)
        given, named = map_tree(self.view, Tensor, [arguments, options])
        changed = []
        for position, declared in enumerate(declared_arguments(operation)):
            if declared.is_write:
                argument = given[position] if position < len(given) else named.get(declared.name)
                changed += argument if isinstance(argument, list) else [argument] * (argument is not None)
        if "batch_norm" in name:  # which does not declare that it changes its statistics
            changed += [view for view in given if isinstance(view, View)]
        for view in changed:
            if view.memory in self.outside and view.memory not in self._originals:
                self._originals[view.memory] = self.outside[view.memory].clone()

        result = operation(*arguments, **options)
        known = len(self._memories)
        results = map_tree(lambda tensor: self.view(tensor, new=True), Tensor, result)
        if _reads_back(operation, name, given):
            self.obstacle = f"it reads a tensor back, in {name}"
        elif name in ("set_", "resize_", "resize_as_") or (
            changed and "out" in named and known < len(self._memories)
        ):
            self.obstacle = f"it moves a tensor, in {name}"
        elif (changed or len(self._memories) > known) and not (
            name in ALLOCATIONS or Tag.inplace_view in operation.tags
        ):
            self.entries.append(Entry(operation, given, named, results, changed))
        return result

    def note_plan(self, plan: Callable[..., None], arguments: Sequence[Any]) -> None:
        """`plan(program, *arguments)` writes only to tensors that the recorded work has made."""
        self.entries.append(Entry(plan, map_tree(self.view, Tensor, arguments), {}))

    def _note_literal(self, operation: Any, tensor: Tensor) -> Tensor:
        if not tensor.untyped_storage().resizable():
            self.obstacle = "it makes a tensor from a NumPy array"
        view, storage = self.view(tensor, new=True), tensor.untyped_storage().clone()
        self.literals[memory := Memory(storage.nbytes())] = storage
        self.entries.append(Entry(torch.ops.aten.clone.default, [View.of(tensor, memory)], {}, view))
        return operation(tensor)

    def fingerprint(self) -> list[Any]:
        """Equal for two recordings of the same work."""
        names: dict[Memory, Any] = {memory: kept.data_ptr() for memory, kept in self.outside.items()}
        names |= {memory: kept.tolist() for memory, kept in self.literals.items()}

        def describe(view: View) -> Any:
            return (
                names.setdefault(view.memory, -len(names)),
                view.dtype,
                view.shape,
                view.strides,
                view.offset,
            )

        return map_tree(describe, View, self.entries)


def _reads_back(operation: Any, name: str, arguments: Sequence[Any]) -> bool:
    if name == "index":  # whose shape depends on the data only where a mask picks the entries
        return any(view is not None and view.dtype in (torch.bool, torch.uint8) for view in arguments[1])
    return not {Tag.data_dependent_output, Tag.dynamic_output_shape}.isdisjoint(operation.tags)


class _Noting:
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording = self._recording
        if recording.is_paused or recording.obstacle:
            return operation(*args, **kwargs or {})
        with recording.paused():
            return recording.note(operation, args, kwargs or {})


class _Operations(_Noting, TorchDispatchMode):
    """For a mode that defines its method itself, torch imports its compiler, which takes seconds."""


class _Reads(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", None)) in READS and not self._recording.is_paused:
            self._recording.obstacle = f"it reads a tensor back, in {name}"
        return function(*args, **kwargs or {})
