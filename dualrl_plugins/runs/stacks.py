"""Trains like runs in one batch, each into its own folder."""

from contextlib import ExitStack, suppress
from typing import Any

from dualrl_plugins.runs.settings import Settings
from dualrl_plugins.runs.supervisor import Interrupted
from dualrl_plugins.runs.training import Run, claim

MAX_STRETCH = 500  # updates between two looks at signals and at the clock


def train_together(configs: list[Settings]) -> None:
    """Go on with these runs in as few stacks as their agent allows. They share their schedule of rows.

    It may leave any of them unfinished, for `train` to go on with, as it does all but the first if their
    agent gains nothing from stacking.
    """
    waiting = iter(configs)
    while True:
        with ExitStack() as held:
            runs: list[Run] = []
            for config in waiting:
                if isinstance(run := claim(config, held, resume=True, wait=True), Run):
                    runs.append(run)
                    if len(runs) >= _most(runs[0]):
                        break
            if len(runs) < 2:
                for run in runs:
                    run.train()
                return
            for group in _alike(runs):
                if len(group) > 1:
                    _train_stack(group)


def _most(run: Run) -> int:
    return getattr(run.agent, "max_stacked", 1)


def _alike(runs: list[Run]) -> list[list[Run]]:
    groups: list[tuple[Any, list[Run]]] = []
    for run in runs:
        key = run.agent.stack_key()
        if (group := next((members for other, members in groups if other == key), None)) is None:
            groups.append((key, group := []))
        group.append(run)
    return [members for _, members in groups]


def _train_stack(runs: list[Run]) -> None:
    first, end = runs[0].agent, runs[0].config.timesteps
    with ExitStack() as held:
        supervisors = [held.enter_context(run.supervised()) for run in runs]
        held.enter_context((leader := supervisors[0]).catching_signals())
        stack = first.stack_with([run.agent for run in runs[1:]], end)
        for supervisor in supervisors:
            supervisor.on_training_start({}, {})
        while first.num_timesteps < end:
            for supervisor in supervisors:
                supervisor.attend()
            if leader.stop_signal:
                for supervisor in supervisors[1:]:
                    with suppress(Interrupted):
                        supervisor.stop(leader.stop_signal)
                leader.stop(leader.stop_signal)
            for supervisor in supervisors:
                supervisor.start_clocks()
            stack.learn_until(int(min(end, leader.next_row, first.num_timesteps + MAX_STRETCH)))
            for supervisor in supervisors:
                supervisor.stop_clocks(share=1 / len(runs))
        for run, supervisor in zip(runs, supervisors, strict=True):
            with suppress(Exception):  # alone, it will fail again and say why
                run.agent.finish_stacked()
                run.conclude(supervisor)
        if leader.stop_signal:
            raise Interrupted("Stopped.", leader.stop_signal)
