"""The papers' experiments, one module each, imported only when they run."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from lfp_lightning.core.errors import UsageError

if TYPE_CHECKING:
    from lfp_lightning.experiments.outcome import Outcome

__all__ = ["EXPERIMENTS", "run_experiment"]

EXPERIMENTS = {
    "fig1": "a network learns sin x before sin 5x",
    "fig2a": "parity is fitted, and does not generalise",
    "fig2b": "CIFAR-10 is low in frequency, and generalises",
    "fig3": "the initialisation chooses between a cubic and a linear spline",
    "fig4": "the LFP model predicts what a network makes of XOR",
    "bound": "the test error follows the FP-energy of the target",
    "width": "the gap between network and LFP model closes with width",
    "trees": "random AND/OR trees generalise without an optimizer",
    "wide-gp": "sampled and trained wide networks are Gaussian processes",
    "collapse": "deep narrow networks forget their input",
    "lyapunov": "exponents against the exact law, and the phase diagram",
    "nearest-neighbour": "deep networks that fit a sample act as nearest neighbours",
    "order-generalises": "the exponent at initialisation against test accuracy",
}
_READ_DATA = {"fig2b"}


def run_experiment(name: str, *, quick: bool = False, seed: int = 0, data_dir: str | Path | None = None) -> "Outcome":
    """Run one of :data:`EXPERIMENTS`.

    Args:
        name: Which one.
        quick: Run a small version, in seconds.
        seed: Seeds everything that is random.
        data_dir: Where CIFAR-10 is kept, for the experiment that needs it.

    Returns:
        Its checks, figures, values and notes.
    """
    if name not in EXPERIMENTS:
        raise UsageError(f"There is no experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
    options = {"data_dir": data_dir} if data_dir is not None and name in _READ_DATA else {}
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}").run(quick=quick, seed=seed, **options)
