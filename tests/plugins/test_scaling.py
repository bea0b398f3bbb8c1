import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from dualrl_plugins.nn.policies import MlpPolicy


@given(st.integers(0, 999), st.floats(-50, 50), st.floats(0.01, 100))
def test_widening_keeps_the_centre_and_brings_new_data_to_order_one(seed, shift, factor):
    first = torch.tensor(np.random.default_rng(seed).standard_normal((200, 3)), dtype=torch.float32)
    scaler, later = MlpPolicy(Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))).scaler, shift + factor * first
    scaler.fit(first)
    before = scaler(first)
    scaler.fit(later, widen=True)
    assert (scaler(later).square().mean(0) <= 1.001).all()
    assert (scaler(first) * before >= 0).all() and (scaler(first).abs() <= before.abs()).all()


def test_a_column_that_was_constant_gets_its_scale_once_it_varies():
    scaler = MlpPolicy(Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))).scaler
    scaler.fit(torch.zeros(10, 1))
    scaler.fit(later := torch.tensor([[1e-4], [-1e-4]]), widen=True)
    np.testing.assert_allclose(scaler(later), [[1], [-1]], rtol=1e-5)


def whitened(rows):
    scaler = MlpPolicy(Box(-np.inf, np.inf, rows.shape[1:]), Box(-1, 1, (1,))).scaler
    scaler.fit(rows)
    scaler.whiten(rows)
    return scaler


def correlated(seed, correlation, count=10_000):
    rows = np.random.default_rng(seed).multivariate_normal(
        [0, 0], [[1, correlation], [correlation, 1]], count
    )
    return torch.tensor(rows, dtype=torch.float32)


@given(st.integers(0, 999), st.floats(-0.8, 0.8), st.floats(-50, 50), st.floats(0.1, 100))
def test_whitened_columns_are_uncorrelated_in_any_units(seed, correlation, shift, factor):
    rows = correlated(seed, correlation)
    outputs = whitened(rows)(rows)
    np.testing.assert_allclose(np.cov(outputs.T), np.eye(2), atol=0.15)
    moved = rows * torch.tensor([factor, 1]) + shift
    np.testing.assert_allclose(whitened(moved)(moved), outputs, atol=2e-3)


def test_a_second_regime_does_not_squash_the_typical_rows():
    rows = correlated(0, 0.0)
    rows[:1000, 0] += 15
    assert 0.7 < whitened(rows)(rows[1000:])[:, 0].std() < 1.1  # standardised, it is 0.22


@pytest.mark.parametrize("count", [1, 2, 1000])
def test_whitening_magnifies_copied_constant_and_sparse_columns_at_most_tenfold(count):
    column = correlated(0, 0.0, count)[:, 0]
    scaler = whitened(torch.stack([column, column, 0 * column + 7, (column > 2).float()], 1))
    assert torch.linalg.matrix_norm(scaler.whitening, 2) <= 10


def test_widening_shrinks_whitened_outputs_back_to_order_one():
    rows = correlated(0, 0.99)
    scaler, later = whitened(rows), rows * torch.tensor([30, 1])
    before = scaler(rows)
    scaler.fit(later, widen=True)
    np.testing.assert_allclose(scaler(later).std(0), 1, atol=0.05)
    np.testing.assert_allclose(scaler(rows) * before.std(0) / scaler(rows).std(0), before, atol=1e-3)


def test_widening_on_the_same_rows_changes_nothing():
    rows = correlated(0, 0.9)
    rows[:1000, 0] += 15
    scaler = whitened(rows)
    before = scaler(rows)
    scaler.fit(rows, widen=True)
    np.testing.assert_allclose(scaler(rows), before, atol=1e-4)


def test_jitter_in_an_idle_column_is_not_magnified():
    rows = correlated(0, 0.0)
    rows[3000:, 0] *= 1e-3
    np.testing.assert_allclose(whitened(rows)(rows).std(0), 1, atol=0.05)


def test_a_float64_column_with_a_huge_offset_is_scaled():
    scaler = MlpPolicy(Box(-np.inf, np.inf, (2,), np.float64), Box(-1, 1, (1,))).scaler
    scaler.fit(rows := 1.7e9 + 100 * correlated(0, 0.0).double())
    np.testing.assert_allclose(scaler(rows).std(0), 1, atol=1e-3)
