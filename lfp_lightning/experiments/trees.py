"""Random AND/OR trees learn simple functions with no optimizer (Claim 1 and Theorem 1)."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes

from lfp_lightning.experiments.outcome import Outcome, Values
from lfp_lightning.experiments.statistics import Verdicts, mean_and_error, means, means_at_most, proportions
from lfp_lightning.report import style
from lfp_lightning.simplicity import (
    SearchExhausted,
    all_inputs,
    complexities,
    fit_trees,
    function_distribution,
    overfitting_bound,
    random_consistent_function,
    random_trees,
    truth_table,
)

SIZE = 30
EPSILON = 0.25
_CONJUNCTION, _PARITY, _RANDOM = "x₁ ∧ x₂", "6-bit parity", "x₁ ∧ x₂ by a random consistent function"
_TARGETS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "x₁": lambda x: x[:, 0],
    _CONJUNCTION: lambda x: x[:, 0] & x[:, 1],
    "(x₁ ∧ x₂) ∨ x₃": lambda x: x[:, 0] & x[:, 1] | x[:, 2],
    _PARITY: lambda x: x.sum(1) % 2 == 1,
}


def run(quick: bool = False, seed: int = 0) -> Outcome:
    generator, verdicts, figure = np.random.default_rng(seed), Verdicts(), style.new_figure(13, 4.2)
    panels = figure.subplots(1, 3)
    values = {
        "internal_nodes": SIZE,
        "agreement": _agreement(panels[0], verdicts, generator, quick),
        "frequencies": _frequencies(panels[1], verdicts, generator, quick),
        "overfitting": _overfitting(panels[2], verdicts, generator, quick),
    }
    notes = [
        "The proof's bound P(f) ≥ ¼(8n)^−L fails for every literal when L counts internal nodes, as the paper defines "
        "it. The bound drawn here counts leaves.",
        "A curve ends where a tenth of the searches reach their cap, as for parity. summary.json counts them.",
    ]
    return Outcome(verdicts.checks(), {"trees": figure}, values, notes)


def _agreement(axes: Axes, verdicts: Verdicts, generator: np.random.Generator, quick: bool) -> Values:
    cube = all_inputs(6)
    sizes, repeats, cap = ((4, 16), 30, 50_000) if quick else ((2, 4, 8, 12, 16, 24, 32), 200, 300_000)
    scores: dict[str, dict[int, list[float]]] = {name: {} for name in [*_TARGETS, _RANDOM]}
    gave_up = {}
    for name, by_size in scores.items():
        labels = _TARGETS.get(name, _TARGETS[_CONJUNCTION])(cube)
        for size in sizes:
            row, failures = _unseen_agreements(name, labels, size, repeats, cap, generator)
            if failures:
                gave_up[f"{name}, {size} samples"] = {"searches": failures, "of": failures + len(row), "cap": cap}
            if len(row) < repeats:
                break
            by_size[size] = row
    colors = [*style.SERIES[: len(_TARGETS)], style.REFERENCE]
    for (name, by_size), color in zip(scores.items(), colors, strict=True):
        axes.errorbar(list(by_size), *mean_and_error(_columns(by_size)), marker="o", ms=4, color=color, label=name)
    axes.set(xlabel="Samples, of 64 inputs", ylabel="Agreement on unseen inputs", ylim=(0.2, 1.02))
    axes.set_title("Trees drawn until they fit learn simple targets")
    axes.legend(fontsize=8, loc="lower right")

    verdicts.holds("Claim 1: a random consistent function agrees by chance", means(_columns(scores[_RANDOM]), 0.5))
    verdicts.control("trees agree with x₁ ∧ x₂ by chance", means(scores[_CONJUNCTION][sizes[-1]], 0.5))
    verdicts.holds("Trees do no better than chance on parity", means_at_most(_columns(scores[_PARITY]), 0.5))
    averages = {name: {size: np.mean(row) for size, row in by_size.items()} for name, by_size in scores.items()}
    return {"repeats": repeats, "mean_by_samples": averages, "gave_up": gave_up}


def _unseen_agreements(
    name: str, labels: np.ndarray, size: int, repeats: int, cap: int, generator: np.random.Generator
) -> tuple[list[float], int]:
    """One agreement per random sample, and how many searches gave up. Stops early once a tenth as many have."""
    cube, failures = all_inputs(6), 0
    agreements: list[float] = []
    while len(agreements) < repeats and failures < repeats / 10:
        seen, unseen = np.split(generator.permutation(len(cube)), [size])
        try:
            if name == _RANDOM:
                function = random_consistent_function(cube[seen], labels[seen], seed=generator)
            else:
                function = fit_trees(cube[seen], labels[seen], SIZE, max_attempts=cap, seed=generator).candidates
        except SearchExhausted:
            failures += 1
        else:
            agreements.append((function(cube[unseen]) == labels[unseen]).mean())
    return agreements, failures


def _frequencies(axes: Axes, verdicts: Verdicts, generator: np.random.Generator, quick: bool) -> Values:
    batch, batches = 10**5, 1 if quick else 50
    tables = (random_trees(3, SIZE, batch, seed=generator).truth_tables().astype(int) for _ in range(batches))
    counts, draws = np.sum([np.bincount(table, minlength=256) for table in tables], axis=0), batch * batches
    law, complexity = function_distribution(3, SIZE), complexities(3)
    order = np.argsort(-law.round(12), kind="stable")
    ranks, sampled = np.arange(1, 257), np.where(counts > 0, counts / draws, np.nan)
    axes.loglog(ranks, law[order], drawstyle="steps-mid", color=style.PREDICTION, label="Exact law")
    axes.loglog(ranks, sampled[order], ".", ms=3, color=style.NETWORK, label=f"Share of {draws:,} trees")
    axes.axhline(1 / 256, color=style.REFERENCE, ls="--", label="All functions alike")
    axes.set(xlabel="The 256 functions of 3 variables, by rank", ylabel="Probability")
    axes.set_title("No Shannon effect: simple functions dominate")
    axes.legend(fontsize=8)

    verdicts.holds("Each function is as frequent as the exact law says", proportions(counts, draws, law))
    verdicts.control("all functions are equally frequent", proportions(counts, draws, 1 / 256))
    simple = complexity <= 1
    return {
        "draws": draws,
        "functions_with_at_most_one_gate": simple.sum(),
        "their_share": counts[simple].sum() / draws,
        "their_exact_probability": law[simple].sum(),
    }


def _overfitting(axes: Axes, verdicts: Verdicts, generator: np.random.Generator, quick: bool) -> Values:
    """Draw and test the chance of overfitting, which with four variables is known exactly for each sample."""
    cube = all_inputs(4)
    labels = _TARGETS[_CONJUNCTION](cube)
    sizes, repeats = ((8, 40), 100) if quick else ((1, 2, 4, 8, 12, 16, 24, 32, 40, 48), 500)
    law, target = function_distribution(4, SIZE), truth_table(labels)
    mistakes = np.arange(len(law)) ^ target
    is_poor = 1 - (mistakes[:, None] >> np.arange(16) & 1).mean(1) <= 0.5 + EPSILON
    overfits, exact, uniform = np.zeros((3, len(sizes)))
    for index, size in enumerate(sizes):
        for rows in generator.integers(len(cube), size=(repeats, size)):
            tree = fit_trees(cube[rows], labels[rows], SIZE, seed=generator).candidates
            consistent = mistakes & np.bitwise_or.reduce(1 << rows) == 0
            overfits[index] += is_poor[tree.truth_tables()[0]]
            exact[index] += np.average(is_poor[consistent], weights=law[consistent]) / repeats
            uniform[index] += is_poor[consistent].mean() / repeats
    grid = range(1, sizes[-1] + 1)
    bound = np.array([overfitting_bound(4, 1, size, EPSILON) for size in grid])
    axes.semilogy(grid, bound, color=style.TARGET, label="Theorem 1's bound")
    axes.semilogy(
        sizes, np.where(exact > 0, exact, np.nan), color=style.PREDICTION, label="Exact, for the same samples"
    )
    measured = np.where(overfits > 0, overfits / repeats, np.nan)
    axes.semilogy(sizes, measured, "o", ms=4, color=style.NETWORK, label=f"Share of {repeats:,} runs, if any")
    axes.set(xlabel="Samples, drawn with replacement", ylabel=f"P(agreement ≤ {0.5 + EPSILON:.0%})", ylim=(1e-5, 2))
    axes.set_title("Overfitting x₁ ∧ x₂ in 4 variables")
    axes.legend(fontsize=8, loc="lower left")

    bounds = bound[np.array(sizes) - 1]
    verdicts.holds("The rate of overfitting is the exact one", proportions(overfits, repeats, exact))
    verdicts.control("trees overfit as a random consistent function does", proportions(overfits, repeats, uniform))
    binding = bounds < 1
    within = proportions(overfits[binding], repeats, bounds[binding], side="at most")
    verdicts.holds("Theorem 1: overfitting is no more frequent than its bound", within)
    return {"samples": sizes, "measured": overfits / repeats, "exact": exact, "bound": bounds, "epsilon": EPSILON}


def _columns(by_size: dict[int, list[float]]) -> np.ndarray:
    return np.array(list(by_size.values())).T
