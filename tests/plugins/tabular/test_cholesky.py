import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from dualrl_plugins import solve
from dualrl_plugins.tabular import normal
from dualrl_plugins.tabular.cholesky import Cholesky


@given(st.integers(0, 999), st.integers(1, 300), st.sampled_from([0.002, 0.01, 0.3]))
def test_the_factor_solves_what_a_dense_solver_does(seed, size, density):
    rng = np.random.default_rng(seed)
    links = rng.normal(size=(size, 2 * size)) * (rng.random((size, 2 * size)) < density)
    matrix = np.hstack([np.eye(size), links])
    cholesky = Cholesky(sparse.csr_array(matrix))
    for _ in range(2):
        weights, rhs = rng.uniform(0.1, 10, 3 * size), rng.normal(size=size)
        product = matrix * weights @ matrix.T
        cholesky.factorise(weights, product.diagonal())
        assert_allclose(cholesky.solve(rhs), np.linalg.solve(product, rhs), atol=1e-10)


def test_conjugate_gradients_give_way_to_the_factor(random_mdp, monkeypatch):
    mdp = random_mdp(n_states=1100, n_actions=2, successors=2)
    iterated = solve(mdp, 0.9, "kl")
    monkeypatch.setattr(normal, "UNFACTORISED_STEPS", 2)
    assert solve(mdp, 0.9, "kl").objective == pytest.approx(iterated.objective, abs=1e-10)
