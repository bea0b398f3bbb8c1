"""Several datasets as one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from dualrl_plugins.core.spaces import SPACES
from dualrl_plugins.data import episodes
from dualrl_plugins.data.fields import Fields, join
from dualrl_plugins.data.masks import MASKS
from dualrl_plugins.data.schema import translation
from dualrl_plugins.data.schema.familiarity import Familiarity
from dualrl_plugins.data.validation import PER_ROW


def join_logs(logs: list[Fields], as_dataset: Callable[[Fields], Any]) -> Fields:
    """The rows of `logs` in turn, under one schema. No episode runs on from one into the next."""
    schema = translation.unify(logs)
    parts = [as_dataset(log) for log in logs]
    fields: Fields = {"dropped_rows": sum(part.dropped_rows for part in parts)}
    for name in SPACES:
        known = [part._fields[name] for part in parts if name not in part.inferred_spaces]
        if any(space != known[0] for space in known):
            raise ValueError(f"The datasets differ in {name}: {known}.")
        fields.update({name: known[0]} if known else {})
    for name in PER_ROW:
        columns = [part._fields.get(name) for part in parts]
        if any(column is not None for column in columns):
            if name == "dropped_rewards":
                columns = [part._fields.get(name, np.zeros(len(part), np.float32)) for part in parts]
            if name in MASKS:
                width = next(column.shape[1] for column in columns if column is not None)
                columns = [part._fields.get(name, np.ones((len(part), width), bool)) for part in parts]
            fields[name] = join(columns, name)
    # Episode starts alone do not show in a mixture with independent transitions.
    starts = [start for part in parts if (start := part.start_observations()) is not None]
    if starts and any(part.initial_observations is not None or not part.n_episodes for part in parts):
        fields["initial_observations"] = join(starts, "initial_observations")
    seams = np.cumsum([len(part) for part in parts]) - 1
    episodes.close(fields, seams[[index for index, part in enumerate(parts[:-1]) if part.n_episodes]])
    if schema is not None:
        sketch = schema.familiarity or Familiarity.fit(fields["observations"])
        translation.adopt(fields, replace(schema, familiarity=sketch))
    return fields
