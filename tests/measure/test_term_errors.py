import math

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from lfp_lightning.data import ImageData
from lfp_lightning.measure.spectra.term_errors import TermErrors
from lfp_lightning.measure.spectra.units import Unit

LINE = ((torch.arange(64.0) + 0.5) * math.pi / 32)[:, None]


@pytest.fixture(scope="module")
def photograph():
    data = ImageData(test_fraction=0)
    blurred = torch.from_numpy(gaussian_filter(data.image.numpy(), (1.5, 1.5, 0))).flatten(0, 1)
    return *data.points(), blurred, data.image


def test_a_photographs_psnr_units_and_scene(photograph):
    x, y, blurred, image = photograph
    errors = TermErrors(x, y, 0 * y)
    reading, unit = errors(blurred), Unit(**errors.context["unit"])
    assert reading["psnr"] == pytest.approx(-10 * math.log10((blurred - y).square().mean()), abs=1e-4)
    # A Gaussian of 1.5 pixels takes 10% from a wave of 6.2 cycles across 128.
    assert unit.up_to(reading["resolved_frequency"]) == "up to 5.6 cycles per image"
    torch.testing.assert_close(errors.scene.context["target"], image.half())


@pytest.mark.parametrize(("share", "tolerance"), [(0.1, 0.25), (0.25, 0.15), (0.9, 0.02)])
@pytest.mark.parametrize("seed", range(2))
def test_a_share_of_the_pixels_gives_the_whole_images_band_errors(photograph, share, tolerance, seed):
    x, y, blurred, _ = photograph
    whole, rows = TermErrors(x, y, 0 * y), np.random.default_rng(seed).random(len(x)) < share
    expected, found = whole(blurred), TermErrors(x[rows], y[rows], 0 * y[rows], like=whole)(blurred[rows])
    assert torch.equal(found["band_edges"], expected["band_edges"])
    read = found["band_error"].isfinite()
    assert read[:-1].all()
    torch.testing.assert_close(found["band_error"][read], expected["band_error"][read], atol=tolerance, rtol=0)


def test_a_residual_that_should_vanish_is_judged_against_its_start():
    slow, fast = LINE.sin(), (6 * LINE).sin()
    reading = TermErrors(LINE, 0 * LINE, 1 + slow + fast)(0.05 * slow + fast)
    assert reading["band_error"][[0, 3]].tolist() == pytest.approx([0.05, 1], abs=1e-4)
    assert reading["total_error"] == pytest.approx(math.sqrt((0.05**2 + 1) / 4))
    assert reading["band_size"][3].item() == pytest.approx(0.5, abs=1e-4)


def test_interpolation_is_scored_between_the_training_points():
    train = TermErrors(LINE, (6 * LINE).sin(), 0 * LINE)
    between = LINE[:-1] + math.pi / 64
    held_out = TermErrors(between, (6 * between).sin(), 0 * between, like=train)
    assert held_out.context["interpolation_error"] == pytest.approx(1 - math.cos(6 * math.pi / 64), rel=0.02)


def test_accuracy_counts_only_the_labels_that_the_mask_keeps():
    labels, guesses = torch.arange(12) % 3, torch.tensor([0, 1, 2, 0, 1, 2, 1, 1, 0, 0, 0, 0])
    errors = TermErrors(None, torch.eye(3)[labels], torch.zeros(12, 3), torch.arange(12)[:, None] < 8, class_axis=1)
    assert errors(torch.eye(3)[guesses])["accuracy"] == 7 / 8
    assert errors.context["chance_error"] == 5 / 8


@pytest.mark.parametrize(
    ("shape", "axes", "kind", "drawn"),
    [
        ((4, 20, 2), 1, "series", lambda y: y[0, :, 0]),
        ((4, 2, 10, 300), (2, 3), "field", lambda y: y[0, 0, ::3, ::3]),
        ((2, 6, 7, 8, 1), (1, 2, 3), "field", lambda y: y[0, :, :, 4, 0]),
    ],
)
def test_a_scene_is_the_first_sample_and_bounded(shape, axes, kind, drawn):
    y = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    scene = TermErrors(None, y, 0 * y, axes=axes).scene
    assert scene.context["kind"] == kind
    assert torch.equal(scene(2 * y), drawn(2 * y))
