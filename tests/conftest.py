import os
import sys

import pytest
import torch

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    OMP_NUM_THREADS="1",
)
# One thread: the tests run in parallel, and OpenMP's thread pool does not survive the fork of `ddp_fork`.
torch.set_num_threads(1)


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
