"""A policy that takes a table's own columns, and masks, for export."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from dualrl_plugins.data.masks import parts
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.data.schema.encoding import Column, Encoding
from dualrl_plugins.data.schema.values import as_text

MASKS = "action_masks"


class RawInputs(nn.Module):
    """Takes a dict of inputs. A category comes as its place among the labels, which ONNX looks up itself.

    A table of plain numbers keeps the one input `observations`.
    """

    def __init__(self, policy: Any, schema: Schema | None, masked: bool) -> None:
        super().__init__()
        self.policy, self._space, self._masked = policy, policy.observation_space, masked
        self._encoding: Encoding | None = None
        keyed = isinstance(self._space, spaces.Dict)
        inputs = dict(self._space.spaces) if keyed else {"observations": self._space}
        if schema is not None and not all(column.plain for column in schema.columns):
            if keyed:
                raise ValueError(
                    "Export takes no history or Dict observation with categories, dates or empty cells."
                )
            self._encoding = schema.observations
            inputs = {column.name: _space_of(column) for column in schema.columns}
        if masked:
            inputs[MASKS] = spaces.Box(0, 1, (parts(policy.action_space)[-1].stop,), np.bool_)
        self.observation_space = spaces.Dict(list(inputs.items()))

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        observations: Any = {name: rows for name, rows in inputs.items() if name != MASKS or not self._masked}
        if self._encoding is not None:
            coded = self._encoding.coded
            blocks = [_encoded(column, inputs[column.name], coded) for column in self._encoding.columns]
            observations = torch.cat([block if coded else block.float() for block in blocks], dim=1)
            observations = observations.reshape(-1, *self._space.shape)
        elif not isinstance(self._space, spaces.Dict):
            observations = inputs["observations"]
        return self.policy(observations, inputs[MASKS]) if self._masked else self.policy(observations)


def _space_of(column: Column) -> spaces.Space:
    if column.kind == "category":
        return spaces.Discrete(column.width)
    return spaces.Box(-np.inf, np.inf, tuple(column.shape), np.float64)


def _encoded(column: Column, cells: Tensor, coded: bool) -> Tensor:
    """`Column.features`, in operations that can be exported."""
    if column.kind == "category":  # indexing fails on an unknown label's code, where a comparison would not
        return (torch.arange(column.width)[:, None] if coded else torch.eye(column.width)).index_select(
            0, cells
        )
    if column.kind == "array":
        return cells.flatten(1)
    absent = cells.isnan()
    numbers = cells.where(~absent, cells.new_tensor(column.fill))
    if coded:
        return numbers.round().long().clamp(min(int(column.span[0]), 0), int(column.span[1]))[:, None]
    features = [numbers]
    if column.kind == "date":
        low, high = map(cells.new_tensor, column.span)
        features = [numbers.maximum(low).minimum(high) - low]
    for days in map(cells.new_tensor, column.cycles):
        angle = (numbers / days - (numbers / days).floor()).float() * (2 * math.pi)
        features += [angle.sin(), angle.cos()]
    return torch.stack([feature.float() for feature in features + [absent] * column.missing], dim=1)


def add_labels(model: Any, schema: Schema) -> None:
    """Make an ONNX model take its categories as text, and give its actions as the log's labels."""
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph

    def reroute(name: str) -> str:
        """Rename a value inside the graph, which frees its name for the labelled one."""
        inner = f"{name}/code"
        for names in (names for node in graph.node for names in (node.input, node.output)):
            names[:] = [inner if each == name else each for each in names]
        for info in graph.value_info:
            info.name = inner if info.name == name else info.name
        return inner

    ports = {port.name: port for port in graph.input}
    if categories := [column for column in schema.columns if column.kind == "category"]:
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    for column in categories:
        keys = [*map(as_text, column.labels), *[""] * column.missing]
        codes: Any = {"keys_strings": keys, "values_int64s": range(len(keys)), "default_int64": len(keys)}
        outputs = [reroute(column.name)]
        graph.node.insert(
            0, helper.make_node("LabelEncoder", [column.name], outputs, domain="ai.onnx.ml", **codes)
        )
        ports[column.name].type.tensor_type.elem_type = TensorProto.STRING
    if not schema.actions.plain:
        lists = schema.actions.labels or []
        flat = [label for labels in lists for label in labels]
        worded = any(isinstance(label, str) for label in flat)
        labels = np.array(list(map(as_text, flat)), object) if worded else np.array(flat)
        shifts = np.cumsum([0, *map(len, lists)])[:-1] - schema.actions.starts
        table, offsets = (
            numpy_helper.from_array(labels, "actions/labels"),
            numpy_helper.from_array(shifts, "actions/shifts"),
        )
        graph.initializer.extend([table, offsets])
        graph.node.append(helper.make_node("Add", [reroute("actions"), offsets.name], ["actions/place"]))
        graph.node.append(helper.make_node("Gather", [table.name, "actions/place"], ["actions"]))
        graph.output[0].type.tensor_type.elem_type = table.data_type
