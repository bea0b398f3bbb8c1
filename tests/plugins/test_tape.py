"""Recorded work, played on other numbers, gives what torch gives on those."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from dualrl_plugins.nn.native.recording import Recording
from dualrl_plugins.nn.native.tape import Tape

SHAPES = [(), (5,), (2, 37), (3, 2, 70, 6)]


def slopes(function):
    def work(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        found = function(x, y)
        return [found, *torch.autograd.grad((found * found).sum(), (x, y), materialize_grads=True)]

    return work


ENTRYWISE = {
    "sums": slopes(lambda x, y: (2 - x).add(y, alpha=3).sub(x, alpha=0.5) * -y),
    "ratios": slopes(lambda x, y: x / (1 + y.square()) + (1 + x.abs()).rsqrt() + 2 / (y.abs() + 1).sqrt()),
    "products": slopes(lambda x, y: x.addcmul(x, y, value=2).addcdiv(x, y.abs() + 1)),
    "curves": slopes(lambda x, y: x.exp() + y.tanh() * x.sigmoid() + y.expm1()),
    "kinks": slopes(lambda x, y: x.relu() + functional.softshrink(y, 0.3) + functional.softshrink(x)),
    "limits": slopes(
        lambda x, y: x.clamp(-0.5, 1).minimum(y) + y.clamp(max=0.1) + x.clamp(-y.abs(), y.abs())
    ),
    "choices": slopes(lambda x, y: x.where(x > y, 0.5).masked_fill((x < 0) & ~(y >= 1) | (x == y), 2)),
    "mixtures": lambda x, y: [x.lerp(y, 0.9), x.lerp(y, 0.1), x.lerp(y, y.sigmoid())],
    "integers": lambda x, y: [
        (9 * x).long() * 3 - (y > 0).long(),
        x.long() / 2,
        x.long() != 0,
        (x > 0) * 1.5,
    ],
    "fills": lambda x, y: [torch.full_like(x, 3), torch.ones(4).add_(1), x.clone().zero_(), x.new_zeros(2)],
    "literals": lambda x, y: torch.tensor([1.0, 2.0]).add_(x.sum()),
}
ALONG_AXES = {
    "sums": slopes(
        lambda x, y: (x * y).sum(0).sum() + x.mean(-1, keepdim=True) + x.sum((0, -1)[: x.dim()]).sum()
    ),
    "extremes": lambda x, y: [x.amax(0), x.amin(-1), x.amax(), x.norm(dim=-1), (x > 0).float().mean(0)],
    "joins": slopes(lambda x, y: torch.cat([torch.stack([x, x * y], -1), x[..., None]], -1)),
    "parts": slopes(lambda x, y: x[..., -4:-1] * x[..., -2, None] + x.transpose(0, -1).contiguous()[1].sum()),
}
ALONG_AXES["gathers"] = lambda x, y: [
    x.gather(-1, (x > y).long()[..., :3]),
    x.gather(0, (x > 0).long()),
    (x > 0).index_select(0, picks := (x.flatten()[:5] > 0).long()),
    x.index_select(-1, picks),
    x[picks - 1],
    x[..., picks],
]
LEFT_TO_TORCH = {
    "functions": slopes(lambda x, y: x.sin() + y.abs().log1p() + x**3 + x.log_softmax(-1)),
    "pairs": slopes(lambda x, y: x.max(-1).values + (x * y).sort(-1).values[..., 0] + x.std(-1)),
    "indices": slopes(
        lambda x, y: x.gather(-1, x.argmax(-1, keepdim=True)) + x[(y.sum() > 0).long()[None]].sum()
    ),
    "types": lambda x, y: [x.double() * 2, x.bfloat16().float(), x.div(0.3, rounding_mode="floor")],
    "in place": lambda x, y: [x.clone().sin_().add_(1), torch.cumsum(x, 0, out=torch.empty_like(x))],
}


def record(work, *inputs):
    recording = Recording()
    with recording.listening():
        results = work(*inputs)
    return recording, results


def replayed(work, shape):
    """The tape, once it has been checked. The second input is broadcast along every other axis."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.ones(shape), torch.ones([size if axis % 2 else 1 for axis, size in enumerate(shape)])
    recording, results = record(work, *inputs)
    assert recording.obstacle is None
    tape = Tape(recording, [results])
    for _ in range(2):
        for tensor in inputs:
            tensor.normal_(generator=generator)
        tape.play()
        torch.testing.assert_close(tape.results, [work(*inputs)], atol=1e-4, rtol=1e-4)
    return tape


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ENTRYWISE)
def test_entrywise_operations_are_compiled(name, shape):
    assert [call.entry.operation for call in replayed(ENTRYWISE[name], shape).left_to_torch] == []


@pytest.mark.parametrize("shape", SHAPES[1:])
@pytest.mark.parametrize("name", ALONG_AXES)
def test_operations_along_axes_are_compiled(name, shape):
    assert [call.entry.operation for call in replayed(ALONG_AXES[name], shape).left_to_torch] == []


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_torch_does_the_rest(name):
    assert replayed(LEFT_TO_TORCH[name], SHAPES[-1]).left_to_torch


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "sigmoid", "relu", "sqrt", "amax", "amin"])
def test_functions_are_exact_to_rounding_and_keep_infinities_and_nan(name):
    sizes = torch.cat([torch.logspace(-30, 30, 500), torch.linspace(0, 88.7, 500)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan, 0])]).view(-1, 4)

    def work(x):
        return [getattr(x, name)(axis) for axis in (0, 1)] if name[0] == "a" else [getattr(x, name)()]

    tape = Tape(*record(work, x))
    tape.play()
    exact = [one.float() for one in work(x.double())]
    torch.testing.assert_close(tape.results, exact, atol=1e-37, rtol=5e-7, equal_nan=True)


def test_long_vectors_are_taken_in_blocks_only_where_that_changes_nothing():
    def work(x, y):
        z = (x * y).add_(x).tanh()
        return [z * z[-1], z.clone().add_(1)[1:] - x[:-1], (z + 1).sin() * 2]

    replayed(work, (70_001,))


def test_an_index_out_of_range_is_an_error():
    index = torch.tensor([0, 2])
    tape = Tape(*record(lambda: torch.ones(3, 20).index_select(0, index)))
    for stray in (3, -1, 2**40):
        index[1] = stray
        with pytest.raises(IndexError):
            tape.play()


def test_changes_in_place_are_undone_and_then_repeated():
    state = torch.arange(6.0).view(2, 3)
    recording, _ = record(lambda: (state[:, 1].mul_(2), state[0].cumsum_(0)))
    recording.undo()
    tape = Tape(recording, [])
    tape.play()
    state.share_memory_()  # which moves it
    tape.play()
    assert state.tolist() == [[0, 4, 8], [3, 16, 5]]


def test_a_decaying_average_reaches_zero_rather_than_the_slow_subnormal_numbers():
    average, zero = torch.ones(20), torch.zeros(20)
    tape = Tape(*record(lambda: average.lerp_(zero, 0.1)))
    for _ in range(1100):
        tape.play()
    assert not average.any()


def test_random_numbers_are_drawn_anew():
    with torch.random.fork_rng():
        tape = Tape(*record(lambda: torch.randn(9) * 2))
        torch.manual_seed(1)
        tape.play()
        torch.manual_seed(1)
        assert tape.results.equal(torch.randn(9) * 2)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x * float(x[0]),
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x * x.tolist()[0],
        lambda x: x * np.asarray(x).sum().item(),
        lambda x: x + torch.from_numpy(np.ones(3)),
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: x.to_sparse(),
    ],
)
def test_work_that_a_tape_could_not_repeat_is_noticed(work):
    assert record(work, torch.ones(3))[0].obstacle
