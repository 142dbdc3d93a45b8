"""Train runs under LearningForecast and score its forecasts: ``python -m scripts.forecast_scores [KIND ...]``."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch

from lfp_lightning.core.files import replacing
from lfp_lightning.record import Record
from scripts.forecast_scores import problems, table
from scripts.forecast_scores.networks import NEW_FAMILIES
from scripts.forecast_scores.training import SCORED_STEPS, Outcome, train

RUNS = {"small": 40, "pinn": 8, "series": 4, "photograph": 3, "cifar10": 2, "classifier": 8}


def outcome_of(make: Callable[[], problems.Problem], method: str, file: Path) -> Outcome | None:
    """None for a run that diverges, which leaves nothing to score. One that is in the folder is not trained again."""
    if not file.exists():
        try:
            outcome = train(make(), method)
            state = vars(outcome) | {"record": outcome.record.to_state()}
        except FloatingPointError:
            state = {}
        with replacing(file) as partial_file:
            torch.save(state, partial_file)
    stored = torch.load(file, weights_only=True)
    print(f"{file.stem}: {stored.get('family', 'diverged, and the next seed takes its place')}", file=sys.stderr)
    return Outcome(**stored | {"record": Record.from_state(stored["record"])}) if stored else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=f"of {', '.join(RUNS)}; by default all")
    parser.add_argument("--runs", type=int, help="how many of each kind")
    parser.add_argument("--first_seed", type=int, default=problems.FIRST_NEW_SEED, help="0 gives the tuning runs")
    parser.add_argument("--method", default="auto", choices=("auto", "kernel", "extrapolation"))
    parser.add_argument("--cifar10", type=Path, default=Path("data"), help="the data_dir of CIFAR10Data")
    parser.add_argument("--folder", type=Path, default=Path("runs/forecast-scores"), help="empty it after a change")
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(RUNS):
        parser.error(f"there is no kind {unknown.pop()!r}; there are {', '.join(RUNS)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(f"| {' | '.join(table.COLUMNS)} |\n|{'---|' * len(table.COLUMNS)}")
    for kind in arguments.kinds or RUNS:
        make = partial(problems.cifar10, root=arguments.cifar10) if kind == "cifar10" else getattr(problems, kind)
        attempts = (
            outcome_of(partial(make, seed), arguments.method, arguments.folder / f"{kind}-{arguments.method}-{seed}.pt")
            for seed in count(arguments.first_seed)
        )
        outcomes = list(islice(filter(None, attempts), arguments.runs or RUNS[kind]))
        groups = [(f"{len(outcomes)} {kind}", outcomes, SCORED_STEPS)]
        if kind == "small":
            new = [outcome for outcome in outcomes if outcome.family in NEW_FAMILIES]
            groups += [(f"{len(new)} of new families", new, SCORED_STEPS)] if new else []
            groups += [(f"from step {step}", outcomes, (step,)) for step in SCORED_STEPS]  # type: ignore[misc]
        for name, group, steps in groups:
            print(
                table.row(name, group, "forecast", steps), table.row("", group, "baseline", steps), sep="\n", flush=True
            )


if __name__ == "__main__":
    main()
