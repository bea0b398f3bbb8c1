"""d3rlpy's FQE, for value_from_logs.py. `ask` runs this file in d3rlpy's own Python.

The policy's actions come along with the log, in extra columns that the Q-function does not read.
"""

import functools
import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ANSWER = "estimate: "


def ask(python, data, policy, seconds):
    """FQE's estimate at γ = 0.99, after that many processor seconds of updates."""
    ends = np.zeros(len(data), bool)
    ends[data.episode_ends] = True
    with tempfile.TemporaryDirectory() as folder:
        fields = {
            name: getattr(data, name) for name in ("observations", "actions", "rewards", "terminations")
        }
        np.savez(path := Path(folder, "log.npz"), **fields, ends=ends, chosen=policy(data.observations))
        peer = started(python)
        print(json.dumps([str(path), seconds]), file=peer.stdin, flush=True)
        return next(float(line.removeprefix(ANSWER)) for line in peer.stdout if line.startswith(ANSWER))


@functools.cache
def started(python):
    return subprocess.Popen([python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def estimate(path, seconds):
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    logging.disable()
    d3rlpy.seed(0)
    log = dict(np.load(path))
    seen, size, discrete = log["observations"], len(log["ends"]), log["actions"].dtype.kind == "i"
    width, chosen = seen.shape[1], log["chosen"].reshape(size, -1)
    inputs = np.hstack([(seen - seen.mean(0)) / (seen.std(0) + 1e-3), chosen]).astype(np.float32)
    # Centred, or most of its time would go on the level. Small, since its Huber loss fits a mean only then.
    mean, scale = float(log["rewards"].mean()), 0.1 / float(log["rewards"].std())
    assert not log["terminations"].any(), "Centring rewards needs a task that never ends."
    rewards = (log["rewards"] - mean) * scale
    buffer = d3rlpy.dataset.MDPDataset(inputs, log["actions"], rewards, log["terminations"], log["ends"])

    def act(rows):
        return rows[:, width].long() if discrete else rows[:, width:]

    config = d3rlpy.ope.FQEConfig(
        learning_rate=5e-4,
        target_update_interval=5,  # its default of 100 would need 50,000 updates for this horizon
        encoder_factory=d3rlpy.models.VectorEncoderFactory([64, 64]),
    )
    algo = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(algo, config)
    fqe.build_with_dataset(buffer)
    for network in (*fqe.impl.modules.q_funcs, *fqe.impl.modules.targ_q_funcs):
        shown = torch.ones(inputs.shape[1])
        shown[width:] = 0
        network._encoder.register_forward_pre_hook(
            lambda _, given, shown=shown: (given[0] * shown, *given[1:])
        )
    end = time.process_time() + seconds
    while time.process_time() < end:
        fqe.update(buffer.sample_transition_batch(config.batch_size))
    starts = inputs[np.roll(log["ends"], 1)]
    return float(fqe.predict_value(starts, act(torch.tensor(starts)).numpy()).mean()) / scale + mean / 0.01


if __name__ == "__main__":
    for request in sys.stdin:
        print(f"{ANSWER}{estimate(*json.loads(request))}", flush=True)
