import subprocess
import sys

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dualrl_plugins.nn.mlp import COMPILED, MLP, run_layers, swish
from dualrl_plugins.nn.native import kernels

WIDTHS = st.sampled_from([1, 3, 16, 23, 64, 70, 130])
ROWS = st.sampled_from([1, 2, 6, 9, 17, 50])


def both_ways(sizes, rows, count, normalise, frozen=False, activation=torch.relu_):
    """The inputs, then the outputs of the compiled passes and those of torch's layers in float64."""
    with torch.random.fork_rng():
        torch.manual_seed(rows)
        network = MLP(sizes, activation, count=count, normalise=normalise)
        x = torch.randn(count, rows, sizes[0], requires_grad=True)
    ours = network(x, frozen=frozen)
    assert "Passes" in ours.grad_fn.name()
    theirs = x.double()
    for depth, (weight, bias) in enumerate(zip(network.layers[::2], network.layers[1::2], strict=True)):
        if depth:
            theirs = torch.layer_norm(theirs, theirs.shape[-1:]) if normalise else theirs
            theirs = theirs * theirs.sigmoid() if activation is swish else theirs.relu()
        theirs = theirs @ weight.double() + bias
    return [x] if frozen else [x, *network.layers], ours, theirs.float()


@settings(phases=[Phase.generate])
@given(st.tuples(*[WIDTHS] * 4), ROWS, st.integers(1, 3), st.sampled_from(list(COMPILED)), st.booleans())
def test_outputs_and_gradients_are_torchs(sizes, rows, count, kind, frozen):
    inputs, ours, theirs = both_ways(sizes, rows, count, kind[1], frozen, kind[0])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(outputs.sin().sum(), inputs) for outputs in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_gradient_can_be_differentiated_again():
    (x, first, *_), ours, theirs = both_ways([3, 20, 20, 1], 5, 2, True)
    slopes = [torch.autograd.grad(outputs.sum(), x, create_graph=True)[0] for outputs in (ours, theirs)]
    torch.testing.assert_close(*(torch.autograd.grad(slope.square().sum(), first) for slope in slopes))


@pytest.mark.parametrize("normalise", [False, True])
def test_a_pass_without_gradients_is_the_same_and_lets_nan_through(normalise):
    network, x = MLP([2, 8, 8, 1], count=2, normalise=normalise), torch.ones(2, 3, 2)
    x[1, 0, 0] = torch.nan
    with torch.no_grad():
        torch.testing.assert_close(
            network(x), run_layers(network.layers, x, torch.relu, normalise), equal_nan=True
        )


@pytest.mark.parametrize("shape", [(2, 3, 9), (3, 3, 2), (2, 3, 2, 1)])
def test_inputs_that_do_not_fit_are_refused(shape):
    with pytest.raises(RuntimeError):
        MLP([2, 8, 8, 1], count=2)(torch.ones(shape))


@pytest.mark.skipif(not kernels.FEATURES.get("avx512f"), reason="the other tests run on narrow registers")
def test_a_processor_without_avx512_gets_the_same():
    script = f"""
import runpy, torch
from llvmlite import binding
binding.get_host_cpu_name, binding.get_host_cpu_features = lambda: "haswell", binding.targets.FeatureMap
both_ways = runpy.run_path({__file__!r})["both_ways"]
inputs, *outputs = both_ways([11, 40, 21, 5], 50, 2, True)
torch.testing.assert_close(*outputs)
slopes = [torch.autograd.grad(one.sin().sum(), inputs) for one in outputs]
torch.testing.assert_close(*slopes, atol=1e-3, rtol=0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
