import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from dualrl_agents import CDPO, PSRL
from dualrl_plugins import Dataset, MDPBatch, Model, Planner, TabularMDP, solve
from dualrl_plugins.models.dirichlet import Dirichlet
from dualrl_plugins.solvers.policy_iteration import PolicyIteration


def chain(name="NChain", n=8):
    return gym.make(f"dualrl_envs:dualrl/{name}-v0", n=n, max_episode_steps=-1)


def scaled(env, factor):
    return gym.wrappers.TransformReward(env, lambda reward: factor * reward)


def exact_return(agent, env):
    return TabularMDP.from_env(env).expected_return(agent.policy.table)


def optimal_return(env):
    mdp = TabularMDP.from_env(env)
    return mdp.initial @ solve(mdp).values


class Audited(PolicyIteration):
    """Checks each conservative update with dense algebra."""

    def setup(self):
        super().setup()
        self.audits = []

    def conservative_update(self, samples, reference, eta):
        table, gamma = self.context.policy.table, self.context.gamma
        q, start = table.copy(), self.start(reference.initial)
        super().conservative_update(samples, reference, eta)

        def visits(batch, policy):
            chains = np.einsum("msat,sa->mst", batch.transitions(), policy)
            return start @ np.linalg.inv(np.eye(len(q)) - gamma * chains)

        nu = visits(reference, q)[0]
        before, after = (np.einsum("ms,msa,sa->", visits(samples, p), samples.rewards, p) for p in (q, table))
        tv = nu @ np.abs(table - q).sum(axis=1) / 2 / nu.sum()
        self.audits.append((eta, tv, (after - before) / abs(before)))


@pytest.mark.parametrize("make_env", [chain, lambda: gym.make("FrozenLake-v1")])
def test_every_update_keeps_a_scheduled_bound_and_loses_no_value(make_env):
    agent = CDPO("TabularPolicy", make_env(), solver=Audited(), eta=lambda left: 0.3 * left, seed=0).learn(
        600
    )
    etas, tvs, gains = np.array(agent.planner.audits).T
    assert etas[0] > 0.29
    assert etas[-1] < 0.02
    assert (tvs <= etas + 1e-6).all()
    assert np.isclose(tvs, etas).any()
    assert gains.min() > -1e-6


def test_cdpo_has_far_less_regret_than_psrl_on_the_chain():
    cdpo, psrl = (
        np.mean([agent("TabularPolicy", chain(), seed=seed).learn(2000).regret for seed in range(3)])
        for agent in (CDPO, PSRL)
    )
    assert cdpo < 0.5 * psrl < 35


@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_small_near_reward_does_not_stall_it_at_any_scale(factor):
    agent = CDPO("TabularPolicy", scaled(chain("RiverSwim", 10), factor), seed=1).learn(1500)
    assert agent.predict(np.arange(10), deterministic=True)[0].all()


def test_the_greedy_baseline_stalls():
    agent = CDPO("TabularPolicy", chain("RiverSwim", 10), eta=0, reference="least_squares", seed=0).learn(
        1000
    )
    assert agent.regret > 800


@pytest.mark.parametrize(("name", "steps"), [("FrozenLake-v1", 10_000), ("CliffWalking-v1", 5_000)])
def test_it_learns_episodes_with_sparse_or_negative_rewards(name, steps):
    agent = CDPO("TabularPolicy", name, seed=0).learn(steps)
    assert exact_return(agent, gym.make(name)) == pytest.approx(optimal_return(gym.make(name)), rel=0.1)


def test_regret_is_the_best_rate_less_the_expected_rewards():
    class Steps(BaseCallback):
        def _on_step(self):
            self.model.logged = dict(self.model._metrics())
            return True

    env = chain("RiverSwim", 2)
    agent = PSRL("TabularPolicy", env, seed=0).learn(200, callback=Steps())
    earned = agent.replay.data.rewards.sum().item()  # they are not noisy
    assert agent.regret == pytest.approx(200 * 0.35 / 0.4 - earned, abs=1e-3)
    assert agent.logged["rollout/regret"] == agent.regret
    assert {"train/tv", "train/predicted_improvement", "model/reward_std"} <= agent.logged.keys()


def test_tuple_observations_work_and_have_no_regret():
    agent = CDPO("TabularPolicy", "Blackjack-v1", seed=0).learn(100)
    assert agent.regret is None
    assert agent.predict((12, 3, 0))[0] in (0, 1)


def test_it_learns_from_several_envs():
    agent = CDPO("TabularPolicy", make_vec_env(chain, 4), seed=0).learn(2000)
    assert agent.model.counts.visits.sum() > 1900
    assert agent.predict(np.arange(8), deterministic=True)[0].all()


def test_posterior_action_values_surround_the_truth_and_leave_the_run_alone():
    watched, plain = (PSRL("TabularPolicy", chain(n=4), seed=0).learn(1000) for _ in range(2))
    draws, mdp = watched.posterior_action_values(50), TabularMDP.from_env(chain(n=4))
    assert draws.shape == (50, 4, 2)
    truth = mdp.action_values(solve(mdp).values, 0.99)
    assert (np.abs(draws.mean(axis=0) - truth) < 4 * draws.std(axis=0)).all()
    assert (draws.std(axis=0) < 0.2 * truth).all()
    assert watched.learn(300).regret == plain.learn(300).regret


@pytest.mark.parametrize("agent_class", [CDPO, PSRL])
def test_offline_it_never_steps_the_env(agent_class):
    env = gym.make("FrozenLake-v1")
    agent = agent_class("TabularPolicy", dataset=Dataset.uniform(env, 50_000), seed=0).learn(10**6)
    assert exact_return(agent, env) > 0.95 * optimal_return(env)
    assert agent.values(0) == pytest.approx(optimal_return(env), rel=0.1)


def test_offline_it_keeps_to_a_single_demonstration():
    env = gym.make("CliffWalking-v1")
    best = solve(TabularMDP.from_env(env)).policy.argmax(axis=1)
    agent = CDPO("TabularPolicy", dataset=Dataset.collect(env, best.item, 13), seed=0).learn(1)
    limited = gym.make("CliffWalking-v1", max_episode_steps=50)
    assert evaluate_policy(agent, limited, 1, warn=False)[0] == -13


def test_a_dataset_gives_a_head_start_online():
    data = Dataset.uniform(chain(), 5000)
    agent = PSRL("TabularPolicy", chain(), dataset=data, online=True, seed=0).learn(1000)
    assert agent.regret < 10
    assert agent.model.state_dict()["visits"].sum() == 6000


def test_a_checkpoint_holds_the_posterior_and_the_settings(tmp_path):
    model = Dirichlet(optimism=0.5)
    agent = CDPO("TabularPolicy", chain(), model=model, eta=lambda left: left / 2, seed=0).learn(500)
    agent.save(tmp_path / "agent")
    loaded = CDPO.load(tmp_path / "agent", env=chain())
    assert not hasattr(model, "counts")
    assert (loaded.model.optimism, loaded.regret) == (0.5, agent.regret)
    np.testing.assert_array_equal(loaded.policy.table, agent.policy.table)
    np.testing.assert_array_equal(loaded.posterior_action_values(3), agent.posterior_action_values(3))
    assert loaded.learn(100, reset_num_timesteps=False).model.state_dict()["visits"].sum() == 600


def test_the_default_parts_settings_are_saved_too(tmp_path):
    CDPO("TabularPolicy", chain()).save(tmp_path / "agent")
    config = CDPO.load(tmp_path / "agent").config
    assert (config["model"]["pairs_per_step"], config["solver"]["min_gain"]) == (300, 0.05)


@pytest.mark.parametrize(
    "settings", [{"data_per_period": 1}, {"step_sizes": [0.01]}, {"min_gain": 1e-9}, {"pair_steps": 1}]
)
def test_the_planners_numbers_take_effect(settings):
    def table(**changed):
        return (
            CDPO("TabularPolicy", "FrozenLake-v1", solver=PolicyIteration(**changed), seed=0)
            .learn(300)
            .policy.table
        )

    assert not np.array_equal(table(**settings), table())


def test_offline_a_reload_changes_nothing_and_new_data_replaces_the_old(tmp_path):
    data = Dataset.uniform(chain(), 300)
    agent = CDPO("TabularPolicy", dataset=data, referential=False, eta=0.02, seed=0).learn(20)
    agent.save(tmp_path / "agent")
    loaded = CDPO.load(tmp_path / "agent", dataset=data)
    np.testing.assert_array_equal(loaded.learn(30).policy.table, agent.learn(30).policy.table)
    more = CDPO.load(tmp_path / "agent", dataset=Dataset.uniform(chain(), 100, seed=1))
    assert more.learn(1).model.state_dict()["visits"].sum() == 100


class Oracle(Model):
    tabular = True

    def reference(self, optimistic):
        return TabularMDP.from_env(chain())

    def sample(self, count, rng):
        return [self.reference(False)] * (count or 2)


class ValueIteration(Planner):
    tabular = True

    def referential_update(self, dynamics):
        mdp, policy = MDPBatch.of(dynamics), self.context.policy
        for _ in range(50):
            backups = mdp.action_values(policy.state_values[None], self.context.gamma)[0]
            policy.state_values[:] = backups.max(axis=1)
        policy.table[:] = np.eye(policy.n_actions)[backups.argmax(axis=1)]

    def conservative_update(self, samples, reference, eta):
        pass


@pytest.mark.parametrize("parts", [{"model": Oracle()}, {"model": Oracle(), "solver": ValueIteration()}])
def test_small_outside_parts_fit(parts):
    agent = CDPO("TabularPolicy", chain(), seed=0, **parts).learn(30)
    assert exact_return(agent, chain()) == pytest.approx(optimal_return(chain()))


def test_a_given_period_is_kept_to():
    assert PSRL("TabularPolicy", chain(), replan_every=50, seed=0).learn(500)._n_updates == 10


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("TabularPolicy", {"solver": "exact"}, "not a Planner"),
        ("TabularPolicy", {"model": "ensemble"}, "is for networks"),
        ("MlpPolicy", {"model": "dirichlet"}, "is for tables"),
        ("TabularPolicy", {"eta": -0.1}, "eta"),
        ("TabularPolicy", {"reference": "hopeful"}, "least_squares"),
        ("TabularPolicy", {"referential": False, "eta": 0}, "referential=False"),
        ("TabularPolicy", {"dataset": Dataset(observations=[0, 1], actions=[0, 1])}, "rewards"),
    ],
)
def test_bad_settings_are_refused_before_learning(policy, settings, message):
    with pytest.raises(ValueError, match=message):
        CDPO(policy, chain(), **settings)


def test_regret_is_unknown_under_a_wrapper_that_changes_the_problem():
    swapped = gym.wrappers.TransformAction(gym.make("FrozenLake-v1"), lambda action: 3 - action, None)
    assert CDPO("TabularPolicy", swapped).learn(5).regret is None
