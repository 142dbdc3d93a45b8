"""Fig. 2a: parity lies at the highest frequency, so a network that fits it does worse than chance elsewhere."""

import math

import torch

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.data import ParityData
from lfp_lightning.experiments.lfp_training import at_least, at_most, evaluate, fit
from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.experiments.spectra_figure import draw_spectra
from lfp_lightning.measure.spectra.spectrum import TargetSpectrum
from lfp_lightning.models import MLP
from lfp_lightning.report import style

_BITS, _TRAINING_POINTS = 10, 200
_PAPER_ACCURACY = 0.38


def run(quick: bool = False, seed: int = 0) -> Outcome:
    hidden, lr, steps = ((100, 50), 3e-3, 200) if quick else ((500, 100), 5e-4, 400)
    data = ParityData(_BITS, n_train=_TRAINING_POINTS, seed=seed)
    with borrowed_randomness(seed):
        model = MLP(_BITS, hidden=hidden, lr=lr)
    fit(model, *data.points(), steps)

    x, y = (torch.cat(parts) for parts in zip(data.points("train"), data.points("test"), strict=True))
    output = evaluate(model, x)
    right = (output.sign() == y).double()
    train_accuracy, test_accuracy = float(right[:_TRAINING_POINTS].mean()), float(right[_TRAINING_POINTS:].mean())
    walsh = TargetSpectrum(x, y, basis="walsh")
    amplitudes = walsh.amplitudes(output)
    checks = [
        at_least("training accuracy", train_accuracy, 1.0, expected=1.0),
        at_most("test accuracy", test_accuracy, 0.5, expected=_PAPER_ACCURACY),
        at_most("Walsh degree with most of the output's energy", float(walsh.grid[amplitudes.argmax()]), _BITS / 2),
    ]

    training_inputs = x[:_TRAINING_POINTS]
    directions = {
        "Along the first principal direction": torch.linalg.svd(training_inputs - training_inputs.mean(0)).Vh[0],
        "Along the diagonal, where parity peaks": torch.ones(_BITS),
    }
    figure = style.new_figure(14, 4)
    *projection_panels, walsh_axes = figure.subplots(1, 3)
    for axes, (title, direction) in zip(projection_panels, directions.items(), strict=True):
        draw_spectra(axes, TargetSpectrum(x, y, basis="projection", direction=direction), output, title)
    projection_panels[1].set_xlim(0, 1.05 * math.pi / 2 * _BITS**0.5)  # higher frequencies are aliases of these
    draw_spectra(walsh_axes, walsh, output, "Exact Walsh spectrum")
    figure.suptitle(
        f"10-bit parity, spectra on all 1,024 points: training accuracy {train_accuracy:.0%}, "
        f"test accuracy {test_accuracy:.0%} (paper: {_PAPER_ACCURACY:.0%})"
    )
    values = {
        "hidden": hidden,
        "steps": steps,
        "training_points": _TRAINING_POINTS,
        "walsh_amplitudes": amplitudes.tolist(),
    }
    notes = [
        "Parity is isotropic, so the principal direction is an accident of the sample, and misses the target's peak.",
        f"The paper does not give its split. This run trains on {_TRAINING_POINTS} of the {len(x):,} points.",
    ]
    return Outcome(checks, {"fig2a": figure}, values, notes)
