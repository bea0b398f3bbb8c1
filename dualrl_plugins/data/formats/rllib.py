"""RLlib's JSON output: one batch of steps on each line."""

import base64
import json
import math
import pickletools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dualrl_plugins.data.formats.guards import RefusedError, check_fits, reading
from dualrl_plugins.data.formats.tables import Table

MARKERS = rb'"(SampleBatch|MultiAgentBatch|eps_id)"'
MAX_UNPACKED = 1 << 30  # bytes in one batch's column
KEYS = ("obs", "new_obs", "actions", "rewards", "action_prob", "eps_id", "agent_index", "t")
FLAGS = ("dones", "terminateds", "truncateds")


def read_batches(path: Path, files: list[Path]) -> Table | None:
    """None for JSON that is not RLlib's."""
    with files[0].open("rb") as file:
        start = file.readline(1 << 26)
    if not (start.lstrip().startswith(b"{") and b'"new_obs"' in start and re.search(MARKERS, start)):
        return None
    check_fits(path, {"its text": 3 * sum(file.stat().st_size for file in files)})
    columns = defaultdict(list)
    for name in files:
        with name.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    with reading(f"Line {number} of {name}"):
                        for key, values in _steps(json.loads(line)).items():
                            columns[key].append(values)
    with reading(path):
        return Table({key: _as_column(parts) for key, parts in columns.items()})


def _steps(batch: dict[str, Any]) -> dict[str, Any]:
    if "policy_batches" in batch:
        if len(policies := batch["policy_batches"]) != 1:
            raise RefusedError(f"The log holds several policies ({', '.join(policies)}). Write one for each.")
        (batch,) = policies.values()
    values = {key: batch[key] for key in KEYS + FLAGS if key in batch}
    values |= {
        key: _unpack(text) for key, text in values.items() if isinstance(text, str) and key != "eps_id"
    }
    one_row = np.ndim(values.get("rewards", values["actions"])) == 0
    return {key: np.asarray([value] if one_row else value) for key, value in values.items()}


def _as_column(parts: list[np.ndarray]) -> Any:
    column = np.concatenate(parts)
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
    return column


def _unpack(text: str) -> np.ndarray:
    """RLlib pickles and compresses observations. The pickle is read as a list of tokens, and never run."""
    packed = pa.BufferReader(base64.b64decode(text))
    stream, blocks = pa.CompressedInputStream(packed, "lz4"), []
    while block := stream.read(1 << 20):
        blocks.append(block)
        if len(blocks) << 20 > MAX_UNPACKED:
            raise RefusedError(f"A batch unpacks to over {MAX_UNPACKED >> 30} GiB, which is the limit.")
    tokens: list[tuple[str, Any]] = [
        (code.name, value) for code, value, _ in pickletools.genops(b"".join(blocks))
    ]
    data = [value for _, value in tokens if isinstance(value, bytes | bytearray) and value != b"b"]
    texts = [value for _, value in tokens if isinstance(value, str)]
    kinds = [text for text in texts if re.fullmatch(r"[biuf]\d", text)]
    numbers: list[int] = []
    if len(data) == len(kinds) == 1 and not {"F", ">"} & {*texts}:
        for place, (code, value) in enumerate(tokens):
            if code.startswith("TUPLE") and numbers:
                shape = numbers[-int(code[5:] or len(numbers)) :]
                if math.prod(shape) * np.dtype(kinds[0]).itemsize == len(data[0]):
                    by_column = sum(name == "NEWTRUE" for name, _ in tokens[place:]) > 1  # one is the dtype's
                    return np.frombuffer(data[0], kinds[0]).reshape(shape, order="F" if by_column else "C")
            numbers = [*numbers, value] if code.startswith("BININT") else []
    raise RefusedError(
        "A compressed column is no plain array, and a pickle is never run. Write the log with "
        "output_compress_columns=[]."
    )
