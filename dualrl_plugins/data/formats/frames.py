"""Logs with one row per step, from any kind of table."""

import re
from typing import Any

import numpy as np

from dualrl_plugins.data import episodes
from dualrl_plugins.data.fields import Fields, take
from dualrl_plugins.data.formats import cells, guesses
from dualrl_plugins.data.formats.columns import (
    MissingColumnError,
    Roles,
    map_columns,
    match_columns,
    names_in,
    pair_next_observations,
    position,
)
from dualrl_plugins.data.formats.contents import describe, read_choices, read_observations
from dualrl_plugins.data.formats.dialects import dialect_of
from dualrl_plugins.data.formats.endings import mark_endings
from dualrl_plugins.data.formats.layout import MARKS, mark_episodes
from dualrl_plugins.data.formats.options import Options
from dualrl_plugins.data.formats.ordering import Arrangement, DisorderError, arrange
from dualrl_plugins.data.formats.source import Source
from dualrl_plugins.data.formats.tables import Table
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.schema.familiarity import Familiarity
from dualrl_plugins.data.schema.translation import adopt

LOOSE_MASK = re.compile(r"(mask|allowed|allow|eligible|can) .+")


def read_table(table: Table, options: Options) -> Fields:
    source, chosen = open_source(table, options)
    roles, dialect = source.roles, dialect_of(table.header)
    one_step = options.one_step or dialect.one_step
    marks = {} if one_step else {role: source.flags(role) for role in MARKS if role in roles}
    plan, whole_episodes = (None, False) if one_step else arrange_rows(source, marks, "episodes" in chosen)
    closing = _closing_rows(source, plan, marks, whole_episodes)
    if plan and dialect.closing_rows:
        closing = np.append(plan.starts[1:], True)
        plan.unfinished = plan.unfinished[:0]

    def in_order(rows: Any) -> Any:
        return rows if plan is None or plan.order is None else take(rows, plan.order)

    fields = {role: in_order(flags) for role, flags in marks.items()}
    loose = [] if "action_masks" in roles else guesses.named(source, LOOSE_MASK)
    actions = read_choices(source, fields, loose, in_order, options.labels)
    source.release()
    if "observations" not in roles:
        guesses.find_observations(source)
        pair_next_observations(roles, table.header)
    encodings = read_observations(source, fields, in_order)
    if one_step:
        fields.update(terminations=True, next_observations=fields["observations"])
    elif plan is None:
        mark_episodes(fields)
    else:
        mark_endings(fields, plan, closing, whole_episodes)
        _settle(source, fields, plan, options, dialect.ends)
    names = map_columns(
        table.header.__getitem__, {role: roles[role] for role in roles if role != "probabilities"}
    )
    schema = Schema(encodings, actions, Familiarity.fit(fields["observations"]))
    texts = [column.name for column in schema.columns if column.kind == "category"]
    names["categories"] = list(dict.fromkeys([*names_in(names.get("categories", [])), *texts]))
    again = {"columns": names, "one_step": one_step, "ends": options.ends and str(options.ends)}
    adopt(fields, Schema(encodings, actions, schema.familiarity, again, describe(source, schema)))
    fields["usual_ends"] = dialect.ends
    return fields


def open_source(table: Table, options: Options) -> tuple[Source, dict[str, Any]]:
    """The table with the roles that names settle, and the columns that were chosen for any."""
    chosen: dict[str, Any] = {}

    def match(header: list[str]) -> Roles:
        chosen.clear()
        for role, names in options.inherited.items():
            try:
                map_columns(lambda name: position(name, header), names)
                chosen[role] = names
            except MissingColumnError:  # a later log may do without the optional ones
                if role in ("observations", "actions", "rewards") and role not in options.columns:
                    raise
        chosen.update(dialect_of(header).columns | chosen | options.columns)
        return match_columns(header, chosen)

    named = [str(name) for name in names_in(options.columns or options.inherited)]
    roles = table.find_header(match, by_position=bool(named) and all(map(str.isdecimal, named)))
    source = Source(table, roles, options.plain)
    if "observations" in roles and "next_observations" not in chosen:
        pair_next_observations(roles, table.header)
    ids = guesses.id_columns(source)
    # `state` may be where a customer lives, and then the observation is more than that.
    homely = "observations" not in chosen and [n.lower() for n in source.names("observations")] == ["state"]
    maybe = [*ids, *guesses.clock_columns(source), *guesses.named(source, LOOSE_MASK)]
    if "observations" not in roles or homely:
        maybe = source.unused()
    used = sorted({*names_in({role: roles[role] for role in roles if role != "ignore"}), *maybe})
    labels = [*source.places("episodes"), *ids]
    table.prepare(
        used,
        labels + [place for place in source.places("categories") if place not in source.places("actions")],
    )
    source.find_blank_rows(used)
    if (
        homely
        and "next_observations" not in roles
        and cells.kind_of(source.column(roles["observations"])) == "category"
    ):
        del roles["observations"]
    return source, chosen


def arrange_rows(source: Source, marks: Fields, chosen: bool) -> tuple[Arrangement | None, bool]:
    """The rows' order and episodes, and whether a label is one whole episode. None to leave the rows be."""
    by_name = "episodes" in source.roles
    labels = guesses.find_labels(source, chosen)
    clock = guesses.find_clock(source, labels)
    if labels is None and clock is None and not source.closing.any():
        return None, False
    places = source.places("episodes")
    streams = bool(places) and len(guesses.named(source, guesses.STREAM, places)) == len(places)
    streams |= not by_name and bool(places) and clock is not None
    in_turn = streams or bool(guesses.named(source, guesses.STREAM, places))
    ended = np.logical_or.reduce([source.closing, *(marks[role] for role in MARKS[:3] if role in marks)])
    complete = "next_observations" in source.roles
    if labels is None and complete and not source.closing.any() and (clock is None or not marks):
        return None, False
    try:
        codes = np.zeros(len(ended), np.int8) if labels is None else labels
        return arrange(codes, clock, ended, streams, in_turn), by_name and not streams
    except DisorderError:
        if not complete or not (labels is None or marks.keys() & {"terminations", "dones"}):
            raise
    return None, False  # shuffled transitions, each complete in itself


def _closing_rows(
    source: Source, plan: Arrangement | None, marks: Fields, whole_episodes: bool
) -> np.ndarray:
    """Flags the rows with no action, in order. Each must be the last of its episode."""
    closing = source.closing
    if not closing.any():
        return closing
    fitting = np.zeros(len(closing), bool)
    order: Any = slice(None) if plan is None or plan.order is None else plan.order
    if plan is not None:
        fitting[order] = np.append(plan.starts[1:], True)
        if "episodes" not in source.roles or not (whole_episodes or "steps" in source.roles):
            flagged = np.logical_or.reduce([~closing, *(marks[role] for role in MARKS[:3] if role in marks)])
            unpaid = [cells.blank(source.column(place)) for place in source.places("rewards")]
            fitting |= np.logical_or.reduce([flagged, *unpaid])
    if (stray := closing & ~fitting).any() or closing.all():
        title = source.title("actions", source.places("actions")[0])
        raise ValueError(
            f"{title}, row {stray.argmax()}: the cell is empty, and the row does not close an episode. If "
            "nothing was done, write a label such as 'none'."
        )
    return closing[order]


def _settle(
    source: Source, fields: Fields, plan: Arrangement, options: Options, usual: episodes.Ends | None
) -> None:
    """A log of customers or of dates has no env to wait for, and no time limit applies across gaps."""
    if not fields["ambiguity"] or options.ends or (usual and not options.plain):
        return
    worldly = guesses.named(source, guesses.ENTITY, source.places("episodes")) or any(
        cells.kind_of(source.column(place)) == "date"
        for place in source.places("steps") + source.places("order")
    )
    if not options.plain and (worldly or len(plan.gaps)):
        episodes.settle_without_env(fields, None)
    if len(plan.gaps) and fields.get("ambiguity"):
        row = plan.gaps[0] + 1 if plan.order is None else plan.order[plan.gaps[0] + 1]
        raise ValueError(
            f"steps, row {row}: steps are missing before it, so a time limit cannot tell time-outs from "
            "terminations. Add a 'terminated' column, or pass ends='terminated' or 'truncated' (--ends)."
        )
