"""``lfp report``: the HTML report of a run, or a comparison of several."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lfp_lightning.report import Run


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="lfp report", description="Write the HTML report of a run, finished or not, or compare several."
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run directory, a readings.pt or a checkpoint"
    )
    parser.add_argument(
        "--run_dir",
        type=Path,
        help="where to write report.html (default: into the run, for one run directory; else a new folder under runs/)",
    )
    parser.add_argument("--pdf", action="store_true", help="also save each figure as a PDF, under figures/")
    arguments = parser.parse_args(argv)

    from lfp_lightning.report import describe, save_figures, write_report

    runs = _load(arguments.runs)
    directory = arguments.run_dir or _default_directory(arguments.runs)
    page = write_report(runs, directory / "report.html")
    print(f"{describe(runs)}\n")
    print(f"Report: {page}")
    if arguments.pdf:
        print(f"Figures: {len(save_figures(runs, directory / 'figures'))} PDF files in {directory / 'figures'}")
    return 0


def _load(paths: list[Path]) -> list["Run"]:
    """Where names collide, as `last.ckpt` does, each run is named by as much of its path as tells them apart."""
    from lfp_lightning.report import load_run

    runs = [load_run(path) for path in paths]
    if len({run.name for run in runs}) == len(runs):
        return runs
    common = os.path.commonpath([path.resolve().parent for path in paths])
    return [replace(run, name=str(path.resolve().relative_to(common))) for run, path in zip(runs, paths, strict=True)]


def _default_directory(paths: list[Path]) -> Path:
    if len(paths) == 1 and paths[0].is_dir():
        return paths[0]
    from lfp_lightning.runs.directory import new_run_dir

    return new_run_dir(None, "report")
