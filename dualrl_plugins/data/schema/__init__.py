"""What a table's columns mean, so that its rows become arrays, and actions become its own labels again."""

from dataclasses import asdict, dataclass, field
from typing import Any

from dualrl_plugins.data.schema.actions import Actions
from dualrl_plugins.data.schema.encoding import Column, Encoding
from dualrl_plugins.data.schema.familiarity import Familiarity


@dataclass(frozen=True)
class Schema:
    observations: Any  # an Encoding, or for Dict observations a dict of them
    actions: Actions
    familiarity: Familiarity | None = None
    options: dict[str, Any] = field(default_factory=dict)  # with which `Dataset.load` reads another such log
    readings: dict[str, str] = field(default_factory=dict)  # how each of the table's columns was read

    @property
    def encodings(self) -> list[Encoding]:
        return _leaves(self.observations)

    @property
    def columns(self) -> list[Column]:
        """Those that make up the observation."""
        return [column for encoding in self.encodings for column in encoding.columns]

    @property
    def plain(self) -> bool:
        """Whether the arrays hold the table's own numbers, as an env would give and take them."""
        return self.actions.plain and all(column.plain for column in self.columns)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Schema:
        familiarity = saved["familiarity"] and Familiarity(**saved["familiarity"])
        parts = _encodings(saved["observations"]), Actions(**saved["actions"]), familiarity
        return cls(*parts, saved["options"], saved["readings"])


def _leaves(tree: Any) -> list[Encoding]:
    return [leaf for part in tree.values() for leaf in _leaves(part)] if isinstance(tree, dict) else [tree]


def _encodings(saved: dict[str, Any]) -> Any:
    if not isinstance(saved.get("columns"), list):
        return {key: _encodings(part) for key, part in saved.items()}
    columns = [Column(**column) for column in saved["columns"]]
    return Encoding(columns, saved["bare"], saved["coded"], saved["dtype"])
