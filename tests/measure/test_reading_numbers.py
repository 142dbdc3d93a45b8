"""The numbers of a reading, and their units, against closed forms."""

import math

import pytest
import torch

from lfp_lightning.measure import Bands, LyapunovSpectrum, learning_times
from lfp_lightning.measure.spectra.term_errors import TermErrors, resolved_frequency
from lfp_lightning.measure.spectra.units import Unit
from lfp_lightning.record import Record
from lfp_lightning.report import findings

LINE = ((torch.arange(64.0).double() + 0.5) * math.pi / 32)[:, None]
PIXELS = torch.cartesian_prod(*[torch.linspace(-1, 1, 16).double()] * 2)
SHADES = 0.5 + 0.4 * (3 * PIXELS[:, :1]).sin() * (2 * PIXELS[:, 1:]).cos()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 255)])
def test_an_error_of_a_hundredth_of_the_pixel_range_is_40_db(low, high):
    picture = low + (high - low) * SHADES
    assert TermErrors(PIXELS, picture, 0 * picture)(picture + (high - low) / 100)["psnr"] == pytest.approx(40)


@pytest.mark.parametrize("target", [SHADES / 20, SHADES - 2, 1000 * SHADES, SHADES.repeat(1, 2)])
def test_what_does_not_look_like_a_picture_has_no_psnr(target):
    assert "psnr" not in TermErrors(PIXELS, target, 0 * target)(0 * target)


@pytest.mark.parametrize("contrasts", [[1.0], [1.0, 0.8, 0.5], [1.0, 0.5, 0.02]])
def test_the_diagnosis_and_the_spectrum_quote_the_pictures_psnr(contrasts):
    picture = 0.5 + (SHADES - 0.5) * torch.tensor(contrasts)
    errors = TermErrors(PIXELS, picture, 0 * picture)
    history = [{"step": step, "epoch": 0} | errors(picture + offset) for step, offset in ((0, 0.5), (5, 0.01))]
    record = Record("spectrum", "spectrum", history, {"probe_source": "train", "terms": [errors.context]})
    diagnosis, resolved, *_ = findings([record])
    assert "a PSNR of 40.0 dB" in diagnosis.text and "a PSNR of 40.0 dB" in resolved.text


@pytest.mark.parametrize("threshold", [0.1, 0.3])
@pytest.mark.parametrize(("size", "resolved"), [(0.099, 8), (0.101, 2)])
def test_an_open_band_is_passed_over_only_below_a_tenth_of_the_threshold(threshold, size, resolved):
    errors, sizes = torch.tensor([[1, 1.01, 0.5], [1, size, 1]], dtype=torch.float64) * threshold
    assert resolved_frequency(torch.tensor([1, 2, 4, 8]), errors, sizes, threshold) == resolved


def test_a_reading_of_two_waves_and_an_offset():
    slow, fast = LINE.cos(), (6 * LINE).cos()
    errors = TermErrors(LINE, 3 + 4 * slow + 3 * fast, 0 * LINE)  # whose spread is 5 / √2
    prediction = 4 + 3.8 * slow + 2.4 * fast
    reading = errors(prediction)
    assert reading["band_error"][[0, 3]].tolist() == pytest.approx([0.05, 0.2], abs=1e-4)
    assert reading["band_size"][[0, 3]].tolist() == pytest.approx([0.04, 0.12], abs=1e-4)
    assert reading["trend_error"] == pytest.approx(2**0.5 / 5, abs=1e-4)
    assert reading["total_error"] == pytest.approx(math.hypot(2**0.5, 0.2, 0.6) / 5)
    assert reading["variation"] == pytest.approx(math.hypot(3.8, 2.4) / 2**0.5)
    assert 1 < reading["resolved_frequency"] < 2 and 6 < errors(prediction, 0.25)["resolved_frequency"] < 12
    assert errors.size(prediction) == pytest.approx(math.hypot(2**0.5, 0.2, 0.6) / 2**0.5)
    assert (errors.context["points"], errors.context["spread"]) == (64, pytest.approx(5 / 2**0.5))
    assert errors.context["band_shares"][[0, 3]].tolist() == pytest.approx([0.64, 0.36], abs=1e-4)


def test_each_split_and_each_output_has_its_own_error():
    target = torch.cat([LINE.cos(), 2 * (6 * LINE).cos()], 1) * 2**0.5  # with spreads of 1 and 2
    one = TermErrors(LINE, target[:, :1], 0 * LINE)
    offsets = torch.where(torch.arange(64)[:, None] < 16, 0.1, 0.3)
    assert one.split_errors(target[:, :1] + offsets, 16).tolist() == pytest.approx([0.1, 0.3])
    assert TermErrors(LINE, target, 0 * target)(target + 0.5)["output_error"].tolist() == pytest.approx([0.5, 0.25])


def test_a_frequency_is_named_in_each_unit():
    frequency = 2 * math.pi / 8
    assert Unit("period", 48.0).name(frequency) == "a period of 8 steps"
    assert Unit("cycles", 32.0).name(frequency) == "4 cycles per image"
    assert Unit("cycles", 8.0, "volume").name(frequency) == "1 cycle per volume"
    assert Unit().name(frequency) == "frequency 0.79"
    assert Unit(seconds=3600.0).up_to(frequency) == "down to a period of 8 hours"
    assert Unit(seconds=3600.0).span(frequency, 2 * frequency) == "periods of 4 hours to 8 hours"
    assert Unit("period", 48.0).span(0.0, 2 * math.pi) == "periods of 2 to 48 steps"
    assert Unit("degree").labels([0.5, 1.5, 4.5]) == ["degree 1", "degrees 2 to 4"]
    assert Unit("degree").up_to(2.5) == "up to degree 2"
    assert Unit("cycles", 2 * math.pi).span(9.96, 1234.0) == "10 to 1,234 cycles per image"


def test_a_frequency_that_is_there_at_the_first_reading_has_no_step_before():
    assert learning_times([5, 9], torch.tensor([[0.1, 0.5], [0.5, 0.1]], dtype=torch.float64)) == [(None, 5), (5, 9)]


def test_boolean_bands_are_named_by_their_degree():
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)
    bands = Bands(corners, 2 * corners[:, 0] + corners.prod(1))
    named = dict(zip(bands.unit.labels(bands.edges.tolist()), bands.shares.tolist(), strict=True))
    assert named == pytest.approx({"degree 1": 0.8, "degree 2": 0, "degree 3": 0.2})


def test_points_beyond_the_box_of_the_first_get_a_box_of_their_own():
    def sample(low, high):
        x = low + (high - low) * torch.rand(400, 1, generator=torch.Generator().manual_seed(0))
        return x, (20 * x).sin()

    first = Bands(*sample(10, 12))
    for low, high, length in ((10.5, 11.5, 2), (10, 13, 3), (9, 12, 3)):
        assert Bands(*sample(low, high), like=first).box.lengths.item() == pytest.approx(length, rel=0.02)


@pytest.mark.parametrize("method", ["scattered", "filter", "walsh", "none"])
def test_an_offset_where_the_mask_counts_is_all_trend(method):
    generator = torch.Generator().manual_seed(0)
    x, mask = torch.rand(200, 6, generator=generator), torch.rand(200, 2, generator=generator) < 0.7
    target = (9 * x[:, :2]).sin()
    bands = Bands({"scattered": x[:, :1], "filter": x, "walsh": x.round(), "none": None}[method], target, mask)
    squares = sum((one[kept] - one[kept].mean()).square().sum() for one, kept in zip(target.T, mask.T, strict=True))
    assert bands.method == method and (bands.sizes(torch.ones(200, 2)) < 1e-5).all()
    assert bands.trend_error(torch.ones(200, 2)).item() == pytest.approx(math.sqrt(mask.sum() / squares), rel=1e-5)


def test_each_answer_of_yes_or_no_counts_towards_the_accuracy():
    labels = torch.tensor([[1.0, 1], [0, 1], [0, 1], [0, 0]])
    errors = TermErrors(None, labels, 0 * labels, class_axis=1)
    assert errors(torch.tensor([[0.6, 0.4], [0.4, 0.9], [0.1, 0.6], [0.7, 0.6]]))["accuracy"] == 5 / 8
    assert (errors.context["chance_error"], errors.context["points"]) == (2 / 8, 4)


def test_a_segmentation_is_read_along_its_image_and_judged_against_its_commonest_class():
    labels = (torch.arange(8) < 2).long().expand(2, 8, 8)
    target = torch.eye(2)[labels].movedim(-1, 1)
    context = TermErrors(None, target, 0 * target, class_axis=1).context
    assert [context[key] for key in ("axes", "chance_error", "points", "coordinates")] == [(2, 3), 0.25, 128, False]


def test_a_prediction_varies_from_sample_to_sample_or_else_from_point_to_point():
    series = LINE.T.cos() * 2**0.5
    assert TermErrors(None, series.repeat(4, 1), 0 * series.repeat(4, 1), axes=1)(series.repeat(4, 1))["variation"] == 0
    image = series.view(1, 8, 8, 1)
    assert TermErrors(None, image, 0 * image, axes=(1, 2))(3 * image)["variation"] == pytest.approx(3)


def test_held_out_pixels_are_scored_against_the_range_of_the_training_ones():
    whole, bright = TermErrors(PIXELS, 2 * SHADES - 1, 0 * SHADES), SHADES[:, 0] > 0.5
    target = 2 * SHADES[bright] - 1  # On its own, this would pass for a range of 0 to 1.
    assert TermErrors(PIXELS[bright], target, 0 * target, like=whole)(target + 0.02)["psnr"] == pytest.approx(40)


@pytest.mark.parametrize(
    ("tops", "regime"),
    [([0.3], "chaotic"), ([-0.009], "critical"), ([0.1, 0.28], "chaotic"), ([0.1, 0.32], "critical")],
)
def test_a_regime_needs_two_standard_errors_where_there_are_any(tops, regime):
    exponents = torch.tensor(tops)[:, None]  # Of two inputs, the standard error is half their difference.
    assert LyapunovSpectrum("qr", exponents, exponents, torch.ones(len(tops), dtype=torch.bool)).regime == regime
