"""Minibatches in the units that networks work in."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from dualrl_plugins.data.fields import count_rows
from dualrl_plugins.data.replay import Replay, Transitions, map_leaves
from dualrl_plugins.interfaces.objective import Batch, Objective
from dualrl_plugins.nn.policies import NeuralPolicy
from dualrl_plugins.solvers.episodes import Episodes
from dualrl_plugins.solvers.scales import Scales

if TYPE_CHECKING:
    from dualrl_plugins.nn.native.tape import Tape

BLOCK_NUMBERS = {"cpu": 2**17}  # gathering this much at once pays for its overhead and stays in cache
GPU_BLOCK_NUMBERS = 2**21
SEED_STRIDE = 0x9E3779B1  # between blocks. A generator may keep only a seed's lowest 32 bits


def map_batch(function: Any, *batches: Batch) -> Batch:
    return Batch(*(map_leaves(function, *fields) for fields in zip(*batches, strict=True)))


class Favoured(NamedTuple):
    """Rows that fill a `share` of each batch, and carry the share `weight` of its reference, if given."""

    slots: Tensor
    share: float
    weight: float | None = None


class _Uncopied(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Uncopied, ()  # a copy's tensors lie elsewhere


class Feed:
    """Hands out numbered batches, which it makes a block at a time."""

    _key: tuple | None = None

    def block(self, number: int, count: int) -> Batch:
        """`count` batches, with fields of shape (count, runs, rows, ...)."""
        raise NotImplementedError

    def key(self) -> tuple[int, ...]:
        """How many batches a block has, then all else that its contents depend on."""
        raise NotImplementedError

    def locate(self, number: int) -> tuple[Batch, int]:
        """The block that holds a batch, and its position there."""
        count, *rest = self.key()
        block, position = divmod(number, count)
        if self._key != (key := (block, count, *rest)):
            self._key, self._block = key, self.block(block, count)
        return self._block, position

    def get(self, number: int) -> Batch:
        block, position = self.locate(number)
        return map_batch(lambda leaf: leaf[position], block)


class Batches(Feed):
    """Batch number n depends only on the seed, on n and on the data, so a resumed run sees the same ones."""

    def __init__(
        self, replay: Replay, policy: NeuralPolicy, objective: Objective, scales: Scales, size: int
    ) -> None:
        self.replay, self.size, self._policy, self._objective, self._scales = (
            replay,
            size,
            policy,
            objective,
            scales,
        )
        self.seed = 0
        self.starts: Any = None  # raw start observations, as tensors
        self.start_masks: Tensor | None = None
        self.favoured: Favoured | None = None
        self._taped = _Uncopied()
        self._generator = torch.Generator(policy.device)
        numbers = BLOCK_NUMBERS.get(policy.device.type, GPU_BLOCK_NUMBERS)
        self._per_block = 1 if policy.extractor else max(numbers // (size * (policy.n_features + 8)), 1)

    @cached_property
    def episodes(self) -> Episodes:
        return Episodes(
            self.replay, self._policy.device, self._objective.reference_share, self._scales.reward_bounds
        )

    def key(self) -> tuple[int, ...]:
        """While the data grows, no batch is drawn ahead of time."""
        return 1 if self._objective.progress.online else self._per_block, self.seed, self._scales.version

    def block(self, number: int, count: int) -> Batch:
        tape = self._tape(count) if number else None  # a short run does not repay a recording
        self._generator.manual_seed((self.seed + SEED_STRIDE * number) % 2**63)
        if tape is None:
            return self._make(count)
        tape.play()
        return map_batch(torch.clone, Batch(*tape.results))

    def _tape(self, count: int) -> Tape | None:
        """`_make` as machine code, while the data and its scaling stand still."""
        policy = self._policy
        if self._objective.progress.online or policy.extractor or policy.device.type != "cpu":
            return None
        from dualrl_plugins.nn.native.tape import record  # loads LLVM, which acting can do without

        held = [
            self.starts,
            self.start_masks,
            self.favoured and self.favoured.slots,
            *policy.scaler.buffers(),
        ]
        key = count, self.size, self._scales.version, self.replay.n_added, *map(id, held)
        if self._taped.get("key") != key:
            self._make(1)  # fills the caches
            self._taped = _Uncopied(key=key, held=held, tape=record(lambda: self._make(count)))
        return self._taped["tape"]

    def _make(self, count: int) -> Batch:
        size, favoured = self.size, self.favoured
        first = 0 if favoured is None or size < 2 else math.ceil(favoured.share * size)
        slots = self._draw(len(self.replay), count * (size - first)).view(count, -1)
        if favoured is not None and first:
            chosen = favoured.slots.index_select(0, self._draw(len(favoured.slots), count * first))
            slots = torch.cat([chosen.view(count, first), slots], 1)
        batch = map_batch(lambda leaf: leaf.unflatten(0, (count, 1, size)), self._gather(slots.view(-1)))
        if favoured is not None and first and favoured.weight is not None and batch.weights is not None:
            batch.weights[..., :first] = favoured.weight * size / first
            batch.weights[..., first:] = (1 - favoured.weight) * size / (size - first)
        return batch

    def _draw(self, limit: int, count: int) -> Tensor:
        return torch.randint(limit, (count,), generator=self._generator, device=self._policy.device)

    def _gather(self, slots: Tensor) -> Batch:
        policy, needs, rows = self._policy, self._objective.needs, self.replay.take(slots)
        fields = {
            "features": policy.scaler(rows.observations),
            "actions": policy.actor.from_env(rows.actions),
        }
        fields["masks"] = rows.action_masks
        if needs & {"rewards", "discounts", "next_features", "next_actions", "costs"}:
            fields |= self._outcomes(slots, rows, fields["features"])
        if needs & {"noise", "next_noise"}:
            shape = (len(slots), policy.actor.size)
            for name in ("noise", "next_noise"):
                fields[name] = torch.randn(shape, generator=self._generator, device=policy.device)
        if "start_features" in needs and self.starts is not None:
            chosen = self._draw(count_rows(self.starts), len(slots))
            fields["start_features"] = policy.scaler(map_leaves(lambda leaf: leaf[chosen], self.starts))
            fields["start_masks"] = None if self.start_masks is None else self.start_masks[chosen]
        if "groups" in needs:
            fields["groups"] = self.episodes.groups(slots)
        if "weights" in needs:
            fields["weights"] = self.episodes.weights(slots)
        return Batch(**fields)

    def _outcomes(self, slots: Tensor, rows: Transitions, features: Any) -> dict[str, Any]:
        """What follows each of `rows`, up to `n_steps` on in its episode."""
        objective, policy = self._objective, self._policy
        rewards, costs, discounts = self._step(slots, rows)
        for _ in range(objective.n_steps - 1 if self.replay.n_offline else 0):
            goes_on = self.episodes.continues(slots)
            slots = slots + goes_on
            rows, reach = self.replay.take(slots), discounts * goes_on
            reward, cost, discount = self._step(slots, rows)
            rewards = rewards + reach * reward
            costs = None if costs is None or cost is None else costs + reach[:, None] * cost
            discounts = torch.where(goes_on, discounts * discount, discounts)
        known = rows.next_observations is not None
        fields = {
            "rewards": rewards,
            "costs": costs,
            "discounts": discounts if known else torch.zeros_like(discounts),
            "next_features": policy.scaler(rows.next_observations) if known else features,
            "next_masks": rows.next_action_masks,
        }
        if "next_actions" in objective.needs:
            goes_on = self.episodes.continues(slots)
            following = policy.actor.from_env(self.replay.data.actions[slots + goes_on])
            fields |= {"next_actions": following, "continues": goes_on.float()}
        return fields

    def _step(self, slots: Tensor, rows: Transitions) -> tuple[Tensor, Tensor | None, Tensor]:
        needs, discounts = self._objective.needs, self._objective.progress.gamma * ~rows.terminations
        rewards = 0 * discounts
        if "rewards" in needs:
            usual = rows.rewards.clamp(*self._scales.reward_bounds)
            rewards = self._scales.rewards(
                usual.where(slots < self.replay.n_offline, rows.rewards), discounts
            )
        costs = rows.costs.reshape(len(discounts), -1).float() if "costs" in needs else None
        return rewards, costs, discounts


class StackedBatches(Feed):
    """Each run's own batches, side by side."""

    def __init__(self, feeds: Sequence[Feed]) -> None:
        self._feeds, self._fixed = feeds, feeds[0].key()

    def key(self) -> tuple[int, ...]:
        return self._fixed

    def block(self, number: int, count: int) -> Batch:
        return map_batch(
            lambda *runs: torch.cat(runs, 1), *(feed.block(number, count) for feed in self._feeds)
        )
