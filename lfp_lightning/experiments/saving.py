"""An experiment's outcome on disk: its figures as PNG and PDF, and summary.json."""

from dataclasses import asdict
from pathlib import Path

from lfp_lightning import __version__
from lfp_lightning.core.files import replacing, write_json
from lfp_lightning.experiments.outcome import Outcome

FORMAT_VERSION = 1
_DOTS_PER_INCH = 130


def save_outcome(outcome: Outcome, directory: Path, settings: dict[str, object]) -> dict[str, object]:
    """Write the summary, which begins with ``settings``, and the figures. Returns the summary."""
    files = [f"{stem}.{suffix}" for stem in outcome.figures for suffix in ("png", "pdf")]
    summary = settings | {
        "passed": outcome.passed,
        "checks": [asdict(check) for check in outcome.checks],
        "values": outcome.values,
        "notes": outcome.notes,
        "figures": files,
    }
    save_summary(summary, directory)
    for file in files:
        with replacing(directory / file) as partial:
            outcome.figures[Path(file).stem].savefig(partial, dpi=_DOTS_PER_INCH, format=Path(file).suffix[1:])
    return summary


def save_summary(summary: dict[str, object], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    write_json(directory / "summary.json", {"format_version": FORMAT_VERSION, "lfp_lightning": __version__} | summary)
