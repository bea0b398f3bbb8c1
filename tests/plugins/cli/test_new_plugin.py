import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest


def test_the_new_package_passes_its_tests_and_installs(dualrl, pip_install):
    assert "pip install" in dualrl("plugins new My-plugin").out
    tests = subprocess.run([sys.executable, "-m", "pytest"], cwd="My-plugin", capture_output=True, text=True)
    assert tests.returncode == 0 and "2 passed" in tests.stdout, tests.stdout
    site = pip_install(Path("My-plugin").resolve())
    (distribution,) = distributions(path=[str(site)])
    assert [(entry.group, entry.value) for entry in distribution.entry_points] == [("dualrl", "my_plugin")]
    assert (site / "my_plugin/divergence.py").is_file()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *(
            (name, "cannot name a package")
            for name in ("", "2fast", "a b", "a/b", "../up", "end-", "class", "é")
        ),
        *((name, "would hide the module") for name in ("json", "numpy", "dualrl-envs", "cvxpy")),
        *((name, "is taken") for name in ("kl", "soft-chi2", "auto")),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(dualrl, name, cause):
    run = dualrl("plugins new", [name])
    assert run.code == 1 and cause in run.err
    assert not list(Path().iterdir())


def test_an_existing_folder_is_left_alone(dualrl):
    Path("mine").mkdir()
    Path("mine/README.md").write_text("kept")
    assert "already exists" in dualrl("plugins new mine").err
    assert [file.read_text() for file in Path("mine").iterdir()] == ["kept"]
