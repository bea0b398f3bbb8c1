"""The one BLAS routine that Numba does not offer."""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import types
from numba.core.typing import signature
from numba.extending import get_cython_function_address

from dualrl_plugins.core.compiling import compiler

# Called by name, since code that holds an address cannot be cached.
binding.add_symbol("dualrl_dtrsm", get_cython_function_address("scipy.linalg.cython_blas", "dtrsm"))
_dtrsm: Any = types.ExternalFunction("dualrl_dtrsm", signature(types.void, *[types.uintp] * 11))
FLAGS = np.frombuffer(b"LUTN", np.uint8)  # as Fortran sees the arrays, which is transposed


@compiler()
def divide(rows: np.ndarray, lower: np.ndarray) -> float:
    """Overwrite `rows` with rows·lower⁻ᵀ. Both are contiguous."""
    flags, sizes, one = FLAGS.copy(), np.array([len(lower), len(rows)], np.int32), np.ones(1)
    side, width = flags.ctypes.data, sizes.ctypes.data
    _dtrsm(
        side, side + 1, side + 2, side + 3, width, width + 4, one.ctypes.data,
        lower.ctypes.data, width, rows.ctypes.data, width,
    )  # fmt: skip
    return flags[0] + sizes[0] + one[0] + lower[0, 0]  # Numba frees an array after its last use
