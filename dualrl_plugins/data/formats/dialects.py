"""Tables whose header shows which program wrote them, and so what their columns mean."""

from dataclasses import dataclass, field
from typing import Any

from dualrl_plugins.data.episodes import Ends


@dataclass(frozen=True)
class Dialect:
    columns: dict[str, Any] = field(default_factory=dict)
    one_step: bool = False
    ends: Ends | None = None  # for when there is no env
    closing_rows: bool = False  # each episode's last row only gives the final observation


def dialect_of(header: list[str]) -> Dialect:
    names = set(header)

    def present(**roles: str) -> dict[str, Any]:
        return {role: name for role, name in roles.items() if name in names}

    if names >= {"episode_index", "frame_index"} and any(name.startswith("observation.") for name in names):
        return _lerobot(header, present(actions="action", rewards="next.reward", dones="next.done"))
    if names >= {"item_id", "position", "click", "propensity_score"}:  # Open Bandit
        context = [name for name in header if name.startswith(("user_feature", "user-item_affinity"))]
        roles = {"observations": ["position", *context], "actions": "item_id", "rewards": "click"}
        return Dialect(roles, one_step=True)
    if names >= {"episode_id", "transition_number", "all_action_probabilities"}:  # Coach
        return Dialect({"probabilities": "all_action_probabilities"}, ends=Ends.EARLY, closing_rows=True)
    if names >= {"obs", "new_obs", "actions", "eps_id"}:  # RLlib
        return Dialect(present(steps="t"), ends=Ends.EARLY)
    return Dialect()


def _lerobot(header: list[str], roles: dict[str, Any]) -> Dialect:
    def parts(prefix: str) -> Any:
        found = [name for name in sorted(header) if name.startswith(prefix) and not name.endswith("_is_pad")]
        found = [name for name in found if not any(word in name for word in ("image", "depth", "video"))]
        return found[0] if len(found) == 1 else found

    roles = {"observations": parts("observation."), "actions": parts("action.")} | roles
    ends = Ends.EARLY if "dones" in roles else Ends.TRUNCATED
    return Dialect({role: source for role, source in roles.items() if source}, ends=ends)
