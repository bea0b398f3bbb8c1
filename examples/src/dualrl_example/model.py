import numpy as np

from dualrl_plugins import Model, TabularMDP, Transitions


class Bootstrap(Model):
    """Counts, reweighted at random for each draw. Each pair starts with one made-up step that ends."""

    tabular = True

    def setup(self) -> None:
        self.index, shape = self.context.policy.index, self.context.policy.table.shape
        self.counts = np.concatenate([np.zeros((*shape, shape[0])), np.ones((*shape, 1))], axis=2)
        self.rewards, self.starts = np.zeros(shape), np.full(shape[0], 1e-6)

    def observe(self, rows: Transitions) -> None:
        pairs = self.index(rows.observations), rows.actions - self.context.policy.first_action
        outcomes = np.where(rows.terminations, -1, self.index(rows.next_observations))
        np.add.at(self.counts, (*pairs, outcomes), 1)
        np.add.at(self.rewards, pairs, rows.rewards)

    def observe_starts(self, observations: np.ndarray) -> None:
        np.add.at(self.starts, self.index(observations), 1)

    def reference(self, optimistic: bool) -> TabularMDP:
        return self._mdp(self.counts, bonus=float(optimistic))

    def sample(self, count: int | None, rng: np.random.Generator) -> list[TabularMDP]:
        return [self._mdp(rng.gamma(self.counts), bonus=0.0) for _ in range(count or 8)]

    def _mdp(self, weights: np.ndarray, bonus: float) -> TabularMDP:
        chances, pay = weights / weights.sum(2, keepdims=True), (self.rewards + bonus) / self.counts.sum(2)
        return TabularMDP(chances[..., :-1], pay, self.starts / self.starts.sum(), chances[..., -1])

    def state_dict(self) -> dict:
        return {"tables": [self.counts, self.rewards, self.starts]}

    def load_state_dict(self, state: dict) -> None:
        self.counts, self.rewards, self.starts = state["tables"]
