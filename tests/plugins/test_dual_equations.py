import pytest
import torch

from dualrl_plugins import get
from dualrl_plugins.losses import Estimates, Weighting, dual_losses, soft_value

GAMMA, ALPHA, S, A = 0.9, 0.7, 3, 2


@pytest.fixture
def draws():
    """Q, log π, rewards, transition chances and d^O."""
    generator = torch.Generator().manual_seed(0)
    q, logits, rewards, chances, mass = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((S, A), (S, A), (S, A), (S, A, S), (S * A,))
    )
    return q.requires_grad_(), logits.log_softmax(1), rewards, chances.softmax(2), mass.softmax(0)


def full_gradient(q, log_policy, rewards, chances, mass, weighting, alpha, entropy=0.0, initial=None):
    values = soft_value(q, log_policy, entropy)
    start = None if initial is None else (1 - GAMMA) * initial @ values
    estimates = Estimates(
        values.repeat_interleave(A), q.flatten(), GAMMA * (chances @ values).flatten(), start
    )
    weights = weighting((rewards.flatten() + estimates.successor - estimates.anchor).detach() / alpha)
    return torch.autograd.grad(sum(dual_losses(estimates, weights, mass, follows_flow=True)), q)[0]


@pytest.mark.parametrize("name", ["chi2", "kl", "soft_chi2"])
def test_the_losses_have_the_gradient_of_the_objective(draws, name):
    q, log_policy, rewards, chances, mass = draws
    divergence, initial = get("divergence", name)(), torch.tensor([0.2, 0.8, 0], dtype=torch.float64)

    def objective(q):
        values = (log_policy.exp() * q).sum(1)
        y = ((rewards + GAMMA * chances @ values - q) / ALPHA).flatten()
        ratios = divergence.ratio(y)
        return (1 - GAMMA) * initial @ values + ALPHA * mass @ (ratios * y - divergence.f(ratios))

    steps = 1e-6 * torch.eye(S * A, dtype=torch.float64).view(-1, S, A)
    slopes = torch.stack([objective(q + step) - objective(q - step) for step in steps]) / 2e-6
    found = full_gradient(*draws, Weighting(divergence, 1e9), ALPHA, initial=initial)
    torch.testing.assert_close(found.flatten(), slopes, atol=1e-6, rtol=1e-6)


def test_chi2_dual_q_is_the_cql_loss(draws):
    q, log_policy, rewards, chances, mass = draws
    values = (log_policy.exp() * q).sum(1)
    errors = rewards + GAMMA * chances @ values - q
    cql = mass @ (values[:, None] - q + errors**2 / (4 * ALPHA)).flatten()
    found = full_gradient(*draws, Weighting(get("divergence", "chi2")(), 100, signed=True), ALPHA)
    torch.testing.assert_close(found, torch.autograd.grad(cql, q)[0])


def test_chi2_imitation_is_cloning_plus_a_squared_td_term(draws):
    (q, _, rewards, chances, mass), entropy = draws, 0.3
    log_policy, values = (q / entropy).log_softmax(1), entropy * (q / entropy).logsumexp(1)
    loss = mass @ (-entropy * log_policy + (GAMMA * chances @ values - q) ** 2 / 4).flatten()
    weighting = Weighting(get("divergence", "chi2")(), 100, signed=True)
    found = full_gradient(q, log_policy.detach(), 0 * rewards, chances, mass, weighting, 1.0, entropy)
    torch.testing.assert_close(found, torch.autograd.grad(loss, q)[0])


@pytest.mark.parametrize("name", ["chi2", "kl", "hellinger", "js"])
def test_weights_stop_at_their_cap(name):
    weights = Weighting(get("divergence", name)(), 50)(torch.tensor([0, 1e6], dtype=torch.float64))
    assert weights.tolist() == pytest.approx([1, 50])
