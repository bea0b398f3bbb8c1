"""Estimates from logs, and `fit`, against known truths.

    python benchmarks/value_from_logs.py SUITE PART ... [--only TEXT] [--seed 21] [--peer PYTHON]

SUITE is a folder with sims.py, locomotion.py and sepsis.py. Each finished job is a line of --results, and is
not run again, so a run can be stopped and resumed. With no PART, the results so far are summarised.
PYTHON is an interpreter that has d3rlpy, for the part `peer`, which follows `pairs`.
"""

import argparse
import json
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from threadpoolctl import threadpool_limits

PARTS = ("pairs", "ranks", "sepsis", "no-effect", "timing", "fit", "locomotion", "peer")
LOCOMOTION = ("hopper", "walker2d", "halfcheetah")
SMALL, LARGE = 3_000, 30_000  # rows
HELD_OUT = ("Staffing", "Reservoir")  # no setting was chosen on these
REFERENCED = ("Inventory", "Dispatch", "Maintenance(8)", "Pricing")


def plan(part, seed, done, peer):
    """The function of a part's jobs, and the arguments of each."""
    import evidence_jobs as jobs

    large = [(task, "reference", LARGE, seed + 1) for task in jobs.SIMS]
    match part:
        case "pairs":
            small = [(task, name, SMALL, seed) for task in jobs.SIMS for name in jobs.policies(task)]
            again = product(REFERENCED, ["reference"], [LARGE], range(seed + 2, seed + 4))
            return jobs.pair, [*small, *large, *again]
        case "ranks":
            return jobs.checkpoint, product(LOCOMOTION, range(11), [seed])
        case "sepsis":
            return jobs.sepsis_stays, product([1000], range(seed, seed + 10))
        case "no-effect":
            return jobs.no_effect, product([3000], range(seed, seed + 20))
        case "timing":
            return jobs.timing, [("estimate",), ("fit",)]
        case "fit":
            return jobs.fit_business, product(jobs.SIMS, [seed])
        case "locomotion":
            kinds = ("medium", "medium_expert", "mixed")
            return jobs.fit_locomotion, product(LOCOMOTION, kinds, [seed])
    from fqe_peer import ask

    ours = {tuple(row["job"]): row for row in done["pairs"]}

    def beside_ours(task, name, rows, seed):  # d3rlpy takes no MultiDiscrete actions, as Pricing has
        row, data = ours[task, name, rows, seed], jobs.log_of(jobs.SIMS[task], rows, seed)
        theirs = ask(peer, data, jobs.policy_of(task, name), row["seconds"])
        return {key: row[key] for key in ("value", "truth", "seconds")} | {"peer": theirs}

    return beside_ours, [job for job in large if job in ours and job[0] != "Pricing"]


def share(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}"


def holds(row):
    return row["low"] <= row["truth"] <= row["high"]


def gain_holds(row):
    return row["gain_low"] <= row["true_gain"] <= row["gain_high"]


def grouped(rows, position):
    groups = defaultdict(list)
    for row in rows:
        groups[row["job"][position]].append(row)
    return groups.items()


def summary(part, rows):
    match part:
        case "pairs":
            held_out = [row for row in rows if row["job"][0] in HELD_OUT]
            for task, group in [("All", rows), ("Held out", held_out), *grouped(rows, 0), *grouped(rows, 2)]:
                said = [(row["gain_verdict"] == "better", row["true_gain"] > 0) for row in group]
                yield (
                    f"{task}: returns held {share(map(holds, group))}, "
                    f"gains held {share(map(gain_holds, group))}; "
                    f"'better' for {share(word for word, true in said if not true)} that are not, "
                    f"and {share(word for word, true in said if true)} that are"
                )
            for row in rows:
                if row["job"][0] in REFERENCED and row["job"][1:3] == ["reference", LARGE]:
                    yield described(row)
        case "ranks":
            for task, group in grouped(rows, 0):
                values, truths = np.array([(row["value"], row["truth"]) for row in group]).T
                yield (
                    f"{task}: Spearman {spearmanr(values, truths).statistic:.2f}, mean absolute error "
                    f"{np.abs(values - truths).mean():.1f}, held {share(map(holds, group))}"
                )
        case "sepsis":
            width = np.median([row["high"] - row["low"] for row in rows])
            error = np.mean([abs(row["value"] - row["truth"]) for row in rows])
            yield f"held {share(map(holds, rows))}, median width {width:.2f}, mean absolute error {error:.3f}"
        case "no-effect":
            yield f"'better' for {share(row['gain_verdict'] == 'better' for row in rows)}"
            yield f"the clone for {share(row['chosen'] == 'bc' for row in rows)}"
        case "peer":
            for task, group in [("All", rows), *grouped(rows, 0)]:
                ours, theirs = (
                    np.mean([abs(row[key] - row["truth"]) for row in group]) for key in ("value", "peer")
                )
                yield f"{task}: mean absolute error {ours:.1f}, and FQE's {theirs:.1f}"
        case "locomotion":
            yield from map(described, rows)
            yield f"fit: {np.mean([row['score'] for row in rows]):.1f} over {len(rows)} logs"
        case _:
            yield from map(described, rows)


def rounded(value):
    return float(f"{value:.5g}") if isinstance(value, float | np.floating) else value


def described(row):
    shown = {name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()}
    return ", ".join(f"{name} {value}" for name, value in shown.items() if name != "part")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--only", default="", help="Run only the jobs whose arguments hold this text.")
    parser.add_argument("--seed", type=int, default=21)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--results", type=Path, default=Path("runs/value_from_logs.jsonl"))
    options = parser.parse_args()
    if "peer" in options.parts and not options.peer:
        parser.error("The part `peer` needs --peer.")
    sys.path.insert(0, str(options.suite))
    sys.dont_write_bytecode = True
    torch.set_num_threads(1)

    options.results.parent.mkdir(parents=True, exist_ok=True)
    done = defaultdict(list)
    with options.results.open("a+", buffering=1) as file, threadpool_limits(1):
        file.seek(0)
        for row in map(json.loads, file):
            done[row["part"]].append(row)
        for part in options.parts:
            function, arguments = plan(part, options.seed, done, options.peer)
            for job in map(list, arguments):
                if options.only in str(job) and all(row["job"] != job for row in done[part]):
                    done[part].append(row := {"part": part, "job": job} | function(*job))
                    file.write(json.dumps({name: rounded(value) for name, value in row.items()}) + "\n")
                    print(described(row), flush=True)
    for part in filter(done.get, PARTS):
        print(f"\n{part}", *summary(part, done[part]), sep="\n  ")


if __name__ == "__main__":
    main()
