"""Checks on the tables of a finite MDP, with errors that point at the entry."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

SUM_TOLERANCE = 1e-5  # admits probabilities that were rounded to float32


def check_table(
    name: str, table: ArrayLike, shape: tuple[int | str, ...], *, signed: bool = False
) -> np.ndarray:
    """A finite float64 copy of `table`. A letter in `shape` stands for any positive length."""
    try:
        array = np.array(table, dtype=float, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if array.ndim != len(shape) or not all(
        length > 0 if isinstance(wanted, str) else length == wanted
        for length, wanted in zip(array.shape, shape, strict=True)
    ):
        unquoted = str(shape).replace("'", "")
        raise ValueError(f"{name} must have shape {unquoted}, not {array.shape}.")
    bad = ~np.isfinite(array) if signed else _not_a_mass(array)
    if bad.any():
        index = np.argwhere(bad)[0].tolist()
        rule = "finite" if signed else "finite and not negative"
        raise ValueError(f"{name}{index} is {_spell(array[tuple(index)])}, but must be {rule}.")
    return array


def check_transitions(table: ArrayLike | sparse.sparray, n_states: int, n_actions: int) -> sparse.csr_array:
    """A canonical (S·A, S) CSR copy of dense or sparse transitions."""
    shape = (n_states * n_actions, n_states)
    if not sparse.issparse(table):
        dense = check_table("transitions", table, (n_states, n_actions, n_states))
        return sparse.csr_array(dense.reshape(shape))
    matrix = sparse.csr_array(table, dtype=float, copy=True)
    if matrix.shape != shape:
        raise ValueError(f"Sparse transitions must have shape (S*A, S) = {shape}, not {matrix.shape}.")
    matrix.check_format()  # compiled code trusts the indices
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if (bad := np.flatnonzero(_not_a_mass(matrix.data))).size:
        state, action = divmod(np.searchsorted(matrix.indptr, bad[0], side="right") - 1, n_actions)
        raise ValueError(
            f"transitions[{state}, {action}, {matrix.indices[bad[0]]}] is {_spell(matrix.data[bad[0]])}, "
            "but must be finite and not negative."
        )
    if max(matrix.nnz, *shape) < 2**31:
        matrix.indices, matrix.indptr = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return matrix


def check_sums(name: str, totals: np.ndarray) -> np.ndarray:
    """`totals`, once each is known to be 1. Its axes are the state, then the action."""
    wrong = np.abs(totals - 1) > SUM_TOLERANCE
    if wrong.any():
        index = tuple(np.argwhere(wrong)[0])
        place = ", ".join(
            f"{axis} {i}" for axis, i in zip(("in the row of state", "action"), index, strict=False)
        )
        raise ValueError(f"{name} must sum to 1, not {totals[index]:.7g}{place and ' '}{place}.")
    return totals


def _not_a_mass(array: np.ndarray) -> np.ndarray:
    return ~np.isfinite(array) | (array < 0)


def _spell(number: float) -> str:
    return "NaN" if np.isnan(number) else f"{number:g}"
