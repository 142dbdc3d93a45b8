import numpy as np
import pytest
from PIL import Image

from lfp_lightning.experiments import run_experiment
from lfp_lightning.experiments.saving import save_outcome


def assert_passes_and_draws(outcome, directory):
    assert [check for check in outcome.checks if not check.passed] == []
    summary = save_outcome(outcome, directory, {})
    assert summary["checks"]
    assert all((directory / name).stat().st_size > 5000 for name in summary["figures"])


@pytest.mark.parametrize("name", ["fig1", "fig2a", "fig3", "fig4", "bound", "width"])
def test_the_quick_version_passes_its_checks(name, tmp_path):
    assert_passes_and_draws(run_experiment(name, quick=True), tmp_path)


def test_fig2b_on_a_small_folder_whose_classes_differ_in_colour(tmp_path):
    generator = np.random.default_rng(0)
    for label, colour in enumerate(generator.uniform(40, 215, (10, 3))):
        for split, count in (("train", 30), ("test", 5)):
            folder = tmp_path / "images" / split / str(label)
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = colour + generator.normal(0, 25, 3) + generator.normal(0, 10, (32, 32, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg")
    outcome = run_experiment("fig2b", quick=True, data_dir=tmp_path / "images")
    assert_passes_and_draws(outcome, tmp_path)
    assert outcome.values["training_images"] == 300
    assert any("JPEG" in note for note in outcome.notes)
