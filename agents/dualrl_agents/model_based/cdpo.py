"""Conservative Dual Policy Optimization."""

from collections.abc import Callable
from dataclasses import dataclass

from dualrl_agents.model_based.agent import ModelBasedAgent
from dualrl_agents.model_based.options import ModelBasedOptions
from dualrl_plugins.core.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class CDPOOptions(ModelBasedOptions):
    eta: float | Callable[[float], float] = 0.2
    """The bound on the mean total variation between π and q, or a function of the progress remaining."""
    reference: str = "optimistic"
    """The model of the referential update. "least_squares" is the paper's, and is always used offline."""
    n_models: int | None = None
    """How many models the conservative update averages over. None leaves it to the model."""
    referential: bool = True
    """False skips the referential update, so that q is the previous π."""
    conservative: bool = True
    """False skips the conservative update, so that π is q."""

    def __post_init__(self) -> None:
        super().__post_init__()
        Schedule("eta", self.eta)
        self.check_counts("n_models")
        self.check_choice("reference", "optimistic", "least_squares")
        self.check_choice("referential", True, False)
        self.check_choice("conservative", True, False)
        if not (self.referential or (self.conservative and any(Schedule("eta", self.eta).values))):
            raise ValueError("With referential=False, learning needs conservative=True and eta above 0.")
        if not self.conservative:
            self.refuse("eta", "n_models", because="with conservative=False")
        if not any(Schedule("eta", self.eta).values):
            self.refuse("n_models", because="with eta=0, which skips the conservative update")


class CDPO(ModelBasedAgent):
    """Conservative Dual Policy Optimization (Zhang, 2022).

    q = argmax V under a steady reference model, then π = argmax of the mean V over sampled models,
    subject to E_{s~ν_q}[TV(π, q)] ≤ η. The settings are the fields of `CDPOOptions`.
    """

    options_class = CDPOOptions

    def _setup_model(self) -> None:
        super()._setup_model()
        self._eta = Schedule("eta", self.options.eta)

    def _plan(self) -> None:
        options, eta = self.options, self._eta(self._current_progress_remaining)
        reference = self.model.reference(optimistic=options.reference == "optimistic" and self.context.online)
        self.planner.n_phases = options.referential + (options.conservative and eta > 0)
        if options.referential:
            self.planner.referential_update(reference)
        if options.conservative and eta > 0:
            self.planner.conservative_update(self.model.sample(options.n_models, self.rng), reference, eta)

    def _settled(self) -> bool:
        return super()._settled() and self.options.referential
