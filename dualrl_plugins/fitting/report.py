"""report.html: one page for whoever must sign the decision off."""

import math
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from gymnasium import spaces

from dualrl_plugins.evaluation.interval import GainEstimate
from dualrl_plugins.fitting.departures import Departures, find_departures
from dualrl_plugins.fitting.names import action_columns

if TYPE_CHECKING:
    from dualrl_plugins.fitting.result import FitResult

SHOWN_ACTIONS = 16


def number(value: float, estimate: Any, sign: str = "") -> str:
    """`value` with as many decimals as the width of `estimate`'s interval supports."""
    scale = min(estimate.high - estimate.low, 10 * abs(value) or math.inf) or 1.0
    decimals = int(np.clip(1 - math.floor(math.log10(scale)), 0, 8))
    return f"{value:{sign}z,.{decimals}f}"


def render(result: FitResult) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.filters |= {
        "within": number,
        "percent": "{:.0%}".format,
        "count": "{:,.0f}".format,
        "short": lambda value: f"{value:z,.0f}" if abs(value) >= 1000 else f"{value:z.3g}",
    }
    found = find_departures(result.model, result.training, result.held_out, result.deterministic)
    backing = found.backing[found.departs]
    gains = [result.gain, *(one.gain for one in result.candidates if one.gain)]
    return pages.get_template("report.html").render(
        result=result,
        found=found,
        backing=np.median(backing) if len(backing) else None,
        unbacked=np.mean(backing == 0) if len(backing) else None,
        actions=action_tables(result.training, found),
        place=Axis(gains, result.gain),
    )


class Axis:
    """Places gains from 0 to 100. An interval far wider than the chosen policy's runs off the ends."""

    def __init__(self, gains: list[GainEstimate], chosen: GainEstimate) -> None:
        reach = 2 * (chosen.high - chosen.low)
        values = [0.0, *(gain.value for gain in gains)]
        ends = np.clip([(gain.low, gain.high) for gain in gains], min(values) - reach, max(values) + reach)
        low, high = min(ends.min(), 0), max(ends.max(), 0)
        self._low, self._width = low - 0.04 * (high - low), 1.08 * (high - low) or 1.0

    def __call__(self, value: float) -> str:
        return f"{np.clip(100 * (value - self._low) / self._width, 0, 100):.2f}%"


def action_tables(data: Any, found: Departures) -> list[dict[str, Any]]:
    """For each part of the action: the shares of its values, or its mean, in the log and in the policy."""
    tables = []
    parts = (action_columns(data.schema, actions) for actions in (found.logged, found.chosen))
    for logged, chosen in zip(*parts, strict=True):
        theirs, ours = logged.numbers, chosen.numbers
        table: dict[str, Any] = {"name": logged.name, "shares": None}
        if isinstance(data.action_space, spaces.Box):
            table |= {"logged": theirs.mean(), "chosen": ours.mean(), "gap": np.abs(theirs - ours).mean()}
        else:
            values, counts = np.unique(np.concatenate([theirs, ours]), return_counts=True)
            shown = np.sort(values[np.argsort(-counts)[:SHOWN_ACTIONS]])
            table["shares"] = [
                (logged.say(one), np.mean(theirs == one), np.mean(ours == one)) for one in shown
            ]
        tables.append(table)
    return tables
