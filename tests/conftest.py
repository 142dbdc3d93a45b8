import os
import sys

import pytest
import torch
from pytorch_lightning.strategies import StrategyRegistry
from pytorch_lightning.trainer.connectors.accelerator_connector import _AcceleratorConnector

from lfp_lightning.testing.processes import FreshProcessDDP, can_fork

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    OMP_NUM_THREADS="1",
)
# One thread: the tests run in parallel, and OpenMP's thread pool does not survive the fork of `ddp_fork`.
torch.set_num_threads(1)

# After one backward pass with an accelerator present, a forked rank cannot differentiate. There the tests' `ddp_fork`
# starts fresh processes instead. LFP_TEST_NO_FORK=1 tries that on any machine.
if os.environ.get("LFP_TEST_NO_FORK") or not can_fork():
    StrategyRegistry.register("ddp_fork", FreshProcessDDP, override=True)
# Expected values are the CPU's. A test that wants another device names it.
_AcceleratorConnector._choose_auto_accelerator = staticmethod(lambda: "cpu")


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    """Whatever a test writes, wandb's files included, lands in its own folder."""
    monkeypatch.chdir(tmp_path)
    for variable in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    yield
    if wandb := sys.modules.get("wandb"):  # It would remember this test's folder, and any run left open.
        wandb.teardown()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
