"""Copying the actor and fitting the critic, for each kind of algorithm."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, SAC
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from dualrl_agents.handover.base import Handover
from dualrl_agents.handover.critics import BATCH_SIZE, fit_critic
from dualrl_agents.handover.layers import linear_layers, write

CRITIC_WIDTH = 128
MARGIN = 0.1  # in spreads of the return: how much worse than the policy's a quite different action starts
EXPLORATION = 0.1  # off-policy, the spread of continuous actions, as a share of their half range
SLOW_PARTS_INTERVAL = 20  # the critic's updates for each of its target's, and of TD3's actor
# Updates come in runs, since a loaded model's buffer is empty, and `learning_starts` would act at random.
OFF_POLICY = {"learning_starts": 0, "train_freq": 250, "gradient_steps": -1, "learning_rate": 3e-5}


class ToActorCritic(Handover):
    """PPO, MaskablePPO, A2C and their like."""

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        rate = 1e-5 if issubclass(self.algorithm, A2C) else 3e-5  # A2C has no trust region
        return {"learning_rate": rate, "target_kl": 0.01}, {
            "net_arch": {"pi": self.widths, "vf": [CRITIC_WIDTH] * 2},
            "ortho_init": False,  # or the agent's extractor would be drawn anew
        }

    def fit(self, n_updates: int) -> None:
        policy = self.model.policy
        write(self.layers, self.activation, policy.mlp_extractor.policy_net, policy.action_net)
        if isinstance(self.agent.action_space, spaces.Box):
            actor = self.agent.policy.actor
            spread = (
                actor.log_std.detach()[0].exp().clamp(min=EXPLORATION / 2, max=2 * EXPLORATION) * actor.radius
            )
            policy.log_std.data.copy_(spread.clamp(min=1e-8).log())
        self.fit_values(nn.Sequential(policy.mlp_extractor.value_net, policy.value_net), n_updates)


class ToDQN(Handover):
    """Q = U(s) + τ·logit(s, a): two perceptrons side by side, so the best action is exactly the agent's."""

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        exploring = dict.fromkeys(("exploration_initial_eps", "exploration_final_eps"), 0.02)
        updates = {"gradient_steps": 64, "batch_size": BATCH_SIZE, "target_update_interval": 1000}
        return OFF_POLICY | exploring | updates, {"net_arch": [width + CRITIC_WIDTH for width in self.widths]}

    def fit(self, n_updates: int) -> None:
        def perceptron(n_outputs: int, widths: list[int]) -> Any:
            return nn.Sequential(
                *create_mlp(self.steps.features.shape[1], n_outputs, widths, type(self.activation))
            )

        actor, base = (
            perceptron(len(self.layers[-1][1]), self.widths),
            perceptron(1, [CRITIC_WIDTH] * len(self.widths)),
        )
        write(self.layers, self.activation, actor.requires_grad_(False))
        for layer in base[1::2]:
            layer.load_state_dict(self.activation.state_dict())
            layer.requires_grad_(False)
        logits = actor(self.steps.features[:: len(self.steps.features) // 4096 + 1])
        temperature = MARGIN / max(float((logits.amax(1) - logits.mean(1)).mean()), 1e-6)
        self.fit_values(base, n_updates, lambda features: temperature * actor(features).amax(1))
        scale = temperature * self.steps.units()[2]
        *hidden, (weight, bias) = self.layers
        *beside, last = [(layer.weight, layer.bias) for layer in linear_layers(base)]
        joined = [
            (
                (torch.block_diag if depth else lambda *rows: torch.cat(rows))(ours[0], theirs[0]),
                torch.cat([ours[1], theirs[1]]),
            )
            for depth, (ours, theirs) in enumerate(zip(hidden, beside, strict=True))
        ]
        shared = last[0].expand(len(bias), -1)
        output = torch.cat([scale * weight, shared], dim=1) if hidden else scale * weight + shared
        for network in (self.model.q_net, self.model.q_net_target):
            write([*joined, (output, scale * bias + last[1])], self.activation, network.q_net)


class ToTwinCritics(Handover):
    """SAC, TD3 and DDPG."""

    def settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        shape: Any = self.agent.action_space.shape
        if issubclass(self.algorithm, SAC):
            entropy = math.prod(shape) * math.log(EXPLORATION * math.sqrt(2 * math.pi * math.e) / 2)
            own = {"target_entropy": entropy, "ent_coef": "auto_0.001"}
        else:
            own = {"action_noise": NormalActionNoise(np.zeros(shape), np.full(shape, EXPLORATION))}
        own |= dict.fromkeys(("policy_delay", "target_update_interval"), SLOW_PARTS_INTERVAL)
        return OFF_POLICY | own, {"net_arch": {"pi": self.widths, "qf": [CRITIC_WIDTH] * 2}}

    def fit(self, n_updates: int) -> None:
        model, steps = self.model, self.steps
        actor = self.copy_actor()
        logged = torch.as_tensor(model.policy.scale_action(self.rows.actions)).float().flatten(1)
        with torch.no_grad():
            own, ahead = (
                torch.cat([actor(part) for part in each.split(4096)])
                for each in (steps.features, steps.next_features)
            )
        critics = nn.ModuleList(model.critic.q_networks)
        generator = torch.Generator().manual_seed(int(self.rng.integers(2**62)))

        def values(features: Tensor, actions: Tensor) -> Tensor:
            inputs = torch.cat([features.expand(*actions.shape[:-1], -1), actions], dim=-1)
            return torch.stack([critic(inputs)[..., 0] for critic in critics])

        def loss(rows: Tensor, targets: Tensor) -> Tensor:
            """The log says little about other actions, and the actor would climb a critic's guesses."""
            other = (own[rows] + 0.5 * torch.randn(own[rows].shape, generator=generator)).clamp(-1, 1)
            taken, kept, changed = values(
                steps.features[rows], torch.stack([logged[rows], own[rows], other])
            ).unbind(1)
            margins = MARGIN * (other - own[rows]).square().mean(1)
            return (taken - targets).square().mean() + (changed + margins - kept).relu().square().mean()

        def next_values(rows: Tensor) -> Tensor:
            return values(steps.next_features[rows], ahead[rows]).mean(0)

        outputs = [linear_layers(critic)[-1] for critic in critics]
        fit_critic(steps, outputs, critics.parameters(), loss, next_values, n_updates, self.rng)
        model.critic_target.load_state_dict(model.critic.state_dict())
        if hasattr(model, "actor_target"):
            model.actor_target.load_state_dict(model.actor.state_dict())

    def copy_actor(self) -> nn.Module:
        """Returns the map from features to actions in [-1, 1]."""
        model = self.model
        if issubclass(self.algorithm, SAC):
            actor = nn.Sequential(model.actor.latent_pi, model.actor.mu, nn.Tanh())
            nn.init.zeros_(model.actor.log_std.weight)
            nn.init.constant_(model.actor.log_std.bias, math.log(EXPLORATION))
        else:
            actor = model.actor.mu
        write(self.layers, self.activation, actor)
        return actor
