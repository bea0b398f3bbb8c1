"""`fit`: train candidates on some episodes, and choose among them on the others."""

import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import ConvertCallback

from dualrl_plugins.core import registry
from dualrl_plugins.core.checks import check_count, check_number
from dualrl_plugins.core.progress import ProgressBar
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.evaluation.optimism import split
from dualrl_plugins.evaluation.question import Question, check_dataset
from dualrl_plugins.fitting.candidates import Candidate, carried_over, choose
from dualrl_plugins.fitting.result import FitResult
from dualrl_plugins.fitting.settings import FitSettings
from dualrl_plugins.runs.build import default_policy
from dualrl_plugins.tracking.base import Logger

CLONE = "bc"
# Only what is tied to the log. An agent that trusts its critic finds the errors that the estimator shares.
DEFAULT_CANDIDATES = ("dual-v",)
TRIAL_UPDATES = 20  # to time an update
MIN_ROWS = 10


def fit(
    dataset: Dataset,
    gamma: float = 0.99,
    seed: int = 0,
    *,
    candidates: Sequence[str | tuple[str, Mapping[str, Any]]] = DEFAULT_CANDIDATES,
    held_out: float = 0.4,
    refit: bool = True,
    updates: int | None = None,
    time_limit: float | None = None,
    budget: float | Sequence[float] | None = None,
    history: int | None = None,
    logger: Logger | None = None,
    progress_bar: bool | None = None,
    device: torch.device | str = "auto",
    settings: FitSettings | None = None,
) -> FitResult:
    """Learn a policy from a log, and say how it compares with the policy that made the log.

    Ctrl-C ends the search with the best so far.

    Args:
        candidates: registered agents or objectives, each a name or a name and its settings. A clone of the
            log is always tried first, and wins unless there is evidence for another.
        held_out: the share of the episodes that are kept from the candidates, to judge them on.
        refit: whether the winner then learns afresh from the whole log, if there is time.
        updates: for each candidate. By default one for every four rows, from 500 to 15,000, or to 30,000
            for the refit.
        time_limit: in seconds. Candidates get fewer updates to meet it, but the clone is always judged.
        budget: the most that the expected discounted total of each of the log's costs may be.
        history: how many past observations and actions the candidates see.
        logger: a tracker such as `WandbLogger()`, which gets each candidate's gain and the chosen model.
        progress_bar: by default, shown on a terminal.
        device: where the candidates learn. The estimator's small networks stay on the processor.
    """
    limit = math.inf if time_limit is None else check_number("time_limit", time_limit, open_low=True)
    deadline, data = time.monotonic() + limit, check_dataset(dataset).for_env()
    budgets, settings = _budgets(budget, data), settings or FitSettings()
    # The best policy within a budget is random in some states.
    question = Question(gamma, deterministic=not budgets, seed=seed, settings=settings.estimator)
    question.discount(data)
    tried = _line_up(candidates)
    training, judging = _split(data, check_number("held_out", held_out, 0, 1, open_low=True), seed)
    if data.n_episodes == 1:
        question = replace(question, initial_observations=data.start_observations())
    if updates is None:
        updates, last_updates = settings.updates(len(training)), settings.refit_updates(len(data))
    else:
        updates = last_updates = check_count("updates", updates)
    shared = {"gamma": gamma, "seed": seed, "device": device} | ({"history": history} if history else {})
    aims = [one - settings.budget_slack * abs(one) for one in budgets]

    total, refitted = updates * len(tried) + refit * last_updates, None
    with ProgressBar(
        total=total, leave=False, disable=None if progress_bar is None else not progress_bar
    ) as bar:
        search = Search(training, judging, question, aims, shared, updates, deadline, bar)
        interrupted = search.run(tried)
        winner, gain = choose(tried, budgets, settings)
        if refit and not interrupted:
            whole = replace(search, training=data, updates=last_updates)
            try:
                refitted = carried_over(gain, winner, whole.repeat(winner, tried[0]), budgets, settings)
            except KeyboardInterrupt:
                interrupted = True
    if refitted is not None and refitted.gain is not None:
        gain = refitted.gain
    result = FitResult(winner, refitted, gain, tried, training, judging, question, budgets, interrupted)
    if logger is not None:
        result.track(logger)
    return result


@dataclass
class Search:
    training: Dataset
    judging: Dataset
    question: Question
    budgets: list[float]
    """Those that the candidates aim for."""
    shared: dict[str, Any]
    """Every candidate's settings."""
    updates: int
    deadline: float
    bar: ProgressBar
    judging_seconds: float = 0.0

    def run(self, tried: list[Candidate]) -> bool:
        """Fills in each candidate, and returns whether Ctrl-C cut that short."""
        clone, interrupted = tried[0], False
        try:
            for done, candidate in enumerate(tried):
                time_left = self.deadline - time.monotonic()
                if done and time_left < 2 * self.judging_seconds:
                    candidate.problem = "There was no time left for it."
                    continue
                share = time_left / (len(tried) - done)
                with _recording(candidate, may_fail=candidate is not clone):
                    self._train(candidate, max(share - self.judging_seconds, share / 2), candidate is clone)
                    self._judge(candidate)
                self.bar.update((done + 1) * self.updates - self.bar.n)
        except KeyboardInterrupt:
            if clone.model is None or not clone.model.num_timesteps:
                raise
            interrupted = True
        if clone.evidence is None:
            self._judge(clone)
        for candidate in tried:
            if candidate.evidence is None and candidate.problem is None:
                candidate.problem = "The search was interrupted first."
        return interrupted

    def repeat(self, winner: Candidate, clone: Candidate) -> Candidate:
        """A new candidate like `winner`. It has no evidence if time is short, or if it fails."""
        again, time_left = Candidate(winner.name, winner.settings), self.deadline - time.monotonic()
        if time_left > winner.seconds:  # or it would learn for less long than the winner has
            with _recording(again, may_fail=True, role="refit of"):
                self._train(again, time_left - self.judging_seconds, winner is clone)
                self._judge(again)
        return again

    def _train(self, candidate: Candidate, seconds: float, is_clone: bool) -> None:
        self.bar.set_description(f"Training {candidate.name}")
        updates, end = self.updates, time.monotonic() + seconds
        if seconds < math.inf:  # a learning rate that decays must know the run's length
            trial = self._build(candidate, is_clone).learn(1)
            began = time.monotonic()
            trial.learn(TRIAL_UPDATES)
            pace = (time.monotonic() - began) / TRIAL_UPDATES
            updates = int(np.clip((end - time.monotonic()) / pace, 1, updates))

        def on_update(*_: Any) -> bool:
            self.bar.update()
            return time.monotonic() < end

        candidate.model = self._build(candidate, is_clone)
        candidate.model.learn(updates, callback=ConvertCallback(on_update), log_interval=None)

    def _build(self, candidate: Candidate, is_clone: bool) -> Any:
        factory, data = registry.get("agent", candidate.name), self.training
        settings = self.shared | ({"budget": self.budgets} if self.budgets and not is_clone else {})
        policy = default_policy(factory, *data.spaces())
        if policy == "TabularPolicy" and (
            "history" in settings or candidate.name in registry.available("objective")
        ):
            policy = "MlpPolicy"
        return factory(policy, None, dataset=data, **settings | candidate.settings)

    def _judge(self, candidate: Candidate) -> None:
        self.bar.set_description(f"Judging {candidate.name}")
        began, costs = time.monotonic(), range(len(self.budgets))
        candidate.costs = tuple(
            replace(self.question, cost=cost).ask(candidate.model, self.judging).worth for cost in costs
        )
        candidate.evidence = self.question.ask(candidate.model, self.judging)
        self.judging_seconds = time.monotonic() - began


@contextmanager
def _recording(candidate: Candidate, may_fail: bool, role: str = "candidate") -> Iterator[None]:
    """Times a candidate. One that fails, as a plugin may in any way, does not take the others with it."""
    began = time.monotonic()
    try:
        yield
    except Exception as error:
        if not may_fail:
            raise
        candidate.problem = str(error) if isinstance(error, ValueError) else repr(error)
        warnings.warn(f"The {role} {candidate.label} is left out: {candidate.problem}", stacklevel=5)
    finally:
        candidate.seconds = time.monotonic() - began


def _line_up(candidates: Sequence[str | tuple[str, Mapping[str, Any]]]) -> list[Candidate]:
    tried = [Candidate(CLONE)]
    for entry in [candidates] if isinstance(candidates, str) else candidates:
        name, settings = (entry, {}) if isinstance(entry, str) else entry
        registry.get("agent", name)  # a misspelt name is refused before any time is spent
        if (candidate := Candidate(name, dict(settings))) not in tried:
            tried.append(candidate)
    return tried


def _budgets(budget: float | Sequence[float] | None, data: Dataset) -> tuple[float, ...]:
    given = () if budget is None else np.atleast_1d(budget).tolist()
    n_costs = 0 if data.costs is None else data.costs[0].size
    if given and len(given) != n_costs:
        raise ValueError(f"There are {len(given)} budgets for the log's {n_costs} costs.")
    return tuple(check_number("budget", one, -math.inf, open_low=True) for one in given)


def _split(data: Dataset, held_out: float, seed: int) -> tuple[Dataset, Dataset]:
    if len(data) < MIN_ROWS:
        raise ValueError(f"The log has {len(data)} rows, and fit needs at least {MIN_ROWS}.")
    if data.start_observations() is None:
        raise ValueError(
            "A return is counted from the start states, and this log shows none: its rows are not in "
            "episodes. Give the Dataset initial_observations, or load it with one_step=True if each row "
            "is a decision of its own."
        )
    return split(data, 1 - held_out, seed)
