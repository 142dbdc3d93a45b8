"""What the readings add to a checkpoint, which Lightning rewrites after every epoch by default."""

import tempfile
from pathlib import Path

import torch
from pytorch_lightning import Trainer

from lfp_lightning.callbacks import FrequencySpectrum, LFPPrediction, LyapunovExponents
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import TwoLayerNet
from scripts.bench.cost.harness import Comparison, alternate, benchmark

READINGS = 5000


def _trainer_with(readings: int, device: str) -> Trainer:
    """After a short run whose last readings are repeated up to that number."""
    diagnostics = [make(strict=True) for make in (FrequencySpectrum, LFPPrediction, LyapunovExponents)]
    trainer = Trainer(
        accelerator=device, devices=1, max_epochs=2, callbacks=[*diagnostics], logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(TwoLayerNet(width=512), SyntheticData(repeats=1))
    for history in (diagnostic.history for diagnostic in diagnostics):
        for step in range(len(history), readings):
            copy = {key: value.clone() if torch.is_tensor(value) else value for key, value in history[-1].items()}
            history.append(copy | {"step": step})
    return trainer


@benchmark
def late_checkpoint(device: str) -> Comparison:
    late, early = _trainer_with(READINGS, device), _trainer_with(100, device)
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "late.ckpt"), Path(folder, "early.ckpt")
        ours, peer = alternate(lambda: late.save_checkpoint(paths[0]), lambda: early.save_checkpoint(paths[1]))
        sizes = " and ".join(f"{path.stat().st_size / 1e6:.1f} MB" for path in paths)
    work = f"A checkpoint after {READINGS:,} readings of three diagnostics"
    return Comparison(work, "The same after 100", ours, peer, extra={"Sizes": sizes})
