"""The paper's conjecture: a network that is ordered before training generalises better after it."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor
from torch.optim import Optimizer
from tqdm.auto import trange

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.experiments.outcome import Outcome
from lfp_lightning.experiments.statistics import Evidence, Verdicts
from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents
from lfp_lightning.models.deep_narrow import DeepNarrowNet
from lfp_lightning.report import style

INPUTS, WIDTH, BIAS_STD, TRAINING_POINTS = 8, 16, 0.1, 64
GAINS = (0.5, 0.8, 1.0, 1.2, 1.5, 2.0, 3.0)
_FITS_FROM = 0.95


def run(quick: bool = False, seed: int = 0) -> Outcome:
    repeats, depth, steps, test_points = (8, 8, 120, 300) if quick else (10, 20, 1000, 2000)
    optimizers = {
        "Adam": (torch.optim.Adam, 5e-3 if quick else 1e-3),
        "SGD": (torch.optim.SGD, 0.05 if quick else 0.01),
    }
    with borrowed_randomness(seed):
        models = [DeepNarrowNet(INPUTS, WIDTH, depth, gain, BIAS_STD) for gain in GAINS for _ in range(repeats)]
        # Each network has data of its own, so that the runs are independent.
        x = torch.randn(len(models), TRAINING_POINTS + test_points, INPUTS)
        coin_flips = torch.randn(len(models), test_points).sign()
    seen, y = slice(TRAINING_POINTS), x[..., 0].sign()
    exponents = np.array([lyapunov_exponents(m, own[:32]).exponents.item() for m, own in zip(models, x, strict=True)])

    verdicts, figure = Verdicts(), style.new_figure(11, 4.4)
    values: dict[str, object] = {"gains": GAINS, "networks_per_gain": repeats, "exponent": _by_gain(exponents)}
    for axes, (name, (optimizer, lr)) in zip(figure.subplots(1, 2, sharey=True), optimizers.items(), strict=True):
        signs = _train_together(models, x, y[:, seen], optimizer, lr, steps).sign()
        right, lucky = (signs == y).double(), (signs[:, TRAINING_POINTS:] == coin_flips).double()
        train, test = right[:, seen].mean(1).numpy(), right[:, TRAINING_POINTS:].mean(1).numpy()
        fitted = train >= _FITS_FROM
        association = _rank_correlation(exponents[fitted], test[fitted])
        verdicts.rejected(
            f"{name}: among networks that fit, a lower exponent goes with higher test accuracy", association
        )
        no_signal = _rank_correlation(exponents[fitted], lucky.mean(1).numpy()[fitted])
        verdicts.holds(f"Control: {name} shows no such association on random test labels", no_signal)
        _draw(axes, exponents, train, test)
        axes.set_title(f"{name}, {steps:,} steps at a rate of {lr:g}")
        values[name] = {
            "train_accuracy": _by_gain(train),
            "test_accuracy": _by_gain(test),
            "networks_that_fit": fitted.sum(),
            "rank_correlation": association.measured,
        }
    figure.axes[0].set_ylabel("Accuracy")
    figure.suptitle(
        f"{depth} tanh layers of width {WIDTH} learn sign(x₁) from {TRAINING_POINTS} points, at gains 0.5 to 3"
    )
    note = (
        "This is an association: the gain sets the exponent, and much else. Read the training accuracy beside it, "
        "since a network that is too ordered, or too chaotic, may not train at all."
    )
    return Outcome(verdicts.checks(), {"order-generalises": figure}, values, [note])


def _train_together(
    models: list[DeepNarrowNet], x: Tensor, y: Tensor, kind: Callable[..., Optimizer], lr: float, steps: int
) -> Tensor:
    """Train copies on their first points, and give their outputs on all. Both optimizers treat each weight alone."""
    parameters, _ = torch.func.stack_module_state(list(models))
    forward = torch.vmap(lambda own, inputs: torch.func.functional_call(models[0], own, inputs)[:, 0])
    optimizer = kind(parameters.values(), lr=lr)
    for _ in trange(steps, desc=kind.__name__, leave=False, delay=1):
        optimizer.zero_grad()
        (F.mse_loss(forward(parameters, x[:, : y.shape[1]]), y) * len(models) / 2).backward()
        optimizer.step()
    with torch.no_grad():
        return forward(parameters, x)


def _rank_correlation(exponents: np.ndarray, accuracy: np.ndarray) -> Evidence:
    result = stats.spearmanr(exponents, accuracy, alternative="less")
    return Evidence(float(result.statistic), None, float(result.pvalue))


def _by_gain(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(GAINS), -1).mean(1)


def _draw(axes: Axes, exponents: np.ndarray, train: np.ndarray, test: np.ndarray) -> None:
    for accuracy, name, color in [(train, "Training", style.SERIES[0]), (test, "Test", style.NETWORK)]:
        axes.plot(exponents, accuracy, ".", ms=4, alpha=0.4, color=color)
        axes.plot(
            _by_gain(exponents), _by_gain(accuracy), "o-", color=color, label=f"{name}: each run, and mean by gain"
        )
    axes.axvline(0, color=style.REFERENCE, ls="--", label="Edge of chaos")
    axes.set(xlabel="Top Lyapunov exponent at initialisation", ylim=(0.3, 1.02))
    axes.legend(fontsize=8, loc="lower center")
