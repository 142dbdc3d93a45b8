"""Runs on_stand_in/ in a process of its own. To run part of it by hand:

python -m pytest -p tests.devices.stand_in.device tests/devices/on_stand_in -k mac
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the stand-in uses private parts of torch 2.14")
@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch takes one kind of accelerator, and has a real one")
def test_everything_on_the_stand_in_accelerator():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.devices.stand_in.device", "tests/devices/on_stand_in"]
    result = subprocess.run([*command, "--tb=short"], cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
