"""A SIREN that fits a photograph's training pixels and not the rest: python tutorials/photograph.py [PICTURE]"""

import argparse
import math
from pathlib import Path

import torch
from pytorch_lightning import Trainer, seed_everything

from lfp_lightning.callbacks import Diagnostic, diagnostics
from lfp_lightning.data import ImageData
from lfp_lightning.models import CoordinateNet
from lfp_lightning.report import summary


def train(name: str, omega: float, data: ImageData, arguments: argparse.Namespace) -> tuple[float, dict]:
    """The PSNR on held-out pixels, and the numbers in the diagnostics' findings."""
    seed_everything(0, verbose=False)
    model, callbacks = CoordinateNet(scale=omega, out_features=data.out_features, lr=3e-4), diagnostics()
    Trainer(
        max_steps=arguments.steps,
        callbacks=list(callbacks),
        default_root_dir=arguments.folder / name,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(model, data)
    x, y = data.points("test")
    with torch.no_grad():
        psnr = -10 * math.log10((model.cpu()(x) - y).square().mean())
    return psnr, summary(callback.record for callback in callbacks if isinstance(callback, Diagnostic))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", help="by default, matplotlib's portrait of Grace Hopper")
    parser.add_argument("--omega", type=float, default=150, help="the first layer's ω₀")
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--folder", type=Path, default=Path("runs/photograph"))
    arguments = parser.parse_args()

    data, omega = ImageData(arguments.picture, size=arguments.size), arguments.omega
    before, found = train("first", omega, data, arguments)
    if (factor := found.get("spectrum/advised_scale_factor")) is None:
        print(f"\nHeld-out PSNR: {before:.1f} dB at ω₀ = {omega:g}. The diagnosis does not ask for another scale.")
        return
    after, _ = train("cured", omega * factor, data, arguments)
    print(f"\nHeld-out PSNR: {before:.1f} dB at ω₀ = {omega:g}, {after:.1f} dB at ω₀ = {omega * factor:g}.")


if __name__ == "__main__":
    main()
