"""Where runs happen. Each function yields a run's folder and its failure, if any, as soon as it ends.

It first checks the runs, and starts none if one of them is refused.
"""

import uuid
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.runs.folder import RunFolder
from dualrl_plugins.runs.settings import Settings
from dualrl_plugins.sweeps.grid import check_runs, one_of_each_kind
from dualrl_plugins.sweeps.stacks import plan_stacks
from dualrl_plugins.sweeps.worker import Failure, Pool, attempt

Endings = Generator[tuple[str, Failure]]

_pools: dict[str, Pool] = {}  # on a Dask worker, one for each sweep that it serves


def in_this_process(runs: list[Settings], threads: int, stack: bool) -> Endings:
    from threadpoolctl import threadpool_limits

    check_runs(runs)
    waiting = plan_stacks(runs, 1 if stack else len(runs))[::-1]
    while waiting:
        with threadpool_limits(threads):
            failure = attempt("train", tried := waiting.pop())
        yield from _settle(tried, failure, waiting.append)


def on_this_machine(runs: list[Settings], threads: int, stack: bool, workers: int) -> Endings:
    pool, executor = Pool(threads), ThreadPoolExecutor(workers)
    try:
        # Checking needs torch. The workers load it anyway, all at once, so this process is spared that.
        kinds = [one_of_each_kind(runs)] * min(workers, len(runs))
        if any(executor.map(partial(pool.run, "check"), kinds)):
            check_runs(runs)  # to raise the error itself
        stacks = plan_stacks(runs, workers if stack else len(runs))
        yield from _as_they_end(stacks, lambda runs: executor.submit(pool.run, "train", runs), {})
    finally:
        pool.close()
        executor.shutdown(cancel_futures=True)


def on_cluster(runs: list[Settings], threads: int, stack: bool, scheduler: str) -> Endings:
    """Each thread of a Dask worker looks after one task at a time. Dask reassigns a lost worker's tasks."""
    check_runs(runs)
    distributed, sweep_id = import_extra("distributed", "cluster"), uuid.uuid4().hex
    with distributed.Client(scheduler, set_as_default=False) as client:
        workers = sum(client.nthreads().values()) if stack else 0  # none may have started yet
        futures: dict[Any, list[Settings]] = {}
        submit = partial(client.submit, _run_on_worker, sweep_id, threads, pure=False)
        try:
            yield from _as_they_end(plan_stacks(runs, workers or len(runs)), submit, futures)
        finally:
            with suppress(OSError):
                if client.status == "running":  # workers that have lost their scheduler stop by themselves
                    client.cancel(list(futures))
                    client.run(_close_on_worker, sweep_id, on_error="ignore")


def _as_they_end(
    stacks: list[list[Settings]], submit: Callable[[list[Settings]], Any], futures: dict[Any, list[Settings]]
) -> Endings:
    """`futures` holds the tasks that have not ended."""
    ended: SimpleQueue[Any] = SimpleQueue()

    def start(runs: list[Settings]) -> None:
        try:
            future = submit(runs)
        except Exception as error:  # the scheduler is lost
            (future := Future()).set_exception(error)
        futures[future] = runs
        future.add_done_callback(ended.put)

    for runs in stacks:
        start(runs)
    while futures:
        runs = futures.pop(future := ended.get())
        try:
            failure = future.result()
        except Exception as error:
            failure = {"error": f"{type(error).__name__}: {error}"}
        yield from _settle(runs, failure, start)


def _settle(runs: list[Settings], failure: Failure, start: Callable[[list[Settings]], None]) -> Endings:
    """What a stack left unfinished goes on alone, so that a run that fails costs no other."""
    if len(runs) > 1 and failure:
        warnings.warn(
            f"{len(runs)} runs failed as a stack, and go on alone. {failure['error']}", stacklevel=1
        )
    for run in runs:
        if len(runs) == 1:
            yield run["out"], failure
        elif RunFolder(run["out"]).result.exists():
            yield run["out"], None
        else:
            start([run])


def _run_on_worker(sweep_id: str, threads: int, runs: list[Settings]) -> Failure:
    return _pools.setdefault(sweep_id, Pool(threads)).run("train", runs)


def _close_on_worker(sweep_id: str) -> None:
    if sweep_id in _pools:
        _pools.pop(sweep_id).close()
