import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dualrl_plugins import get

each_divergence = pytest.mark.parametrize("name", ["chi2", "soft_chi2", "kl", "hellinger", "js"])


def doubles(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "at_zero", "at_four"),
    [
        ("chi2", 1, 9),
        ("soft_chi2", 1, 4.5),
        ("kl", 1, 4 * math.log(4) - 3),
        ("reverse_kl", 1, 4 * math.log(4) - 3),
        ("hellinger", 1, 1),
        ("js", math.log(2), 4 * math.log(4) - 5 * math.log(2.5)),
    ],
)
def test_generators_have_their_known_values(name, at_zero, at_four):
    assert_close(get("divergence", name)().penalty(doubles(0, 1, 4)), doubles(at_zero, 0, at_four))


@each_divergence
@given(st.floats(-10, 4))
def test_ratio_inverts_the_slope(name, log_x):
    divergence, x = get("divergence", name)(), doubles(math.exp(log_x), 1)
    slope, curvature = divergence.derivatives(x)
    assert_close(divergence.ratio(slope), x)
    assert slope[1] == 0
    assert (curvature > 0).all()


@each_divergence
def test_derivatives_match_finite_differences(name):
    divergence, x, step = get("divergence", name)(), doubles(0.1, 0.7, 1.5, 9), 1e-4
    below, at, above = (divergence.f(x + shift) for shift in (-step, 0, step))
    expected = (above - below) / (2 * step), (above - 2 * at + below) / step**2
    assert_close(divergence.derivatives(x), expected, rtol=1e-4, atol=1e-6)


@each_divergence
@given(st.floats(-5, 0.6))
def test_the_conjugate_is_a_maximum_and_its_slope_is_the_ratio(name, number):
    divergence, y = get("divergence", name)(), doubles(number).requires_grad_()
    conjugate = divergence.positive_conjugate(y)
    x = torch.linspace(0, 4, 20_001, dtype=torch.float64) ** 2
    assert -1e-12 <= conjugate - (x * y - divergence.penalty(x)).max() <= 1e-5  # Fenchel-Young, and tight
    difference = (divergence.positive_conjugate(y + 1e-6) - divergence.positive_conjugate(y - 1e-6)) / 2e-6
    assert_close(torch.autograd.grad(conjugate, y)[0], divergence.ratio(y))
    assert_close(difference, divergence.ratio(y), rtol=1e-5, atol=1e-5)


def test_chi2_has_two_conjugates_that_part_below_minus_two():
    chi2, y = get("divergence", "chi2")(), doubles(-6, -2, 2)
    assert_close(chi2.conjugate(y), doubles(3, -1, 3))
    assert_close(chi2.positive_conjugate(y), doubles(-1, -1, 3))


@pytest.mark.parametrize("name", ["hellinger", "js"])
def test_a_bounded_conjugate_is_infinite_from_its_bound(name):
    divergence = get("divergence", name)()
    assert (divergence.positive_conjugate(divergence.upper_bound + doubles(0, 5)) == math.inf).all()


@each_divergence
def test_very_negative_advantages_stay_finite_in_float32(name):
    divergence, y = get("divergence", name)(), torch.tensor([-1e30, -200.0], requires_grad=True)
    conjugate = divergence.positive_conjugate(y)
    assert conjugate.dtype == torch.float32
    assert_close(conjugate, -divergence.penalty(torch.zeros(2)), rtol=0, atol=0.01)
    assert torch.autograd.grad(conjugate.sum(), y)[0].isfinite().all()
