import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.sparse.linalg import splu

from dualrl_plugins import TabularMDP, solve
from dualrl_plugins.tabular import interior
from dualrl_plugins.tabular.linalg import normal, ordering
from dualrl_plugins.tabular.linalg.cholesky import Cholesky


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


def lattice(*sides):
    """Each node is linked to itself and its eight neighbours."""
    lines = [sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(side, side)) for side in sides]
    return sparse.csr_array(sparse.kron(*lines))


def test_a_separator_is_the_narrowest_place_between_the_ends():
    row, column = np.divmod(np.arange(300), 10)
    kept = np.flatnonzero((row != 12) | (column < 3))  # a wall with a door
    graph = lattice(30, 10)[kept][:, kept]
    near, between, far = ordering.separate(graph, np.arange(len(kept)))
    assert kept[between].tolist() == [120, 121, 122] and not graph[near][:, far].nnz


def test_dissection_orders_every_node_and_fills_in_less_than_a_band():
    graph = sparse.block_diag([lattice(60, 60), lattice(20, 20), sparse.eye_array(1500)], format="csr")
    order = ordering.nested_dissection(graph)
    assert sorted(order) == list(range(graph.shape[0]))
    system = (graph + 9 * sparse.eye_array(len(order))).tocsc()
    banded, dissected = (splu(part, "NATURAL").L.nnz for part in (system, system[order][:, order]))
    assert dissected < 0.7 * banded


def test_conjugate_gradients_give_way_to_the_factor(random_mdp, monkeypatch):
    mdp = random_mdp(n_states=1100, n_actions=2, successors=2)
    iterated = solve(mdp, 0.9, "kl")
    monkeypatch.setattr(normal, "UNFACTORISED_STEPS", 2)
    assert solve(mdp, 0.9, "kl").objective == pytest.approx(iterated.objective, abs=1e-10)


def test_merged_panels_solve_a_lattice_and_pass_over_an_equation_that_is_given_twice():
    rng = np.random.default_rng(0)
    matrix = lattice(30, 30)
    matrix.data = rng.normal(size=matrix.nnz)
    matrix = sparse.hstack([matrix, sparse.eye_array(900)], format="csr")
    matrix = matrix[[*range(900), *range(0, 900, 7)]]
    product, cholesky = matrix @ matrix.T, Cholesky(matrix)
    cholesky.factorise(np.ones(1800), product.diagonal() * (1 - 1e-14))
    rhs = product @ rng.normal(size=matrix.shape[0])
    assert_allclose(product @ cholesky.solve(rhs), rhs, atol=1e-8)


@pytest.mark.parametrize("divergence", ["chi2", "kl"])
def test_correctors_reach_the_same_optimum_with_fewer_factors(divergence, monkeypatch):
    mdp = TabularMDP.from_env(gymnasium.make("dualrl_envs:dualrl/DiscreteMountainCar-v0", bins=25))
    factorise, calls = Cholesky.factorise, []
    monkeypatch.setattr(Cholesky, "factorise", lambda *given: calls.append(factorise(*given)))
    plain, count = solve(mdp, 0.99, divergence), len(calls)
    monkeypatch.setattr(interior, "SOLVES_PER_CORRECTOR", 1e-9)
    corrected = solve(mdp, 0.99, divergence)
    assert len(calls) - count < 0.9 * count
    assert_allclose(corrected.occupancy, plain.occupancy, atol=1e-8)
    assert corrected.gap < 1e-10
