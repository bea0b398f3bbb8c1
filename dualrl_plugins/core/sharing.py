"""The one rule for what may go into a model file or to a tracker.

Nothing tells a password from other text: a key hides as well in `dsn`, in `headers` or in a path. So
numbers and flags are shared, and free-form text is not, whatever it is called.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, TypeAliasType, get_args, get_origin

import numpy as np

WITHHELD = "(withheld)"  # what a tracker shows in place of text


def is_shareable(value: object) -> bool:
    """Whether `value` holds only numbers, flags and None, at any depth and in the keys of its mappings."""
    match value:
        case np.ndarray() | np.generic():
            return value.dtype.kind in "biuf"
        case Mapping():
            return all(map(is_shareable, value.items()))
        case list() | tuple():
            return all(map(is_shareable, value))
    return value is None or isinstance(value, Real)


def split_arguments(
    arguments: Mapping[str, Any], owner: Callable[..., Any] | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The keyword arguments that may be shared, and the names of the others.

    An argument is withheld whole, so that nothing is ever built from a part of it. Text is shared only
    where `owner`, the class or function that takes the arguments, lists it in a `Literal` annotation.
    """
    parameters = inspect.signature(owner, annotation_format=Format.FORWARDREF).parameters if owner else {}

    def is_choice(name: str, value: object) -> bool:
        return isinstance(value, str) and name in parameters and _lists(parameters[name].annotation, value)

    shared = {name: item for name, item in arguments.items() if is_shareable(item) or is_choice(name, item)}
    return shared, [name for name in arguments if name not in shared]


def _lists(annotation: Any, text: str) -> bool:
    if isinstance(annotation, TypeAliasType):
        return _lists(annotation.__value__, text)
    if get_origin(annotation) is Literal:
        return text in get_args(annotation)
    return any(_lists(member, text) for member in get_args(annotation))
