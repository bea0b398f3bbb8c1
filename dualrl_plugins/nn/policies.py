"""The policies that are networks, and every policy by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from torch import Tensor, nn

from dualrl_plugins.core.checks import check_count
from dualrl_plugins.core.spaces import Indexer, is_finite
from dualrl_plugins.data.replay import map_leaves
from dualrl_plugins.nn.actors import DiscreteActor, make_actor
from dualrl_plugins.nn.distributions import Distribution, by_part
from dualrl_plugins.nn.mlp import Activation
from dualrl_plugins.nn.policy import Policy
from dualrl_plugins.nn.scaling import make_scaler
from dualrl_plugins.nn.tabular_policy import TabularPolicy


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
        self.activation: Activation = torch.relu_ if activation_fn is nn.ReLU else activation_fn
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
        if device.type == "mps":
            raise ValueError('Apple GPUs lack the float64 that scaling needs. Pass device="cpu".')
        self.device = device
        self.to(device)

    def extract(self, scaled: Any) -> Tensor:
        return scaled if self.extractor is None else self.extractor(scaled)

    def features(self, observations: Any) -> Tensor:
        return self.extract(self.scaler.forward(observations))

    def forward(self, observations: Any, masks: Tensor | None = None) -> Tensor:
        actor = self.actor
        return actor.to_env(actor.mode(self.features(observations), masks))

    def tensors(self, observations: Any) -> Any:
        """A NumPy batch on this policy's device, checked."""
        if self._finite is not None:
            self._finite(observations)
        return map_leaves(self._tensor, observations)

    def _tensor(self, array: np.ndarray) -> Tensor:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError("The observation holds NaN or an infinity.")
        return torch.from_numpy(array.copy()).to(self.device)  # the copy has plain strides and is writable

    def _distribution(self, observations: Any, masks: np.ndarray | None) -> Distribution:
        return self.actor(self.features(self.tensors(observations)), map_leaves(self._tensor, masks))

    def probabilities(self, observations: Any, masks: np.ndarray | None = None) -> np.ndarray:
        """For MultiDiscrete actions, each part's probabilities lie side by side."""
        if not isinstance(self.actor, DiscreteActor):
            raise ValueError(f"Action probabilities need discrete actions, not {self.action_space}.")
        with torch.inference_mode():
            rounded = self._distribution(observations, masks).mean().double()
            exact = by_part(lambda part: part / part.sum(1, keepdim=True), rounded, self.actor.sizes)
        return exact.cpu().numpy()

    def act(
        self, observations: Any, rng: np.random.Generator | None, masks: np.ndarray | None = None
    ) -> np.ndarray:
        with torch.inference_mode():
            if rng is None:
                allowed = None if masks is None else self._tensor(masks)
                return self.forward(self.tensors(observations), allowed).cpu().numpy()
            generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**62)))
            return self.actor.to_env(self._distribution(observations, masks).sample(generator)).cpu().numpy()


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
