"""d3rlpy's side of the benchmarks. It runs in d3rlpy's own Python.

    PEER_PYTHON benchmarks/d3rlpy_peer.py '{"algorithm": "iql", "data": "data.npz", "serves": true}'

With `serves`, it times updates as `peers.serve` says. Otherwise it learns, and prints one line of JSON.
Each of `checkpoints` is a processor time and a path. The policy at that time is written there as TorchScript,
so that it is scored on the same envs as ours.
"""

import json
import logging
import subprocess
import sys

import numpy as np
from peers import seconds, serve


def ask(python, **request):
    """Run this file under `python`, and return what it measured."""
    done = subprocess.run(
        [python, __file__, json.dumps(request)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def as_buffer(d3rlpy, data):
    """Each transition as a two-step episode: d3rlpy has no other way to take next observations."""
    actions = data["actions"].reshape(len(data["actions"]), -1)
    pairs = np.stack([data["observations"], data["next_observations"]], 1).astype(np.float32)
    rewards = data["rewards"].astype(np.float32)[:, None]
    episodes = [
        d3rlpy.dataset.Episode(
            pair[: 2 - ended], np.stack([action] * (2 - ended)), np.stack([reward] * (2 - ended)), bool(ended)
        )
        for pair, action, reward, ended in zip(
            pairs, actions, rewards, data["terminations"].astype(int), strict=True
        )
    ]
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes)


def build(d3rlpy, algorithm, width, data, settings):
    """The algorithm with scaled inputs, without which it does far worse."""
    encoder = d3rlpy.models.VectorEncoderFactory([width, width])
    observations, actions = data["observations"], data["actions"]
    scaler = d3rlpy.preprocessing.StandardObservationScaler(observations.mean(0), observations.std(0))
    common = {"batch_size": 256, "observation_scaler": scaler, **settings}
    if algorithm in ("iql", "cql"):
        common["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler(actions.min(0), actions.max(0))
        common |= {"actor_encoder_factory": encoder, "critic_encoder_factory": encoder}
        if algorithm == "cql":
            return d3rlpy.algos.CQLConfig(**common).create()
        return d3rlpy.algos.IQLConfig(value_encoder_factory=encoder, **common).create()
    config = {"double_dqn": d3rlpy.algos.DoubleDQNConfig, "discrete_cql": d3rlpy.algos.DiscreteCQLConfig}[
        algorithm
    ]
    return config(encoder_factory=encoder, **common).create()


def measure(algorithm, data, serves=False, width=256, seed=0, checkpoints=(), settings=None):
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    logging.disable()
    d3rlpy.seed(seed)
    data = dict(np.load(data))
    buffer, agent = as_buffer(d3rlpy, data), build(d3rlpy, algorithm, width, data, settings or {})
    agent.build_with_dataset(buffer)

    def learn(updates):
        for _ in range(updates):
            agent.update(buffer.sample_transition_batch(256))  # `fit`, less its logging

    if serves:
        return serve(learn)
    spent = 0.0
    for until, path in checkpoints:
        while spent < until:
            spent += seconds(learn, 1)
        agent.save_policy(path)
    return {"seconds": spent}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
