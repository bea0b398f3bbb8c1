"""Where runs happen. Each function yields a run's folder and its failure, if any, as soon as it ends.

It first checks the runs, and starts none if one of them is refused.
"""

import uuid
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.runs.settings import Settings
from dualrl_plugins.sweeps.grid import check_runs, one_of_each_kind
from dualrl_plugins.sweeps.worker import Failure, Pool, attempt

Endings = Generator[tuple[str, Failure]]

_pools: dict[str, Pool] = {}  # on a Dask worker, one for each sweep that it serves


def in_this_process(runs: list[Settings], threads: int) -> Endings:
    from threadpoolctl import threadpool_limits

    check_runs(runs)
    for settings in runs:
        with threadpool_limits(threads):
            failure = attempt("train", settings)
        yield settings["out"], failure


def on_this_machine(runs: list[Settings], threads: int, workers: int) -> Endings:
    pool, executor = Pool(threads), ThreadPoolExecutor(workers)
    try:
        # Checking needs torch. The workers load it anyway, all at once, so this process is spared that.
        kinds = [one_of_each_kind(runs)] * min(workers, len(runs))
        if any(executor.map(partial(pool.run, "check"), kinds)):
            check_runs(runs)  # to raise the error itself
        futures = {executor.submit(pool.run, "train", settings): settings["out"] for settings in runs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.close()
        executor.shutdown(cancel_futures=True)


def on_cluster(runs: list[Settings], threads: int, scheduler: str) -> Endings:
    """Each thread of a Dask worker looks after one run at a time. Dask reassigns a lost worker's runs."""
    check_runs(runs)
    distributed, sweep_id = import_extra("distributed", "cluster"), uuid.uuid4().hex
    with distributed.Client(scheduler, set_as_default=False) as client:
        futures = {
            client.submit(_run_on_worker, sweep_id, threads, settings, pure=False): settings["out"]
            for settings in runs
        }
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                try:
                    failure = future.result()
                except Exception as error:
                    failure = {"error": f"{type(error).__name__}: {error}"}
                yield futures[future], failure
        finally:
            with suppress(OSError):
                if client.status == "running":  # workers that have lost their scheduler stop by themselves
                    client.cancel(list(futures))
                    client.run(_close_on_worker, sweep_id, on_error="ignore")


def _run_on_worker(sweep_id: str, threads: int, settings: Settings) -> Failure:
    return _pools.setdefault(sweep_id, Pool(threads)).run("train", settings)


def _close_on_worker(sweep_id: str) -> None:
    if sweep_id in _pools:
        _pools.pop(sweep_id).close()
