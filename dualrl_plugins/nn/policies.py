"""What an agent acts with: a table or a network, behind Stable-Baselines3's `predict`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import Tensor, nn

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.spaces import Indexer, is_finite, is_tabular
from dualrl_plugins.data.replay import map_leaves
from dualrl_plugins.nn.actors import DiscreteActor, make_actor
from dualrl_plugins.nn.scaling import make_scaler

MAX_TABLE_ENTRIES = 200_000_000


def as_batch(observation: Any, space: spaces.Space) -> tuple[Any, bool]:
    """`observation` as arrays with a leading batch axis, and whether it came without one."""
    if isinstance(space, spaces.Dict):
        if not isinstance(observation, dict) or not observation.keys() >= space.keys():
            raise ValueError(f"The observation must be a dict with the keys {list(space)}.")
        parts = {key: as_batch(observation[key], part) for key, part in space.items()}
        return {key: batch for key, (batch, _) in parts.items()}, all(one for _, one in parts.values())
    if isinstance(observation, tuple):
        if any(isinstance(part, dict) for part in observation):
            raise ValueError("Pass the observation alone: `obs, info = env.reset()`.")
        if isinstance(space, spaces.Tuple):
            observation = np.stack(observation, axis=-1)  # a VecEnv gives one array for each part
    shape = (len(space),) if isinstance(space, spaces.Tuple) else space.shape
    array = np.asarray(observation)
    if array.shape == shape:
        return array[None], True
    if array.shape[1:] != shape:
        raise ValueError(f"An observation of shape {array.shape} is neither in {space} nor a batch of them.")
    return array, False


class Policy(nn.Module):
    """`forward` maps a batch of raw observations, as tensors, to the env's deterministic actions."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.rng = np.random.default_rng()

    def act(self, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        """The env's actions for a NumPy batch: drawn with `rng`, or the likeliest without one."""
        raise NotImplementedError

    def probabilities(self, observations: Any) -> np.ndarray:
        """π(·|s) for a NumPy batch, shape (batch, actions)."""
        raise NotImplementedError

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        batch, single = as_batch(observation, self.observation_space)
        actions = self.act(batch, None if deterministic else self.rng)
        return actions[0] if single else actions, state  # a NumPy scalar hashes; a 0-d array would not

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)


def draw_rows(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One column index for each row of `probabilities`."""
    return (probabilities / rng.standard_exponential(probabilities.shape)).argmax(1)


class TabularPolicy(Policy):
    """`table[s, a]` is π(a|s) and `state_values[s]` is V(s). Both are NumPy arrays, written in place."""

    def __init__(self, observation_space: spaces.Space, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        if not is_tabular(observation_space, action_space):
            raise ValueError(
                "TabularPolicy needs Discrete observations (or a Tuple of them) and Discrete actions, "
                f"not {observation_space} and {action_space}. Use MlpPolicy."
            )
        self.index = Indexer(observation_space)
        self.n_states, self.n_actions = self.index.size, int(action_space.n)
        self.first_action = int(action_space.start)
        if self.n_states * self.n_actions > MAX_TABLE_ENTRIES:
            raise ValueError(
                f"A table of {self.n_states:,} states and {self.n_actions:,} actions is past the limit "
                f"of {MAX_TABLE_ENTRIES:,} entries. Use MlpPolicy."
            )
        uniform = torch.full((self.n_states, self.n_actions), 1 / self.n_actions, dtype=torch.float64)
        self.register_buffer("_table", uniform)
        self.register_buffer("_state_values", torch.zeros(self.n_states, dtype=torch.float64))

    @property
    def table(self) -> np.ndarray:
        return self._buffers["_table"].numpy()  # type: ignore[union-attr]

    @property
    def state_values(self) -> np.ndarray:
        return self._buffers["_state_values"].numpy()  # type: ignore[union-attr]

    def probabilities(self, observations: Any) -> np.ndarray:
        return self.table.take(self.index(observations), axis=0)

    def act(self, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        rows = self.probabilities(observations)
        columns = rows.argmax(1) if rng is None else draw_rows(rows, rng)
        return columns + self.first_action if self.first_action else columns

    def forward(self, observations: Tensor) -> Tensor:
        offsets = observations.reshape(observations.shape[0], -1) - torch.tensor(self.index.starts)
        states = (offsets * torch.tensor(self.index.strides)).sum(1)
        return self.get_buffer("_table")[states].argmax(1) + self.first_action


class NeuralPolicy(Policy):
    """Raw observations pass through `scaler`, then `extractor` (to `n_features`), then `actor`."""

    default_extractor: type[BaseFeaturesExtractor] | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: Sequence[int] = (128, 128),
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.check_space(observation_space)
        if not isinstance(net_arch, list | tuple):
            raise ValueError(f"net_arch must be a list of layer widths, such as [64, 64], not {net_arch!r}.")
        self.net_arch = [check_count("Each width in net_arch", width) for width in net_arch]
        self.activation: Callable = torch.relu if activation_fn is nn.ReLU else activation_fn().forward
        extractor_class = features_extractor_class or self.default_extractor
        self.scaler = make_scaler(observation_space, keep_images=extractor_class is not None)
        self.extractor: nn.Module | None = None
        if extractor_class is None:
            self.n_features = spaces.flatdim(self.scaler.space)
        else:
            scaled = {"normalized_image": True} if extractor_class in (NatureCNN, CombinedExtractor) else {}
            self.extractor = extractor_class(self.scaler.space, **scaled | (features_extractor_kwargs or {}))
            self.n_features = self.extractor.eval().features_dim
        self.actor = make_actor(action_space, [self.n_features, *self.net_arch], self.activation)
        self._finite = Indexer(observation_space) if is_finite(observation_space) else None
        self.device = torch.device("cpu")

    def check_space(self, space: spaces.Space) -> None:
        """Raise `ValueError` unless this kind of policy reads `space`."""

    def place(self, device: torch.device) -> None:
        self.device = device
        self.to(device)

    def extract(self, scaled: Any) -> Tensor:
        return scaled if self.extractor is None else self.extractor(scaled)

    def features(self, observations: Any) -> Tensor:
        return self.extract(self.scaler.forward(observations))

    def forward(self, observations: Any) -> Tensor:
        actor = self.actor
        return actor.to_env(actor.mode(self.features(observations)))

    def tensors(self, observations: Any) -> Any:
        """A NumPy batch on this policy's device, checked."""
        if self._finite is not None:
            self._finite(observations)
        return map_leaves(self._tensor, observations)

    def _tensor(self, array: np.ndarray) -> Tensor:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError("The observation holds NaN or an infinity.")
        return torch.from_numpy(array.copy()).to(self.device)  # the copy has plain strides and is writable

    def probabilities(self, observations: Any) -> np.ndarray:
        if not isinstance(self.actor, DiscreteActor):
            raise ValueError(f"Action probabilities need Discrete actions, not {self.action_space}.")
        with torch.inference_mode():
            logits = self.actor(self.features(self.tensors(observations))).log_probabilities
        return logits.double().softmax(1).cpu().numpy()

    def act(self, observations: Any, rng: np.random.Generator | None) -> np.ndarray:
        with torch.inference_mode():
            if rng is None:
                return self.forward(self.tensors(observations)).cpu().numpy()
            generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**62)))
            distribution = self.actor(self.features(self.tensors(observations)))
            return self.actor.to_env(distribution.sample(generator)).cpu().numpy()


class MlpPolicy(NeuralPolicy):
    def check_space(self, space: spaces.Space) -> None:
        if isinstance(space, spaces.Dict):
            raise ValueError("MlpPolicy cannot read Dict observations. Use MultiInputPolicy.")


class CnnPolicy(NeuralPolicy):
    default_extractor = NatureCNN

    def check_space(self, space: spaces.Space) -> None:
        if not is_image_space(space):
            raise ValueError(f"CnnPolicy needs uint8 images in [0, 255], not {space}. Use MlpPolicy.")


class MultiInputPolicy(NeuralPolicy):
    default_extractor = CombinedExtractor

    def check_space(self, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Dict):
            raise ValueError(f"MultiInputPolicy needs Dict observations, not {space}. Use MlpPolicy.")


POLICIES = {policy.__name__: policy for policy in (TabularPolicy, MlpPolicy, CnnPolicy, MultiInputPolicy)}
