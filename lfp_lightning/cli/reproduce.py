"""``lfp reproduce``: run the papers' experiments, and check each against its theory."""

import argparse
import sys
import textwrap
import time
from pathlib import Path

from lfp_lightning.core.errors import UsageError
from lfp_lightning.experiments import EXPERIMENTS, run_experiment

_PASSED, _CHECK_FAILED, _COULD_NOT_RUN = 0, 1, 2


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    if not 0 <= arguments.seed < 2**31:
        raise UsageError(f"--seed must lie between 0 and {2**31 - 1}, not {arguments.seed}.")

    from lfp_lightning.experiments.saving import save_summary
    from lfp_lightning.runs import new_run_dir

    directory = new_run_dir(arguments.run_dir, f"reproduce-{arguments.name}")
    if arguments.name != "all":
        try:
            summary = _reproduce(arguments.name, arguments, directory)
        finally:
            if not any(directory.iterdir()):
                directory.rmdir()
        print(f"\nFigures and summary.json are in {directory}")
        return _PASSED if summary["passed"] else _CHECK_FAILED

    summaries: dict[str, dict[str, object]] = {}
    for name in EXPERIMENTS:
        try:
            summaries[name] = _reproduce(name, arguments, directory / name)
        except (ValueError, OSError) as error:  # Such as missing data: the other experiments can still run.
            print(f"{name} could not run: {error}", file=sys.stderr)
            summaries[name] = {"experiment": name, "passed": False, "error": str(error)}
        passed = len(summaries) == len(EXPERIMENTS) and all(summary["passed"] for summary in summaries.values())
        save_summary({"experiment": "all", "passed": passed, "experiments": summaries}, directory)
    failed = [name for name, summary in summaries.items() if not summary["passed"]]
    verdict = f"{len(summaries) - len(failed)} of {len(summaries)} experiments passed"
    print(f"\n{verdict}{'; not ' + ', '.join(failed) if failed else ''}. Figures and summary.json are in {directory}")
    if any("error" in summary for summary in summaries.values()):
        return _COULD_NOT_RUN
    return _CHECK_FAILED if failed else _PASSED


def _reproduce(name: str, arguments: argparse.Namespace, directory: Path) -> dict[str, object]:
    from lfp_lightning.experiments.saving import save_outcome

    print(f"\n{name}: {EXPERIMENTS[name]}", flush=True)
    started = time.perf_counter()
    outcome = run_experiment(name, quick=arguments.quick, seed=arguments.seed, data_dir=arguments.data_dir)
    seconds = round(time.perf_counter() - started, 1)
    settings = {"experiment": name, "quick": arguments.quick, "seed": arguments.seed, "seconds": seconds}
    summary = save_outcome(outcome, directory, settings)
    print(f"  {'':4}  {'measured':>10}  {'expected':>10}  check")
    for check in outcome.checks:
        expected = "" if check.expected is None else f"{check.expected:.4g}"
        verdict = "pass" if check.passed else "FAIL"
        print(f"  {verdict}  {check.measured:>10.4g}  {expected:>10}  {check.name} ({check.criterion})")
    for note in outcome.notes:
        print(textwrap.fill(note, 110, initial_indent="  Note: ", subsequent_indent="        "))
    return summary


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<19}{summary}" for name, summary in EXPERIMENTS.items())
    parser = argparse.ArgumentParser(
        prog="lfp reproduce",
        description="Run one of the papers' experiments, or all. Writes PNG and PDF figures and summary.json.",
        epilog=f"experiments:\n{listing}\n\nThe exit code is 1 if a check fails, and 2 if an experiment cannot run.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", metavar="NAME", choices=[*EXPERIMENTS, "all"], help="an experiment below, or all")
    parser.add_argument("--quick", action="store_true", help="run a small version, in seconds")
    parser.add_argument("--seed", type=int, default=0, help="seeds everything that is random (default: 0)")
    parser.add_argument("--run_dir", type=Path, help="where to write (default: runs/reproduce-NAME-DATE-TIME)")
    parser.add_argument("--data_dir", type=Path, help="where CIFAR-10 is kept, for fig2b")
    return parser
