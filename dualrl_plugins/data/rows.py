"""Between a dataset's rows and the batches of vector envs, replay buffers and Minari."""

from typing import Any

import numpy as np
from gymnasium import spaces

from dualrl_plugins.data.conform import as_box
from dualrl_plugins.data.episodes import close
from dualrl_plugins.data.fields import Field, Fields, map_leaves


class DictRows(dict):
    """A dict of arrays that takes a whole observation as `rows[index] = observation`."""

    def __setitem__(self, index: Any, observation: Any) -> None:
        for key, part in self.items():
            part[index] = observation[key]


def allocate(space: spaces.Space, n_rows: int) -> Field:
    if isinstance(space, spaces.Dict):
        return DictRows({key: allocate(part, n_rows) for key, part in space.items()})
    low, _, dtype = as_box(space)
    return np.zeros((n_rows, *low.shape), dtype)


def as_rows(batch: Any) -> Field:
    """A batch as a field: for a Tuple space, its parts become columns."""
    return map_leaves(
        lambda part: np.column_stack(part) if isinstance(part, tuple) else np.asarray(part), batch
    )


def from_rows(field: Field, space: Any) -> Any:
    """The batch that `as_rows` would turn into `field`."""
    if isinstance(space, spaces.Dict):
        return {key: from_rows(field[key], part) for key, part in space.items()}
    return tuple(field.T) if isinstance(space, spaces.Tuple) else field


def unweave(streams: Fields, times: np.ndarray, usable: np.ndarray) -> Fields:
    """Arrays indexed by (time, env) as rows, env after env.

    `usable[i, j]` keeps env j's step at `times[i]`. Each env's last episode but the final one is cut short.
    """
    envs, places = np.nonzero(usable.T)
    rows = times[places], envs
    fields = {name: map_leaves(lambda array: array[rows], stream) for name, stream in streams.items()}
    close(fields, np.flatnonzero(np.diff(envs)))
    return fields
