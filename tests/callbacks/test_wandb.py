import json
from pathlib import Path

import pytest
import wandb
from PIL import Image
from pytorch_lightning.loggers import WandbLogger

from lfp_lightning import report
from tests.callbacks.harness import BUILT_IN, PLUGINS, assert_same_weights, fit
from tests.wandb_files import read_run

MEDIA = (
    *("spectrum/error_heatmap", "spectrum/spectra", "lfp/spectra", "lfp/prediction"),
    *("lyapunov/exponents_over_training", "layer_spectra/figure", "layer_spectra/high_share_over_training"),
)


def test_scalars_media_and_findings_reach_a_real_offline_run_at_the_right_steps(monkeypatch):
    monkeypatch.setattr("lfp_lightning.callbacks.engine.publisher._FIRST_WAIT_SECONDS", 0)
    diagnostics = [make(strict=True) for make in (*BUILT_IN, *PLUGINS)]
    try:
        model = fit(diagnostics, logger=WandbLogger(offline=True), max_epochs=3)
    finally:
        wandb.finish()
        wandb.teardown()
    assert_same_weights(model, fit(max_epochs=3))
    rows, summary, files = read_run(Path.cwd())

    def logged(key):
        return {row["trainer/global_step"]: row[key] for row in rows if key in row}

    spectrum, prediction, lyapunov, _, layers, sharpness = diagnostics
    for key, diagnostic, value in [
        ("spectrum/low_error", spectrum, lambda reading: reading["low_error"]),
        ("spectrum/high_error", spectrum, lambda reading: reading["high_error"]),
        ("lfp/gap", prediction, lambda reading: reading["gap"]),
        ("lyapunov/top", lyapunov, lambda reading: reading["exponents"][0].item()),
        ("sharpness/top_eigenvalue", sharpness, lambda reading: reading["top_eigenvalue"]),
    ]:
        assert logged(key) == pytest.approx(dict(zip([0, 3, 6, 9], map(value, diagnostic.history), strict=True)))

    for key in MEDIA:
        images = logged(f"{key}.filenames")
        assert 9 in images and set(images) <= {0, 3, 6, 9}, key
        assert min(Image.open(files / images[9][0]).size) > 200
    assert 0 in logged("spectrum/spectra.filenames")
    findings = report.summary([diagnostic.record for diagnostic in diagnostics])
    assert len(findings) > 3
    assert {key: summary[key] for key in findings} == json.loads(json.dumps(findings))
    said = [finding for finding in report.findings([one.record for one in diagnostics]) if finding.text]
    assert said and all(one.text in summary[one.key.split("/")[0] + "/findings"] for one in said)
    (page,) = files.glob("media/html/report*.html")
    assert all(diagnostic.name in page.read_text(encoding="utf-8") for diagnostic in diagnostics)
    assert layers.record.figure_png.startswith(b"\x89PNG")
