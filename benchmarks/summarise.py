"""A Markdown table from a file in benchmarks/results, which has a row for each task, method and seed.

python benchmarks/summarise.py benchmarks/results/regret.csv regret
"""

import argparse
from pathlib import Path

import pandas as pd
from scipy import stats


def cell(values: pd.Series) -> str:
    """The mean ± half of Student's 95% interval, and the number of seeds."""
    values = values.dropna()
    if values.empty:
        return ""
    digits = 1 if values.abs().max() < 100 else 0
    half = stats.t.ppf(0.975, len(values) - 1) * values.sem() if len(values) > 1 else None
    return f"{values.mean():,.{digits}f}{'' if half is None else f' ± {half:,.{digits}f}'} ({len(values)})"


def table(file: Path, columns: list[str]) -> str:
    """One column of the file is shown with the methods side by side, and several with a row for each."""
    seeds = pd.read_csv(file)
    if len(columns) == 1:
        methods = list(seeds.method.unique())
        lines = [["Task", "Steps", *methods]]
        for (task, steps), rows in seeds.groupby(["task", "steps"], sort=False):
            lines.append(
                [task, f"{steps:,}", *(cell(rows[rows.method == name][columns[0]]) for name in methods)]
            )
    else:
        lines = [["Task", "Method", "Steps", *(name.replace("_", " ").capitalize() for name in columns)]]
        for (task, method, steps), rows in seeds.groupby(["task", "method", "steps"], sort=False):
            lines.append([task, method, f"{steps:,}", *(cell(rows[name]) for name in columns)])
    head, *body = ("| " + " | ".join(line) + " |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("columns", nargs="+")
    print(table(**vars(parser.parse_args())))
