"""The settings that every agent takes as keyword arguments."""

import dataclasses
import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from dualrl_plugins.core.checks import check_count, check_gamma
from dualrl_plugins.core.schedules import Schedule


class IdleSetting(ValueError):
    """A setting would have no effect. `load` drops such a one if it came from the file."""

    name: str


@dataclass(frozen=True, kw_only=True)
class Options:
    allows_undiscounted = False  # whether gamma may be 1

    gamma: float = 0.99
    """The discount."""
    learning_rate: float | Callable[[float], float] | None = None
    """A number, or a function of the progress remaining. None leaves it to the agent."""
    batch_size: int = 256
    """Transitions in each update of a network."""
    buffer_size: int = 1_000_000
    """How many collected transitions are kept. A dataset's are all kept."""
    policy_kwargs: dict[str, Any] | None = None
    """`net_arch`, `activation_fn`, `features_extractor_class` and `features_extractor_kwargs`."""
    history: int | None = None
    """How many of the latest observations and actions the policy sees. None is the observation alone."""
    hold_steps: int = 1000
    """For how many timesteps a policy from `start_from` stands still, while new critics learn its worth."""
    use_masking: bool = True
    """False learns as if neither the env nor the dataset had action masks."""

    def __post_init__(self) -> None:
        check_gamma(self.gamma, allow_one=self.allows_undiscounted)
        self.check_counts("batch_size", "buffer_size", "history")
        self.check_counts("hold_steps", least=0)
        self.check_choice("use_masking", True, False)
        if self.learning_rate is not None and not any(Schedule("learning_rate", self.learning_rate).values):
            raise ValueError("learning_rate must be above 0.")

    def check_counts(self, *names: str, least: int = 1) -> None:
        """Turn each named setting, unless it is None, into an int."""
        for name in names:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_count(name, getattr(self, name), least))

    def check_choice(self, name: str, *choices: object) -> None:
        if getattr(self, name) not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"{name} must be one of {listed}, not {getattr(self, name)!r}.")
        vars(self).setdefault("_choices", set()).add(name)

    def is_choice(self, name: str) -> bool:
        """Whether `check_choice` has passed the setting, so that it is no free-form text."""
        return name in vars(self).get("_choices", ())

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these settings that are not None."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def refuse(self, *names: str, because: str) -> None:
        """Raise an error if any of these settings, which would have no effect, differs from its default."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in names and value != field.default and value != {}:
                error = IdleSetting(f"{field.name} has no effect {because}. Leave it out.")
                error.name = field.name
                raise error

    @classmethod
    def parse(cls, settings: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in settings.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise TypeError(f"Unknown setting {name!r}. {hint}")
        return cls(**settings)
