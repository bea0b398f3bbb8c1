import numpy as np
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from dualrl_plugins.policies import MlpPolicy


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
