"""What came before each row of a table, for a model that decides from a history."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dualrl_plugins.data import decisions
from dualrl_plugins.data.fields import Field, take
from dualrl_plugins.data.formats.columns import MissingColumnError, names_in
from dualrl_plugins.data.formats.contents import action_values
from dualrl_plugins.data.formats.frames import arrange_rows, open_source
from dualrl_plugins.data.formats.layout import MARKS
from dualrl_plugins.data.formats.options import Options
from dualrl_plugins.data.formats.source import Source
from dualrl_plugins.data.formats.tables import Table
from dualrl_plugins.data.schema import Schema

NEEDED = ("observations", "actions", "episodes", "steps", "order")
ADVICE = (
    "This model decides from a history, so give it each episode's earlier rows too, as its log had them, "
    "with the actions taken. Leave the action empty in the row to be decided."
)


@dataclass
class Past:
    """A table's rows, episode by episode."""

    observations: Field
    actions: np.ndarray
    elapsed: np.ndarray  # each row's steps since its episode began
    places: np.ndarray  # where each of the table's rows lies among these

    def states(self, model: Any, rows: slice) -> tuple[np.ndarray]:
        """What `model.predict` takes as the `state` of these rows of the table."""
        places = self.places[rows]
        return (model.history.recall(self.observations, self.actions, places, self.elapsed[places]),)


def read_past(model: Any, schema: Schema, table: Table) -> Past:
    """Episodes begin and end where they would if the table were loaded as a log."""
    logged = schema.options.get("columns", {})
    needed = {role: logged[role] for role in (*NEEDED, "categories") if list(names_in(logged.get(role, [])))}
    optional = {role: logged[role] for role in MARKS if role in logged}
    try:
        source, chosen = open_source(table, Options(needed, inherited=optional))
    except MissingColumnError as error:
        raise ValueError(f"{error} {ADVICE}") from None
    source.roles.pop("next_observations", None)
    marks = {role: source.flags(role) for role in MARKS if role in source.roles}
    plan, _ = arrange_rows(source, marks, "episodes" in chosen)
    rows = np.arange(len(source.closing))
    order = rows if plan is None or plan.order is None else plan.order
    starts = rows == 0 if plan is None else plan.starts.copy()
    if plan is not None:
        starts[plan.gaps + 1] = True
    for role, flags in marks.items():
        starts |= flags[order] if role == "episode_starts" else np.append(False, flags[order][:-1])
    if (unknown := source.closing[order][:-1] & ~starts[1:]).any():
        raise ValueError(f"Row {order[unknown.argmax()]} has no action, but its episode goes on. {ADVICE}")
    shown = Table({table.header[place]: source.column(place) for place in source.places("observations")})
    shown.mark = table.mark
    observations = decisions.read_rows(schema, shown).observations
    elapsed = rows - np.maximum.accumulate(rows * starts)
    return Past(take(observations, order), _actions(model, schema, source)[order], elapsed, np.argsort(order))


def _actions(model: Any, schema: Schema, source: Source) -> np.ndarray:
    space, count = model.action_space, len(source.closing)
    if source.closing.all():  # every episode has just begun, so none of these is read
        return np.broadcast_to(getattr(space, "start", 0), (count, *space.shape)).astype(space.dtype)
    taken = schema.actions.encode([action_values(source, place) for place in source.places("actions")])
    return taken.reshape(count, *space.shape).astype(space.dtype)
