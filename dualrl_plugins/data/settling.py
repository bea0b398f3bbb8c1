"""Fits a dataset's fields to an env or to given spaces."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dualrl_plugins.core.environments import as_env
from dualrl_plugins.core.spaces import SPACES
from dualrl_plugins.data import episodes, inference
from dualrl_plugins.data.conform import env_spaces, unreliable_spaces
from dualrl_plugins.data.fields import Fields
from dualrl_plugins.data.schema import translation

AMBIGUOUS = (
    "This data does not tell time-outs from terminations. Pass the env that made it, whose time limit "
    "settles that: Dataset.load(path, env=env), the agent's env, or --env on the command line. With no env, "
    "say how its episodes end: Dataset.load(path, ends='terminated') or 'truncated', or --ends."
)


def describe_ambiguity(fields: Fields) -> str:
    if fields["ambiguity"] == episodes.TimeoutAmbiguity.UNFLAGGED:
        return f"{AMBIGUOUS} An agent with no env, or for_env(), takes every episode as cut short."
    return AMBIGUOUS


def fit_to_env(fields: Fields, env: Any, wanted: dict[str, Any], inferred: Collection[str]) -> None:
    """Settle time-outs and both spaces, in place. `inferred` names the `wanted` ones that are guesses."""
    if env is not None:
        env = as_env(env)
        episodes.settle_time_outs(fields, env)
        for name, space in zip(SPACES, env_spaces(env), strict=True):
            if wanted.get(name) is None:
                wanted[name], inferred = space, {*inferred} - {name} | ({*unreliable_spaces(env)} & {name})
    else:
        episodes.settle_without_env(fields, None)
        if episodes.is_ambiguous(fields):
            raise ValueError(AMBIGUOUS)
    if (schema := fields.get("schema")) and (target := wanted.get("action_space")) is not None:
        if not schema.actions.plain and target != schema.actions.space():
            translation.unlabel(fields, target)
        elif schema.actions.labels and target != schema.actions.space():  # it may hold unlogged actions
            fields["schema"] = replace(schema, actions=replace(schema.actions, labels=None))
    fields.pop("ambiguity", None)
    inference.settle_spaces(fields, wanted, inferred)
