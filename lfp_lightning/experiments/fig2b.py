"""Fig. 2b: the labels of CIFAR-10 are low in frequency, and a network that learns those first generalises."""

from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F

from lfp_lightning.core.batches import seeded_rows
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.data import CIFAR10Data
from lfp_lightning.experiments.lfp_training import at_least, at_most, evaluate, updates
from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.experiments.spectra_figure import draw_spectra
from lfp_lightning.measure.spectra.gaussian_filter import GaussianFilter
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.models import ConvNet
from lfp_lightning.report import style

_PAPER_ACCURACY = 0.68
_QUICK_ACCURACY = 0.2  # twice chance
_SPECTRUM_IMAGES = 5000


def run(quick: bool = False, seed: int = 0, data_dir: str | Path = "data") -> Outcome:
    channels, epochs, batch_size = ((16, 32), 4, 32) if quick else ((32, 64), 10, 128)
    data = _load(data_dir, quick, seed)
    x, labels = data.points()
    with borrowed_randomness(seed):
        model = ConvNet(channels=channels, out_features=data.out_features, task="classification", lr=1e-3)
        batches = (rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(batch_size))
        steps = sum(1 for _ in updates(model, ((x[rows], labels[rows]) for rows in batches)))
    x_test, test_labels = data.points("test")
    accuracy = float((evaluate(model, x_test).argmax(1) == test_labels).double().mean())

    rows = seeded_rows(len(x), _SPECTRUM_IMAGES)
    target, output = F.one_hot(labels[rows], data.out_features), evaluate(model, x[rows]).softmax(1)
    spectrum = TargetSpectrum(x[rows], target, basis="projection")
    low, high = GaussianFilter(x[rows], target).errors(output)
    peak = int(spectrum.grid_target.argmax())
    checks = [
        at_least("test accuracy", accuracy, _QUICK_ACCURACY if quick else _PAPER_ACCURACY, expected=_PAPER_ACCURACY),
        at_most("the target's strongest frequency, as a share of those measured", peak / len(spectrum.grid), 0.2),
        at_most("low-frequency error over high-frequency error", low / high, 1.0),
    ]

    figure = style.new_figure(7.5, 4)
    axes = figure.subplots()
    axes.axhline(float(spectrum.noise_floor or 0), color=style.REFERENCE, linestyle=":", label="sampling noise")
    title = f"CIFAR-10, spectra on {len(rows):,} training images: test accuracy {accuracy:.1%} (paper: 68%)"
    draw_spectra(axes, spectrum, output, title)
    axes.set_xscale("log")
    values = {
        "training_images": len(x),
        "test_images": len(x_test),
        "steps": steps,
        "low_error": low,
        "high_error": high,
        "peak_frequency": float(spectrum.grid[peak]),
        "peak_amplitude": float(spectrum.grid_target[peak]),
        "noise_floor": spectrum.noise_floor,
    }
    notes = ["CIFAR-10 was collected and labelled by Alex Krizhevsky, Vinod Nair, Geoffrey Hinton and their labellers."]
    if next(data.data_dir.glob("train/*/*.jp*g"), None):
        notes.append("These figures were measured on a JPEG-recompressed copy of the images.")
    return Outcome(checks, {"fig2b": figure}, values, notes)


def _load(data_dir: str | Path, quick: bool, seed: int) -> CIFAR10Data:
    if quick:
        with suppress(ValueError):  # A folder with fewer images is used whole, and any other fault is met again below.
            subset = CIFAR10Data(data_dir, n_train=2000, n_test=500, seed=seed)
            subset.setup()
            return subset
    return CIFAR10Data(data_dir, seed=seed)
