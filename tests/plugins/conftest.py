import json
import struct
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from dualrl_plugins.cli import main
from dualrl_plugins.core import registry


@pytest.fixture
def dualrl(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([word for part in arguments for word in (part.split() if isinstance(part, str) else part)])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def install_plugin(tmp_path_factory, monkeypatch):
    """Puts a one-module distribution with a real entry point on the path."""

    def install(distribution, source, entry_point="main"):
        site, module = tmp_path_factory.mktemp("site"), distribution.replace("-", "_")
        (site / f"{module}.py").write_text("from dualrl_plugins import hookimpl\n" + textwrap.dedent(source))
        (info := site / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[dualrl]\n{entry_point} = {module}\n")
        monkeypatch.syspath_prepend(site)
        registry.host.cache_clear()

    yield install
    registry.host.cache_clear()


@pytest.fixture
def read_wandb():
    """Reads back each offline run below a folder, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    def records(content, block=32768, header=7):
        position, pending = header, b""
        while position + header <= len(content):
            if block - position % block < header:
                position += block - position % block
            _, length, kind = struct.unpack_from("<IHB", content, position)
            pending += content[position + header : position + header + length]
            position += header + length
            if kind in (1, 4):  # a whole record, or the last piece of one
                yield Record.FromString(pending)
                pending = b""

    def items(listed):
        return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in listed}

    def read(file):
        run = SimpleNamespace(config={}, rows=[], artifacts=[], files=file.parent / "files")
        for record in records(file.read_bytes()):
            if record.HasField("run"):
                run.id, run.project, run.group = record.run.run_id, record.run.project, record.run.run_group
                run.config |= items(record.run.config.update)
            run.config |= items(record.config.update)
            if record.HasField("exit"):
                run.exit_code = record.exit.exit_code
            run.rows += [items(record.history.item)] * record.HasField("history")
            run.artifacts += [record.artifact] * record.HasField("artifact")
        return run

    return lambda folder: [read(file) for file in sorted(Path(folder).rglob("offline-run-*/run-*.wandb"))]
