"""The cost of an env step in CDPO, beside mbrl-lib's MBPO and PETS.

    python benchmarks/deep_speed.py PEER_PYTHON

PEER_PYTHON is the interpreter of a virtual environment made with
`pip install torch==2.13.0 mbrl==0.2.0`, then `pip install hydra-core==1.3.2 omegaconf==2.3.0`.

Each library runs its own training loop on one thread, on an env that costs next to nothing. Both have the
same ensemble, actor and critic widths, batch sizes, model updates, critic updates, actor updates, imagined
transitions, candidates, particles, lookahead and search iterations. MBPO has twin critics where `dyna` has
one. PETS trains no actor or critic, so `mpc` runs with updates_per_step=0. Budget: about three minutes.
"""

import functools
import math
import os
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np

SIZES = {
    "small": {
        "obs": 3,
        "act": 1,
        "members": 5,
        "model": [64] * 3,
        "width": 128,
        "candidates": 64,
        "ahead": 5,
    },
    "large": {
        "obs": 17,
        "act": 6,
        "members": 7,
        "model": [200] * 4,
        "width": 256,
        "candidates": 200,
        "ahead": 10,
    },
}
PEERS = {"dyna": "MBPO", "mpc": "PETS"}
WARMUP, PERIOD, UNTIMED, TIMED = 1300, 10, 50, 20  # env steps
MODEL_BATCH, MODEL_UPDATES = 128, 2
BATCH, UPDATES, HORIZON, ITERATIONS = 256, 8, 4, 4
HELD_OUT = 0.05


class Timed(Exception):
    """Carries the CPU seconds of an env step out of a training loop."""


class Stopwatch(gym.Env):
    """A damped linear system, which times the steps after learning has started and been compiled."""

    def __init__(self, size):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size["obs"],))
        self.action_space = gym.spaces.Box(-1, 1, (size["act"],))
        self.rng, self.times = np.random.default_rng(0), []
        self.gains = self.rng.standard_normal((size["obs"], size["act"]))

    def reset(self, **_):
        self.state = self.rng.standard_normal(self.observation_space.shape)
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.times.append(time.process_time())
        if len(self.times) > WARMUP + UNTIMED + TIMED:
            raise Timed((self.times[-1] - self.times[-1 - TIMED]) / TIMED)
        self.state = 0.9 * self.state + 0.1 * self.gains @ action
        return self.state.astype(np.float32), -float(self.state @ self.state), False, False, {}


def ours(solver, size):
    from dualrl_agents import CDPO
    from dualrl_plugins import MPC, Dyna, Ensemble

    planner = Dyna(HORIZON, UPDATES, actor_every=1)
    if solver == "mpc":
        planner = MPC(size["ahead"], size["candidates"], ITERATIONS, updates_per_step=0)
    model = Ensemble(size["members"], size["model"], updates_per_step=0.01)
    settings = {"learning_starts": WARMUP, "replan_every": PERIOD, "batch_size": BATCH, "seed": 0}
    arch = {"net_arch": [size["width"]] * 2}
    agent = CDPO("MlpPolicy", Stopwatch(size), model=model, solver=planner, policy_kwargs=arch, **settings)
    agent.learn(WARMUP)  # the first fit is not timed, so it is kept short
    agent.model.updates_per_step = MODEL_UPDATES
    agent.learn(sys.maxsize // 2, reset_num_timesteps=False)


def theirs(solver, size):
    import hydra
    from mbrl.algorithms import mbpo, pets
    from mbrl.env.termination_fns import no_termination
    from omegaconf import OmegaConf

    hydra.utils.instantiate = functools.partial(hydra.utils.instantiate, _recursive_=False)
    config, env = OmegaConf.create(peer_config(solver, size)), Stopwatch(size)
    with tempfile.TemporaryDirectory() as folder:
        if solver == "dyna":
            mbpo.train(env, env, no_termination, config, silent=True, work_dir=folder)
        else:
            pets.train(env, no_termination, None, config, silent=True, work_dir=folder)


def peer_config(solver, size):
    sac = {"gamma": 0.99, "tau": 0.005, "alpha": 0.2, "policy": "Gaussian", "target_update_interval": 1}
    sac |= {"automatic_entropy_tuning": True, "target_entropy": -1, "hidden_size": size["width"]}
    search = {"num_iterations": ITERATIONS, "elite_ratio": 0.125, "population_size": size["candidates"]}
    search |= {"alpha": 0.1, "lower_bound": "???", "upper_bound": "???", "return_mean_elites": True}
    agents = {
        "dyna": {
            "_target_": "mbrl.third_party.pytorch_sac_pranz24.sac.SAC",
            "num_inputs": "???",
            "action_space": {"_target_": "gym.env.Box", "low": "???", "high": "???", "shape": "???"},
            "args": sac | {"device": "cpu", "lr": 3e-4},
        },
        "mpc": {
            "_target_": "mbrl.planning.TrajectoryOptimizerAgent",
            "action_lb": "???",
            "action_ub": "???",
            "planning_horizon": size["ahead"],
            "optimizer_cfg": {"_target_": "mbrl.planning.CEMOptimizer", "device": "cpu", **search},
        },
    }
    batches_per_epoch = math.ceil(WARMUP * (1 - HELD_OUT) / MODEL_BATCH)
    return {
        "seed": 0,
        "device": "cpu",
        "dynamics_model": {
            "_target_": "mbrl.models.GaussianMLP",
            "device": "cpu",
            "in_size": "???",
            "out_size": "???",
            "num_layers": len(size["model"]),
            "hid_size": size["model"][0],
            "ensemble_size": size["members"],
            "propagation_method": "random_model",
            "activation_fn_cfg": {"_target_": "torch.nn.SiLU"},
        },
        "algorithm": {
            "agent": agents[solver],
            **dict.fromkeys(["normalize", "target_is_delta", "learned_rewards"], True),
            **dict.fromkeys(["sac_samples_action", "random_initial_explore"], True),
            "initial_exploration_steps": WARMUP,
            "freq_train_model": PERIOD,
            "real_data_ratio": 0.0,
            "num_particles": size["members"],
        },
        "overrides": {
            "num_steps": 2 * WARMUP,
            "epoch_length": 100,
            "model_lr": 1e-3,
            "model_wd": 1e-5,
            "model_batch_size": MODEL_BATCH,
            "validation_ratio": HELD_OUT,
            "freq_train_model": PERIOD,
            "num_epochs_train_model": MODEL_UPDATES * PERIOD // batches_per_epoch,
            "patience": None,
            # `dyna` passes twice over each imagined transition. The peer wants a multiple of its members.
            "effective_model_rollouts_per_step": UPDATES
            * BATCH
            // 2
            // HORIZON
            // size["members"]
            * size["members"],
            "rollout_schedule": [1, 2, HORIZON, HORIZON],
            "num_sac_updates_per_step": UPDATES,
            "sac_updates_every_steps": 1,
            "num_epochs_to_retain_sac_buffer": 1,
            "sac_batch_size": BATCH,
        },
    }


def seconds(python, *case):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    output = subprocess.check_output([python, __file__, *case], env=environment, text=True)
    return float(output.split()[-1])


def main():
    match sys.argv[1:]:
        case [side, solver, size]:
            try:
                {"ours": ours, "theirs": theirs}[side](solver, SIZES[size])
            except Timed as timed:
                print(timed)
        case [peer_python]:
            print("| Solver | Peer | Size | Ours, ms a step | Peer, ms a step | Ratio |\n" + "|---" * 6 + "|")
            for solver, peer in PEERS.items():
                for size in SIZES:
                    mine = 1000 * seconds(sys.executable, "ours", solver, size)
                    other = 1000 * seconds(peer_python, "theirs", solver, size)
                    row = f"| {solver} | {peer} | {size} | {mine:.1f} | {other:.1f} | {other / mine:.1f}x |"
                    print(row, flush=True)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
