"""Living in an environment that the user already has."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from lfp_lightning.callbacks.lightning import compatibility

ROOT = Path(__file__).parents[1]


def test_the_oldest_versions_that_are_tested_are_the_floors_that_are_declared():
    def versions(lines):
        found = (Requirement(line) for line in lines if not line.startswith("#"))
        return {one.name: Version(next(s.version for s in one.specifier if s.operator != "<")) for one in found}

    declared = versions(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    tested = versions((ROOT / "scripts/oldest-versions.txt").read_text().splitlines())
    assert tested.items() >= (declared | {"lightning": declared["pytorch-lightning"]}).items()


@pytest.mark.parametrize(
    "theirs",
    [
        "jsonargparse<4.47",  # anomalib 2.9
        "pandas<3.1",  # pytorch-forecasting 1.8, as are the next three
        "matplotlib<3.12",
        "pytorch-lightning<2.7",
        "scipy<2",
    ],
)
def test_our_floors_lie_under_the_caps_of_the_libraries_that_we_watch(theirs):
    cap = Requirement(theirs)
    ours = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (floor,) = [s.version for one in ours if one.name == cap.name for s in one.specifier if s.operator == ">="]
    assert floor in cap.specifier


@pytest.mark.parametrize("file", ["lightning/__init__.py", "lightning/pytorch/models.py", "lightning.py"])
def test_the_users_own_lightning_is_neither_run_nor_taken_for_the_package(file, monkeypatch):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("raise SystemExit('The user code was run.')")
    monkeypatch.delitem(sys.modules, "lightning", raising=False)
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    assert not compatibility._has_unified_lightning()


def test_the_callbacks_import_beside_a_folder_named_lightning():
    Path("lightning").mkdir()
    Path("lightning/__init__.py").touch()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path.cwd()), str(ROOT)])}
    subprocess.run([sys.executable, "-c", "import lfp_lightning.callbacks"], env=environment, check=True)
