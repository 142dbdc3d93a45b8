"""Train runs and score their forecasts: ``python -m scripts.bench.forecast [KIND ...]``."""

import argparse
import math
import sys
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch

from lfp_lightning.callbacks import diagnostics
from scripts.bench.forecast.training import alone
from scripts.bench.problems import drawn
from scripts.bench.training import Outcome, cached, fit

RUNS = {"small": 40, "pinn": 8, "series": 4, "photograph": 3, "cifar10": 2, "classifier": 8}
_METHODS = {
    **{method: partial(alone, method=method) for method in ("auto", "kernel", "extrapolation")},  # type: ignore[arg-type]
    "diagnostics": lambda problem: fit(problem, diagnostics()),
    "diagnostics-unlimited": lambda problem: fit(problem, diagnostics(budget=None)),
}


def outcome_of(kind: str, seed: int, arguments: argparse.Namespace) -> Outcome | None:
    """None for a run that diverges, which leaves nothing to score. One that is in the folder is not trained again."""
    make = partial(drawn.cifar10, root=arguments.cifar10) if kind == "cifar10" else getattr(drawn, kind)
    stem = arguments.folder / f"{kind}-{arguments.method}-{seed}"
    outcome = cached(stem, lambda: _METHODS[arguments.method](make(seed)))  # type: ignore[operator]
    diverged = math.isinf(outcome.test_error)
    print(
        f"{stem.name}: {'diverged, and the next seed takes its place' if diverged else outcome.family}", file=sys.stderr
    )
    return None if diverged else outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(RUNS)}; by default all")
    parser.add_argument("--runs", type=int, help="how many of each kind")
    parser.add_argument("--first_seed", type=int, default=drawn.FIRST_NEW_SEED, help="0 gives the tuning runs")
    parser.add_argument(
        "--method",
        default="auto",
        choices=_METHODS,
        help="that of a LearningForecast on its own; or plain diagnostics(), or diagnostics(budget=None)",
    )
    parser.add_argument("--cifar10", type=Path, default=Path("data"), help="the data_dir of CIFAR10Data")
    parser.add_argument("--folder", type=Path, default=Path("runs/forecast-scores"), help="empty it after a change")
    parser.add_argument("--train_only", action="store_true", help="fill the folder, as an earlier release can")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(RUNS):
        parser.error(f"there is no kind {unknown.pop()!r}; there are {', '.join(RUNS)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    outcomes = {}
    for kind in arguments.kinds or RUNS:
        attempts = (outcome_of(kind, seed, arguments) for seed in count(arguments.first_seed))
        outcomes[kind] = list(islice(filter(None, attempts), arguments.runs or RUNS[kind]))
    if not arguments.train_only:
        from scripts.bench.forecast.table import table  # not at the top: it needs this release's internals

        print(table(outcomes))


if __name__ == "__main__":
    main()
