"""The files in stored/ stand for what users have saved with a release. They are never regenerated."""

from pathlib import Path

from lfp_lightning.cli import main
from lfp_lightning.report import load_run
from tests.callbacks.harness import BUILT_IN, fit, steps_of

STORED = Path(__file__).parent / "stored"


def test_a_checkpoint_of_format_1_resumes():
    """One epoch of the harness's run, with a twin."""
    diagnostics = [make(strict=True) for make in BUILT_IN]
    fit(diagnostics, ckpt_path=STORED / "format-1.ckpt")
    assert [steps_of(diagnostic) for diagnostic in diagnostics] == [[0, 3, 6]] * 3
    assert diagnostics[1].history[2]["gap"] > diagnostics[1].history[1]["gap"] > 0


def test_a_run_directory_of_format_1_is_reported_and_resumes():
    """Two steps of a narrow synthetic preset, with the closed form."""
    stored = STORED / "format-1-run"
    assert main(["report", str(stored), "--run_dir=page"]) == 0
    assert "Is it ordered or chaotic?" in Path("page/report.html").read_text(encoding="utf-8")
    assert main(["fit", f"--ckpt_path={stored}", "--trainer.max_epochs=2", "--run_dir=longer"]) == 0
    assert [steps_of(record) for record in load_run("longer").records] == [[0, 1, 2, 3, 4]] * 3
