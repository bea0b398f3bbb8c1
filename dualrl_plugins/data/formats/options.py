"""How a log is to be read."""

from dataclasses import dataclass, field
from typing import Any

from dualrl_plugins.data.episodes import Ends
from dualrl_plugins.data.formats.columns import ColumnMap, checked_roles
from dualrl_plugins.data.schema import Schema


@dataclass(frozen=True)
class Options:
    columns: dict[str, Any] = field(default_factory=dict)  # by role
    one_step: bool = False
    ends: Ends | None = None
    plain: bool = False  # an env gives the spaces, so every cell must be a number
    inherited: dict[str, Any] = field(default_factory=dict)  # columns of an earlier log, for the other roles
    labels: list[list[Any]] | None = None  # that log's actions, of which this one may take only some

    @classmethod
    def of(
        cls, columns: ColumnMap | None, one_step: bool, ends: str | None, has_env: bool, like: Schema | None
    ) -> Options:
        earlier = like.options if like else {}
        ends = ends or earlier.get("ends")
        if ends is not None and ends not in Ends:
            raise ValueError(f"ends must be one of {', '.join(Ends)}, not {ends!r}.")
        return cls(
            checked_roles(columns or {}),
            one_step or earlier.get("one_step", False),
            None if ends is None else Ends(ends),
            has_env and (like is None or like.plain),
            earlier.get("columns", {}),
            like.actions.labels if like else None,
        )
