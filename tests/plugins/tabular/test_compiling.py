import runpy

import numba

from dualrl_plugins.core.compiling import compiler


def test_kernels_run_where_no_cache_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "loops.py").write_text("def double(x):\n    return 2 * x\n")
    for blocked in ("__pycache__", "home"):  # a file in a folder's place stops root too
        (tmp_path / blocked).touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    double = runpy.run_path(str(tmp_path / "loops.py"))["double"]
    assert compiler()(double)(21) == 42
    assert compiler()(double).stats.cache_path is None

    (tmp_path / "__pycache__").unlink()
    assert compiler()(double).stats.cache_path == str(tmp_path / "__pycache__")
