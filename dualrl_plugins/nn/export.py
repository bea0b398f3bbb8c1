"""Policies as files that run without this library."""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dualrl_plugins.core.extras import import_extra
from dualrl_plugins.core.files import atomic_write
from dualrl_plugins.data.replay import map_leaves
from dualrl_plugins.data.schema import Schema
from dualrl_plugins.nn.policy import Policy, as_batch
from dualrl_plugins.nn.raw_inputs import RawInputs, add_labels


def export_policy(
    policy: Policy, path: str | os.PathLike[str], schema: Schema | None = None, masked: bool = False
) -> None:
    """Write a graph from a batch of raw observations to deterministic actions, as `.onnx` or `.pt2`."""
    suffix = Path(path).suffix
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"The path must end in .onnx or .pt2 (torch.export), unlike {str(path)!r}.")
    if suffix == ".onnx":
        import_extra("onnxscript", "export")
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    for parameter in policy.parameters():  # or each would bring along the buffer that it shares with critics
        parameter.data = parameter.data.clone()
    module: Any = RawInputs(policy, schema, masked) if masked or (schema and not schema.plain) else policy
    space = module.observation_space
    one, _ = as_batch(space.sample(), space)
    example = map_leaves(lambda leaf: torch.as_tensor(np.concatenate([leaf, leaf])), one)
    shapes = (map_leaves(lambda _: {0: torch.export.Dim.DYNAMIC}, example),)
    program = torch.export.export(module, (example,), dynamic_shapes=shapes)
    with atomic_write(path) as file:
        if suffix == ".pt2":
            torch.export.save(program, file)
        else:
            inputs = list(example) if isinstance(example, dict) else ["observations"]
            graph = torch.onnx.export(program, input_names=inputs, output_names=["actions"], verbose=False)
            model = graph.model_proto  # type: ignore[union-attr]
            if schema is not None:
                add_labels(model, schema)
            file.write(model.SerializeToString())
