"""How fast a network approaches the LFP model as it widens: as 1/√width for independent draws."""

from statistics import geometric_mean

from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.experiments.fig3 import BIAS_RANGE, REGIMES, six_points
from lfp_lightning.experiments.lfp_training import at_most, evaluate, fit, log_slope, relative_distance
from lfp_lightning.experiments.outcome import Check, Outcome
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.models.neurons import Sampling
from lfp_lightning.report import style
from lfp_lightning.theory.flow import LFPFlow


def run(quick: bool = False, seed: int = 0) -> Outcome:
    widths, draws, tolerance = ((256, 1024, 4096), 3, 0.25) if quick else ((256, 1024, 4096, 16_384, 65_536), 8, 0.1)
    samplings: tuple[Sampling, ...] = ("independent", "sobol")
    with borrowed_randomness(seed):
        gaps = {name: [[_gap(width, name) for _ in range(draws)] for width in widths] for name in samplings}
    means = {name: [geometric_mean(row) for row in rows] for name, rows in gaps.items()}
    slopes = {name: log_slope(widths, row) for name, row in means.items()}

    figure = style.new_figure()
    axes = figure.subplots()
    for name, colour in zip(samplings, (style.NETWORK, style.SERIES[0]), strict=True):
        axes.loglog(widths, gaps[name], ".", color=colour, alpha=0.4)
        axes.loglog(widths, means[name], "o-", color=colour, label=f"{name.title()} draws, slope {slopes[name]:.2f}")
    anchor = geometric_mean(means["independent"]) * geometric_mean(widths) ** 0.5
    axes.loglog(widths, [anchor / width**0.5 for width in widths], "--", color=style.PREDICTION, label="slope −1/2")
    axes.set(
        title=f"Trained networks against the LFP model, {draws} seeds a width",
        xlabel="width (neurons)",
        ylabel="relative L2 distance",
    )
    axes.legend()

    slope = slopes["independent"]
    checks = [
        Check("slope of the gap against width", slope, -0.5, f"within {tolerance:g}", abs(slope + 0.5) <= tolerance),
        at_most("Sobol's gap over that of independent draws, widest", means["sobol"][-1] / means["independent"][-1], 1),
    ]
    return Outcome(checks, {"width": figure}, {"widths": widths, "gaps": gaps, "means": means, "slopes": slopes})


def _gap(width: int, sampling: Sampling) -> float:
    regime, (x, y, grid) = REGIMES["linear"], six_points()
    net = TwoLayerNet(1, width, regime.a_scale, regime.w_scale, BIAS_RANGE, momentum=regime.momentum, sampling=sampling)
    fit(net, x, y, regime.steps)
    return relative_distance(evaluate(net, grid), LFPFlow(net.lfp_kernel(), x, y).limit(grid))
