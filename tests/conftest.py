import gc
import os
import subprocess
import sys

import pytest
from hypothesis import settings

# Test workers share the cores, and subprocesses inherit these.
os.environ.update(OMP_NUM_THREADS="1", MPLBACKEND="Agg", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
gc.set_threshold(2000, 10, 1000)  # full collections, which search all of torch, come seldom


@pytest.fixture(autouse=True)
def private_wandb_folders(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "wandb-home"
    folder.mkdir(exist_ok=True)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(folder))


@pytest.fixture(scope="session")
def pip_install(tmp_path_factory):
    """Builds a project or an sdist, installs it alone in a new folder, and returns that folder."""

    def install(source):
        site = tmp_path_factory.mktemp("site")
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True
        )
        return site

    return install
