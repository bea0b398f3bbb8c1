"""Model files of format 1, in today's terms. A network that such a file lacks starts afresh."""

import math
import re
from typing import Any

import torch
from torch import Tensor

type Tensors = dict[str, Tensor]

SOURCES = {
    "value.net": ["critics.value", "critics.action_value"],
    "critics.net": ["critics.action_value", "critics.backup"],
    "targets.net": ["critics.target"],
    "backup.net": ["critics.backup"],
    "costs.net": ["cost"],
    "behaviour": ["actor"],
    "cost_units": ["prices.units"],
    "expected_costs": ["prices.totals"],
    "integral.log_value": ["prices.integral"],
    "q.net": ["net"],
}
ENSEMBLE_BETAS = (0.9, 0.99)


def upgrade_settings(saved: dict[str, Any]) -> None:
    """Spell out the defaults that have changed since."""
    settings = saved["settings"]
    if not _is_dual_network(saved):
        return
    if settings["extraction"] == "reverse_kl":  # it takes a clone of the log, which a free agent has not
        settings["extraction"] = "auto"
    widths = [len(value) for name, value in saved["policy"].items() if re.match(r"actor.net.*bias", name)]
    settings["policy_kwargs"] = (settings["policy_kwargs"] or {}) | {"net_arch": widths[:-1]}
    # A free DualQ has nothing to hold it to a log, so one that is given its log again becomes tied.
    has_q = "critics.action_value.layers.0.weight" in saved["state"]["problem"]["modules"]
    if "supplied" in saved["state"]:
        settings["implicit_reward"] = True
    elif _has_played(saved) or not has_q:
        settings["tied"] = False


def upgrade_state(saved: dict[str, Any], agent: Any) -> None:
    """`agent` is newly built with the file's settings, and gives the shapes."""
    if saved["policy_class"] == "TabularPolicy":
        return
    old_policy, state, fresh = saved["policy"], saved["state"], agent._state()
    whitening = {name: value for name, value in old_policy.items() if name.startswith("scaler.")}
    saved["policy"] = _converted(old_policy, agent.policy.state_dict()) | whitening
    if _is_dual_network(saved):
        state |= _dual_state(state["problem"], fresh["problem"], old_policy, agent)
        state["held_until"] = 0
        if "reward" in fresh:
            state["reward"] = fresh["reward"]
        state["knows_log"] = saved["counters"]["_n_updates"] > 0 and not _has_played(saved)
        return
    if "visits" in state:
        state["start"] = fresh["start"]
    planner, model = state.get("planner"), state.get("model")
    if isinstance(planner, dict) and "adams" in planner:
        planner["critic"] = _converted(planner["critic"], fresh["planner"]["critic"])
        planner["adams"] = [_layer_moments(adam) for adam in planner["adams"]]
        planner |= {name: fresh["planner"][name] for name in ("tie", "averaging", "end_cost")}
        planner["figures"][0] = math.log(planner["figures"][0])
    if isinstance(model, dict) and {"adam", "learner"} <= model.keys():
        shapes = fresh["model"]["adam"]["means"]
        for name in ("means", "squares"):
            parts = model["adam"][name][0].split([like.numel() for like in shapes])
            model["adam"][name] = [part.view_as(like) for part, like in zip(parts, shapes, strict=True)]
        model["adam"]["corrections"] = _corrections(model["adam"], ENSEMBLE_BETAS)
    if {"control", "adam"} <= state.keys():
        state["control"], state["adam"] = (
            _converted(state["control"], fresh["control"]),
            _layer_moments(state["adam"]),
        )


def _has_played(saved: dict[str, Any]) -> bool:
    counters = saved["counters"]
    stepped = counters["_episode_num"] or counters["_n_updates"] < counters["num_timesteps"]
    return bool(stepped or saved["settings"]["online"])


def _is_dual_network(saved: dict[str, Any]) -> bool:
    return saved["policy_class"] != "TabularPolicy" and "owed" in saved["state"]


def _dual_state(old: dict[str, Any], fresh: dict[str, Any], policy: Tensors, agent: Any) -> dict[str, Any]:
    scalars, adam, objective = old["scalars"], old["optimiser"], agent.learner.objective
    actor = {name: value for name, value in policy.items() if name.startswith("actor.")}

    def converted(given: Tensors, blank: Tensors) -> Tensors:
        """A tied agent's critics learn something else than the file's did."""
        lacking = {
            name: like
            for name, like in blank.items()
            if hasattr(objective, "evidence") and "critics." in name
        }
        return _converted(given, {name: blank[name] for name in blank.keys() - lacking}) | lacking

    weights = converted(actor | old["modules"], fresh["objective"])
    for name, value in weights.items():
        if name.endswith("adapted_alpha"):
            weights[name] = torch.full_like(value, scalars["alpha"])
        if name.endswith("multiplier.log_value"):
            weights[name] = torch.full_like(value, math.log(max(scalars["alpha"], 1e-5)))
    names = [name for name in fresh["optimiser"]["means"] if name.startswith("extractor.")]
    names += [*actor, *(name for name in old["modules"] if not name.startswith(("critics.target", "prices")))]
    moments: dict[str, Any] = {"corrections": _corrections(adam, (objective.momentum, 0.999))}
    for kind, start in (("means", 0.0), ("squares", 1e-4)):  # so that new networks begin with small steps
        blank = {name: torch.full_like(value, start) for name, value in fresh["optimiser"][kind].items()}
        moments[kind] = converted(dict(zip(names, adam[kind], strict=True)), blank)
    unit = scalars["value_unit"]
    bounds = {name: scalars[name] * unit for name in ("lowest_reward", "highest_reward")}
    return {
        "problem": {
            "updates": scalars["updates"],
            "objective": weights,
            "optimiser": moments,
            "statistics": {},
        },
        "units": {
            "unit": unit,
            "horizon": 1 / (1 - agent.gamma),
            "fitted_rows": scalars["fitted_rows"],
            "keeps_scaling": False,
            **bounds,
        },
        "seed": scalars["seed"],
    }


def _converted(old: Tensors, fresh: Tensors) -> Tensors:
    """`fresh`, with each tensor that has a counterpart in `old` taken from there."""
    converted = dict(fresh)
    for name, like in fresh.items():
        plain = re.sub(r"^((objective|inner)\.)*", "", name)
        plain = re.sub(r"\b(weight|bias)_(\d+)$", r"layers.\2.\1", plain)
        renamed = (
            source + plain.removeprefix(new)
            for new in SOURCES
            if plain.startswith(new)
            for source in SOURCES[new]
        )
        found = next((key for key in (*renamed, plain) if key in old), None)
        if (
            found is None
            and re.match(r"(actor.net.layers|extractor|value|critics)", plain)
            and "activation" not in plain
        ):
            raise KeyError(plain)
        if found is not None:
            converted[name] = _reshaped(old[found], like, found)
    return converted


def _reshaped(old: Any, like: Any, name: str) -> Any:
    if not torch.is_tensor(old) or name.startswith(("extractor.", "scaler.")):
        return old
    if "layers." not in name:
        return old.reshape(like.shape)
    stacked = _stacked(old)
    if name.startswith("critics.action_value") and stacked.shape != like.shape:  # V, from Q's middle action
        stacked = stacked[:, : like.shape[1]]
        return stacked.mean(-1, keepdim=True) if like.shape[-1] == 1 else stacked
    if stacked.shape[-1] != like.shape[-1]:  # one network held every cost, each action's side by side
        return stacked[0].unflatten(1, (-1, len(like))).movedim(2, 0)
    return stacked.expand_as(like)


def _stacked(layer: Tensor) -> Tensor:
    return layer.T[None] if layer.dim() == 2 else layer[None, None]


def _layer_moments(adam: dict[str, Any]) -> dict[str, Any]:
    moments = {name: [_stacked(part) for part in adam[name]] for name in ("means", "squares")}
    return moments | {"corrections": _corrections(adam, (0.9, 0.999))}


def _corrections(adam: dict[str, Any], betas: tuple[float, float]) -> Tensor:
    return 1 - torch.tensor(betas) ** adam["steps"][0]
