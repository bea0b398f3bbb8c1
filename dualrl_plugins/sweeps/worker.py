"""Runs in processes of their own, so that a crash costs one run and threads are never shared.

A worker reads one task from each line of its input, and answers with a line of its own.
When the input closes, however that happens, it saves the run in hand and exits.
"""

import gc
import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

from dualrl_plugins.runs.process import collect_garbage_seldom

THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR")]
ATTEMPTS = 2  # a run whose worker was lost goes on from its checkpoint in a new one

Failure = dict[str, str] | None


def attempt(task: str, runs: list[Any]) -> Failure:
    """In this process, "train" or "check" a list of runs. Describes what went wrong, if anything."""
    from dualrl_plugins.runs.stacks import train_together
    from dualrl_plugins.runs.training import train
    from dualrl_plugins.sweeps.grid import check_runs

    try:
        if task == "check":
            check_runs(runs)
        elif len(runs) > 1:
            train_together(runs)
        else:
            train(runs[0], resume=True, wait=True)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    return None


class Pool:
    """Starts a worker for each thread that calls `run` at the same time, and keeps it for later runs."""

    def __init__(self, threads: int) -> None:
        self._environment = dict.fromkeys(THREAD_VARIABLES, str(threads)) | {"WANDB_SILENT": "true"}
        self._idle: list[Any] = []
        self._all: list[Any] = []
        self._lock, self._closed = threading.Lock(), False

    def run(self, task: str, subject: Any) -> Failure:
        for _ in range(ATTEMPTS):
            with self._lock:
                if self._closed:
                    return {"error": "The sweep was stopped."}
                worker = self._idle.pop() if self._idle else self._start()
            with suppress(OSError, ValueError):  # it died, or its input was closed
                print(json.dumps([task, subject]), file=worker.stdin, flush=True)
                answer = json.loads(worker.stdout.readline())
                self._idle.append(worker)
                return answer
        return {"error": f"Its process died {ATTEMPTS} times, last with the exit code {worker.wait()}."}

    def _start(self) -> Any:
        path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # Dask sets this for its workers. It hands memory back after each update, which doubles a run's time.
        inherited = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=inherited | self._environment | path,
            start_new_session=True,  # Ctrl-C reaches the sweep alone, which then closes its workers
        )
        self._all.append(worker)
        return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._all:
            with suppress(OSError):
                worker.stdin.close()
        for worker in self._all:
            worker.wait()
            worker.stdout.close()


def serve() -> None:
    collect_garbage_seldom()
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a run prints must not pass for an answer
    orders = os.fdopen(os.dup(sys.stdin.fileno()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()
    busy = threading.Event()

    def listen() -> None:
        for line in orders:
            busy.set()
            requests.put(line)
        requests.put("")
        if busy.is_set():
            signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    importlib.import_module("dualrl_plugins.runs.training")
    gc.freeze()  # so that collecting after each task need not search torch
    with suppress(KeyboardInterrupt, BrokenPipeError):
        while line := requests.get():
            failure = attempt(*json.loads(line))
            busy.clear()
            print(json.dumps(failure), file=answers, flush=True)
            gc.collect()  # the last agent may hold a great deal of memory


if __name__ == "__main__":
    serve()
