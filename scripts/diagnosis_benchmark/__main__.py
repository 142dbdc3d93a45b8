"""Plants faults in real trainings, and scores the diagnosis and its advice.

python -m scripts.diagnosis_benchmark tuning    the runs on which the thresholds were set
python -m scripts.diagnosis_benchmark fresh     other seeds, and one more network for each problem
"""

import argparse
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple, get_args

import torch

from lfp_lightning.finding import Diagnosis
from lfp_lightning.report import findings
from scripts.diagnosis_benchmark.cases import SETS, Case
from scripts.diagnosis_benchmark.networks import NETWORKS
from scripts.diagnosis_benchmark.training import advised, train

# Pairs whose cures pull in opposite directions.
OPPOSITES = [{"too_smooth", "too_rough"}, {"still_learning", "overfitting"}, {"not_learning", "unstable"}]


class Outcome(NamedTuple):
    case: Case
    diagnosis: str
    error: float
    error_after_advice: float | None


def score(case: Case, cache: Path) -> Outcome:
    records, error = train(case, cache, watched=True)
    finding = next(finding for finding in findings(records) if finding.key.endswith("/diagnosis"))
    cured = advised(case, finding)
    after = None if cured is None else train(cured, cache, watched=False)[1]
    outcome = Outcome(case, finding.diagnosis or "none", error, after)
    if outcome.diagnosis != case.fault or (after is not None and not after < error):
        print(f"{case}\n  {finding.text} {finding.advice}\n  Test error {error:.3g}, and after the advice {after}")
    return outcome


def totals(name: str, outcomes: list[Outcome]) -> str:
    right = sum(outcome.diagnosis == outcome.case.fault for outcome in outcomes)
    opposite = sum({outcome.diagnosis, outcome.case.fault} in OPPOSITES for outcome in outcomes)
    helped = [o.error_after_advice < o.error for o in outcomes if o.error_after_advice is not None]
    return (
        f"{name}: {right} of {len(outcomes)} right ({right / len(outcomes):.0%}), {opposite} opposite; the advice "
        f"lowered the test error in {sum(helped)} of {len(helped)} ({sum(helped) / max(len(helped), 1):.0%})"
    )


def confusion_table(outcomes: list[Outcome]) -> str:
    faults, counts = get_args(Diagnosis), Counter((outcome.case.fault, outcome.diagnosis) for outcome in outcomes)
    rows = [["Planted", *(f"`{fault}`" for fault in faults), "None"], ["---"] * (len(faults) + 2)]
    rows += [[f"`{fault}`", *(str(counts[fault, found] or "") for found in (*faults, "none"))] for fault in faults]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--cache", type=Path, default=Path("runs/diagnosis-benchmark"), help="delete it to train anew")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # so that the runs repeat
    warnings.simplefilter("ignore")  # Half of these runs are meant to go wrong.
    outcomes = [score(case, arguments.cache) for case in SETS[arguments.set]]
    print(f"\n{confusion_table(outcomes)}\n\n{totals('All', outcomes)}")
    if unused := [outcome for outcome in outcomes if outcome.case.network == [*NETWORKS[outcome.case.problem]][-1]]:
        print(totals("Networks not in the tuning set", unused))


if __name__ == "__main__":
    main()
