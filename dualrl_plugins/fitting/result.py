"""What `fit` returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dualrl_plugins.core.files import atomic_write
from dualrl_plugins.data.dataset import Dataset
from dualrl_plugins.evaluation.interval import GainEstimate
from dualrl_plugins.evaluation.question import Question
from dualrl_plugins.fitting import report
from dualrl_plugins.fitting.candidates import Candidate
from dualrl_plugins.tracking.base import Logger

MODEL, REPORT = "model.zip", "report.html"


@dataclass(frozen=True)
class FitResult:
    """The `chosen` one of the `candidates`, whose first is the clone, and its `gain` on `held_out`."""

    chosen: Candidate
    refitted: Candidate | None
    """The chosen one, learned afresh from the whole log, if that has taken its place."""
    gain: GainEstimate
    candidates: list[Candidate]
    training: Dataset
    held_out: Dataset
    question: Question = field(repr=False)
    budgets: tuple[float, ...]
    interrupted: bool

    @property
    def final(self) -> Candidate:
        return self.refitted or self.chosen

    @property
    def model(self) -> Any:
        return self.final.model

    @property
    def is_clone(self) -> bool:
        return self.chosen is self.candidates[0]

    @property
    def deterministic(self) -> bool:
        """What to pass to `predict`, to act as the policy that was judged."""
        return bool(self.question.deterministic)

    @property
    def summary(self) -> str:
        """The verdict in a sentence or two."""
        gain, policy = self.gain, "clone" if self.is_clone else f"{self.chosen.name} policy"
        low, value, high = (report.number(one, gain, "+") for one in (gain.low, gain.value, gain.high))
        claim = f"The {policy} is {gain.verdict}"
        if gain.verdict == "unclear":
            claim = f"The log cannot tell whether the {policy} is better"
        sentences = [f"{claim} than the logging policy: its gain is {value} (95% interval {low} to {high})."]
        if not self.final.keeps_to(self.budgets):
            sentences.insert(
                0, "No candidate kept within the budget, so this is a clone of the log, which is over it."
            )
        elif self.is_clone:
            sentences.insert(
                0, "There is no evidence for anything better than a clone of the log, so this is the clone."
            )
        elif gain.verdict != "better":
            over = not self.candidates[0].keeps_to(self.budgets)
            reason = "a clone of the log " + ("is over budget" if over else "looks worse")
            if not over and self.chosen.reliability is not None:
                reason = "it leaves the log's habits only as far as held-out episodes bear it out"
            sentences.append(f"It was chosen because {reason}.")
        return " ".join(sentences)

    def table(self) -> list[list[str]]:
        """The candidates as rows of text, under a heading."""
        rows = [["Candidate", "Gain", "95% interval", "Coverage", "Verdict"]]
        for one in self.candidates:
            if (gain := one.gain) is None:
                rows.append([one.label, "", "", "", "not judged"])
                continue
            low, value, high = (report.number(end, gain, "+") for end in (gain.low, gain.value, gain.high))
            verdict = gain.verdict + ("" if one.keeps_to(self.budgets) else ", over budget")
            rows.append([one.label, value, f"{low} to {high}", f"{gain.coverage:.0%}", verdict])
        return rows

    def __str__(self) -> str:
        return self.summary

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `model.zip`, which `load_model(folder)` reads, and `report.html`."""
        folder, page = Path(folder).expanduser(), report.render(self)
        with atomic_write(folder / REPORT) as file:  # so that a failure leaves no report of another model
            file.write(page.encode())
            file.flush()
            self.model.save(folder / MODEL)

    def track(self, logger: Logger) -> None:
        """Send each candidate's gain, the chosen one's and the model to a tracker."""
        config = {"candidates": [one.name for one in self.candidates], "verdict": self.gain.verdict}
        logger.attach(self.model, config | {"chosen": self.chosen.name})
        gains = [("candidate", one.gain) for one in self.candidates] + [("fit", self.gain)]
        for step, (group, gain) in enumerate(gains):
            if gain is not None:
                for name, value in vars(gain).items():
                    self.model.logger.record(f"{group}/{'gain' if name == 'value' else name}", value)
                self.model.logger.dump(step)
        logger.detach()
