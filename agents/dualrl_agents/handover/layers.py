"""An agent's policy in Stable-Baselines3's terms.

The classes here are made inside functions. Stable-Baselines3's file then holds them whole, and not by
name, so it loads where this library is not installed.
"""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from dualrl_plugins.nn.scaling import ByKey, Standardise
from dualrl_plugins.nn.tabular_policy import TabularPolicy

MIN_PROBABILITY = 1e-3  # of a table's actions. At 0, no gradient could raise one

type Layers = list[tuple[Tensor, Tensor]]  # weights of shape (outputs, inputs), and biases


def actor_layers(policy: Any) -> Layers:
    """The perceptron from the policy's features to its logits, or to its mean action before tanh."""
    if isinstance(policy, TabularPolicy):
        logits = np.log(policy.table + MIN_PROBABILITY / policy.n_actions)
        return [(torch.tensor(logits.T).float(), torch.zeros(policy.n_actions))]
    layers = [layer.detach()[0].cpu() for layer in policy.actor.net.layers]
    return [(weight.T, bias[0]) for weight, bias in zip(layers[::2], layers[1::2], strict=True)]


def activation_of(policy: Any) -> nn.Module:
    activation = None if isinstance(policy, TabularPolicy) else policy.actor.net.activation
    return activation if isinstance(activation, nn.Module) else nn.ReLU()


def linear_layers(*modules: nn.Module) -> list[nn.Linear]:
    return [layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def write(layers: Layers, activation: nn.Module, *modules: nn.Module) -> None:
    """Make `modules`, one after another, the perceptron that `layers` describes."""
    for linear, (weight, bias) in zip(linear_layers(*modules), layers, strict=True):
        linear.weight.copy_(weight)
        linear.bias.copy_(bias)
    for module in modules:
        for layer in module.modules():
            if type(layer) is type(activation):
                layer.load_state_dict(activation.state_dict())


def extractor_settings(policy: Any) -> dict[str, Any]:
    """The `policy_kwargs` for an extractor that gives the agent's features. Its scaling never learns."""
    if isinstance(policy, TabularPolicy):
        return {}

    class Standardised(nn.Module):
        def __init__(self, scaler: Any) -> None:
            super().__init__()
            for name in ("mean", "spread", "limit", "whitening"):
                self.register_buffer(name, copy.deepcopy(getattr(scaler, name)))

        def forward(self: Any, rows: Tensor) -> Tensor:
            scaled = ((rows.flatten(1) - self.mean) / self.spread).float().clamp(*self.limit)
            return scaled if self.whitening is None else scaled @ self.whitening

    class Features(BaseFeaturesExtractor):
        def __init__(self, space: spaces.Space, size: int, keys: Any, scalers: Any, inner: Any) -> None:
            super().__init__(space, size)
            self.keys, (self.scalers, self.inner) = keys, copy.deepcopy((scalers, inner))

        def forward(self, observations: Any) -> Tensor:
            if self.keys is None:
                return self.inner(self.scalers[0](observations))
            pairs = zip(self.keys, self.scalers, strict=True)
            return self.inner({key: scaler(observations[key]) for key, scaler in pairs})

    def plain(scaler: Any) -> nn.Module:
        """Stable-Baselines3 itself turns categories to one-hot rows, and pixels to [0, 1], channels first."""
        if isinstance(scaler, Standardise):
            return Standardised(scaler)
        return nn.Flatten() if len(scaler.space.shape) == 1 else nn.Identity()

    keyed = isinstance(policy.scaler, ByKey)
    arguments = {
        "size": policy.n_features,
        "keys": list(policy.scaler.space) if keyed else None,
        "scalers": nn.ModuleList(map(plain, policy.scaler.scalers if keyed else [policy.scaler])).cpu(),
        "inner": copy.deepcopy(policy.extractor or nn.Identity()).cpu(),
    }
    return {"features_extractor_class": Features, "features_extractor_kwargs": arguments}


def with_action_range(base: Any, actor: Any) -> Any:
    """The policy class `base`, with the agent's mean action: centre + radius·tanh(output).

    That range is the log's where the log showed no other, so it need not be the env's.
    """
    bounds = torch.stack([actor.centre, actor.radius]).detach().cpu()

    class OnPolicy(base):
        def _get_action_dist_from_latent(self, latent: Tensor) -> Any:
            centre, radius = bounds.to(latent)
            mean = centre + radius * self.action_net(latent).tanh()
            return self.action_dist.proba_distribution(mean, self.log_std)

    class OffPolicy(base):
        def scale_action(self, action: np.ndarray) -> np.ndarray:
            centre, radius = bounds.numpy().reshape(2, *self.action_space.shape)
            return (action - centre) / np.where(radius > 0, radius, 1)

        def unscale_action(self, scaled: np.ndarray) -> np.ndarray:
            centre, radius = bounds.numpy().reshape(2, *self.action_space.shape)
            return (centre + radius * scaled).clip(self.action_space.low, self.action_space.high)

    return OnPolicy if issubclass(base, ActorCriticPolicy) else OffPolicy
