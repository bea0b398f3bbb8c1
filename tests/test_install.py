"""Builds the sdist, and has pip build the wheel from it and install that."""

import os
import subprocess
import tarfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "dualrl_plugins", ROOT / "envs/dualrl_envs", ROOT / "agents/dualrl_agents"]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    (path,) = SdistBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")))
    return path


@pytest.fixture(scope="module")
def site(sdist, pip_install):
    return pip_install(sdist)


def test_the_sdist_can_be_tested_and_holds_no_leftovers(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "README.md", "Makefile", "tests/conftest.py", "examples/pyproject.toml"} <= names
    assert not [name for name in names if name.startswith((".venv", "runs/", "wandb/")) or "cache" in name]


def test_the_wheel_holds_the_three_packages_whole_and_nothing_else(site):
    (distribution,) = distributions(path=[str(site)])
    shipped = {str(file) for file in distribution.files if not file.parts[0].endswith((".dist-info", ".."))}
    assert shipped == {
        file.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for file in package.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert shipped >= {
        *(f"{package.name}/py.typed" for package in PACKAGES),
        *("dualrl_plugins/__init__.pyi", "dualrl_agents/__init__.pyi"),
        *("dualrl_envs/swing_up.xml", "dualrl_plugins/cli/template/pyproject.toml.tmpl"),
    }


def test_the_command_works_from_the_wheel(site, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONVERBOSE": "1"}
    command = [site / "bin/dualrl", "plugins", "new", "fresh"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    assert (tmp_path / "fresh/src/fresh/divergence.py").is_file()
    for package in PACKAGES:  # a verbose interpreter names each file that it imports
        assert str(site / package.name) in run.stderr and str(package) not in run.stderr
