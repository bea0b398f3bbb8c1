"""How Numba compiles the package's loops."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiler(*fastmath: str) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that compiles with these LLVM flags, and caches the result if a folder can be written."""

    def compile_function(function: Callable[..., Any]) -> Any:
        options: dict[str, Any] = {"fastmath": set(fastmath), "error_model": "numpy"}
        try:
            return njit(function, cache=True, **options)
        except RuntimeError:  # neither the package nor the home folder is writable
            return njit(function, **options)

    return compile_function
