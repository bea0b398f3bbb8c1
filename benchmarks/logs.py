"""Loading a customer log from Parquet, and deciding for its rows, each in a fresh process on one core.

Usage: python benchmarks/logs.py [--rows 10000000] [--decisions 1000000]
Times are processor seconds after the imports. Peak memory is read on Linux only.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from dualrl_plugins import Dataset
from dualrl_plugins.data.answers import write_decisions

WEEKS = 50


def make_log(size):
    """Week by week, so that every customer's rows are interleaved with the others'."""
    rng = np.random.default_rng(0)
    week, customer = np.divmod(np.arange(size), size // WEEKS)
    columns = {"customer_id": customer, "date": np.datetime64("2024-01-01", "s") + week * 7 * 86_400}
    columns |= {f"reading_{index}": rng.normal(size=size) for index in range(4)}
    for name, labels in (("plan", ["basic", "plus", "pro"]), ("action", ["call", "email", "none"])):
        columns[name] = pa.array(labels).take(rng.integers(3, size=size))
    return pa.table(columns | {"reward": rng.normal(size=size), "churned": week == WEEKS - 1})


def status(key):
    return 1024 * int(Path("/proc/self/status").read_text().split(key)[1].split()[0])


def measured(function, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # forget this process's peak so far
    before, start = status("VmRSS:"), time.process_time()
    function(*arguments)
    return time.process_time() - start, status("VmHWM:") - before


def run(job, path):
    warnings.simplefilter("ignore")
    pa.set_cpu_count(1)
    if job == "load":
        return measured(lambda: Dataset.load(path).for_env())
    import torch

    from dualrl_agents import BC

    torch.set_num_threads(1)
    model = BC("MlpPolicy", dataset=Dataset.from_frame(make_log(5000)), seed=0)
    if job == "predict":
        return measured(model.predict, pd.read_csv(path), None, None, True)
    return measured(write_decisions, model, path, path.with_name("out.csv"), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--decisions", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, rows = Path(folder, "log.parquet"), Path(folder, "rows.csv")
        pa.parquet.write_table(table := make_log(arguments.rows), log)
        print(f"The log's columns take {table.nbytes / 2**20:.0f} MiB.\n")
        del table
        pa.csv.write_csv(make_log(arguments.decisions), rows)
        print("| Job | Rows | Seconds | Peak memory, MiB |\n|---|---|---|---|")
        for job, path in (("load", log), ("predict", rows), ("dualrl predict", rows)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, peak = pool.apply(run, [job, path])
            size = arguments.rows if job == "load" else arguments.decisions
            print(f"| {job} | {size:,} | {seconds:.1f} | {peak / 2**20:.0f} |", flush=True)


if __name__ == "__main__":
    main()
