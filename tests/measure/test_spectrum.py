import itertools
import math

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard

from lfp_lightning.measure import TargetSpectrum
from lfp_lightning.measure.spectra.fourier import EvenFourierSum, FourierSum

LINE = (torch.arange(48, dtype=torch.float64) + 0.5) * math.pi / 24 - math.pi


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def dense_sum(phases, values):
    return torch.from_numpy(np.exp(-1j * phases.numpy()) @ values.numpy() / len(values))


def cube(dimension):
    return torch.tensor(list(itertools.product([1.0, -1.0], repeat=dimension)), dtype=torch.float64)


@pytest.mark.parametrize("limit", [1 << 22, 100], ids=["held", "in blocks, or by NUFFT"])
@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_fourier_sums_match_the_definition(limit, outputs, monkeypatch):
    monkeypatch.setattr("lfp_lightning.measure.spectra.fourier._DENSE_LIMIT", limit)
    x, values, frequencies = 5 * normal(200, 2), normal(200, outputs, seed=1), normal(7, 2, seed=2)
    torch.testing.assert_close(FourierSum(x, frequencies)(values), dense_sum(frequencies @ x.T, values))
    expected = dense_sum(torch.outer(0.7 * torch.arange(1, 31).double(), x[:, 0]), values)
    torch.testing.assert_close(EvenFourierSum(x[:, 0], 0.7, 30)(values), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("options", [{}, {"basis": "projection"}, {"frequencies": [1, 5]}])
def test_sines_on_a_line_in_any_order(options):
    x = LINE[normal(48).argsort()]
    spectrum = TargetSpectrum(x, 3 + x.sin() + 0.5 * (5 * x).cos(), **options)
    assert spectrum.frequencies.tolist() == pytest.approx([1, 5])
    assert spectrum.target[:, 0].tolist() == pytest.approx([-0.5j, 0.25], abs=1e-12)


def test_a_wave_of_the_wrong_phase_is_not_learned_and_the_mean_is_apart():
    spectrum = TargetSpectrum(LINE, LINE.sin() + (5 * LINE).sin())
    result = spectrum.compare(2 + 0.75 * LINE.sin() + (5 * LINE).cos())
    assert result["error"].tolist() == pytest.approx([0.25, math.sqrt(2)])
    assert result["mean_error"] == pytest.approx(2)
    assert result["grid_error"].isfinite().nonzero().flatten().tolist() == [0, 4]


def test_on_scattered_points_a_wrong_mean_stays_out_of_the_curves():
    x = normal(500, 2) * torch.tensor([2.0, 0.1])
    result = TargetSpectrum(x, x[:, 0].sin()).compare(5 + 0.75 * x[:, 0].sin())
    shown = result["grid_error"][result["grid_error"].isfinite()]
    assert len(shown) > 3 and shown.tolist() == pytest.approx([0.25] * len(shown))


def test_neighbouring_lines_are_both_peaks():
    assert TargetSpectrum(LINE, LINE.sin() + 0.5 * (2 * LINE).sin()).labels == ["1", "2"]


@pytest.mark.parametrize("dimension", [3, 300])
def test_projection_on_the_principal_direction_with_several_outputs(dimension):
    x = normal(400, dimension) * 0.1 + 7
    x[:, 1] += 2 * normal(400, seed=1)
    y, output = torch.stack([x[:, 1].sin(), x[:, 1].cos()], 1), normal(400, 2, seed=2)
    centred = x - x.mean(0)
    direction = torch.linalg.svd(centred, full_matrices=False).Vh[0]
    spectrum = TargetSpectrum(x, y)
    phases = torch.outer(spectrum.frequencies, centred @ direction * direction[1].sign())
    target, found = dense_sum(phases, y - y.mean(0)), dense_sum(phases, output - y.mean(0))
    torch.testing.assert_close(spectrum.target, target)
    torch.testing.assert_close(spectrum.compare(output)["output"], found)
    torch.testing.assert_close(spectrum.error(output), (found - target).norm(dim=1) / target.norm(dim=1))
    assert (spectrum.basis, spectrum.notes) == ("projection", [])
    assert spectrum.frequencies.tolist() == pytest.approx([1], abs=0.15)


def test_an_isotropic_cloud_has_no_principal_direction():
    x = normal(500, 6)
    assert "ill-defined" in TargetSpectrum(x, x[:, 0]).notes[0]
    assert TargetSpectrum(x, x[:, 0], direction=[1, 0, 0, 0, 0, 0]).notes == []


@pytest.mark.parametrize("x", [normal(300, 1).erf(), cube(10)[normal(1024).argsort()[:300]]], ids=["line", "cube"])
@pytest.mark.parametrize("outputs", [1, 5])
def test_noise_sits_on_the_floor_and_seldom_makes_a_peak(x, outputs):
    spectra = [TargetSpectrum(x, normal(300, outputs, seed=seed)) for seed in range(1, 61)]
    power = torch.stack([(spectrum.grid_target / spectrum.noise_floor) ** 2 for spectrum in spectra])
    assert power.mean() == pytest.approx(1, abs=0.1)
    # At a false-alarm rate of 1%, five or more in sixty has probability 0.0004.
    assert sum(bool(spectrum.labels) for spectrum in spectra) < 5


def test_walsh_energy_by_degree_matches_the_hadamard_matrix():
    y = normal(64, 2)
    energy = (hadamard(64) @ y.numpy() / 64) ** 2
    degrees = np.array([index.bit_count() for index in range(64)])
    spectrum = TargetSpectrum((cube(6) + 1) / 2, y)
    assert (spectrum.basis, spectrum.noise_floor) == ("walsh", None)
    assert spectrum.grid_target.square().tolist() == pytest.approx([energy[degrees == k].sum() for k in range(1, 7)])


def test_parity_is_found_on_a_sample_of_the_cube():
    x = cube(10)[normal(1024).argsort()[:200]]
    assert TargetSpectrum(x, x.prod(1)).labels == ["degree 10"]


def test_rings_see_a_product_of_sines_that_a_projection_misses():
    x = torch.cartesian_prod(LINE, LINE)[normal(48 * 48).argsort()].float()
    slow, fast = x[:, 0].sin(), (5 * x).sin().prod(1)
    spectrum = TargetSpectrum(x, slow + fast)
    members = sum(round(math.hypot(i, j)) == 7 for i in range(-9, 10) for j in range(-9, 10))
    assert (spectrum.basis, spectrum.labels) == ("fft", ["1", "7"])
    assert spectrum.target[1].abs().item() == pytest.approx(math.sqrt(4 * 0.25**2 / members), rel=1e-5)
    assert spectrum.error(slow + 0.4 * fast).tolist() == pytest.approx([0, 0.6], abs=1e-6)
    assert TargetSpectrum(x, fast, frequencies=[[5, 5]]).target.item() == pytest.approx(-0.25, abs=1e-6)
    assert TargetSpectrum(x, slow + fast, frequencies=[7.07]).labels == ["7"]


def test_images_are_transformed_over_their_pixels():
    pixels = torch.arange(16.0) * math.pi / 8
    slow = normal(5, 1, 1, 1) * pixels.sin()[:, None].expand(16, 16)
    fast = normal(5, 1, 1, 1, seed=1) * (6 * pixels).cos()
    spectrum = TargetSpectrum(normal(5, 3), slow + fast)
    assert spectrum.frequencies.tolist() == pytest.approx([math.pi / 8, 6 * math.pi / 8])
    assert spectrum.error(slow).tolist() == pytest.approx([0, 1], abs=1e-6)


def test_a_frequency_that_the_target_lacks_has_no_error():
    spectrum = TargetSpectrum(LINE, LINE.sin(), frequencies=[1, 3])
    assert spectrum.error(LINE.cos()).isnan().tolist() == [False, True]
    assert "at frequency 3" in spectrum.notes[0]


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (LINE, torch.ones(48), {}, "targets are the same"),
        (LINE, LINE.log(), {}, "NaN or infinity, first in row 0"),
        (LINE, LINE[:5], {}, "48 inputs and 5 targets"),
        (normal(48), LINE, {"basis": "fft"}, "evenly spaced grid"),
        (LINE, LINE, {"basis": "walsh"}, "two values"),
        (LINE, LINE, {"basis": "wavelet"}, "basis must be"),
        (LINE, LINE, {"frequencies": [[1, 2]]}, "1 components"),
        (normal(48, 2), LINE, {"direction": [0, 0]}, "vary along"),
        (cube(3), cube(3).prod(1), {"basis": "walsh", "frequencies": [4]}, "runs from 1 to 3"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        TargetSpectrum(x, y, **options)


@pytest.mark.parametrize("slope", [0, 10])
def test_an_exact_fit_plus_a_tilt_has_no_error_at_any_wave(slope):
    y = slope * LINE + LINE.sin() + 0.05 * (20 * LINE).sin()
    spectrum = TargetSpectrum(LINE, y)
    assert spectrum.labels == ["1", "20"]
    assert spectrum.error(y + 0.3 * LINE).tolist() == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize("kept", [1.0, 0.8])
def test_a_yearly_cycle_survives_rounded_dates_a_trend_and_missing_months(kept):
    years = ((torch.arange(480).double() + 0.5) / 12)[normal(480).argsort()[: int(480 * kept)]]
    spectrum = TargetSpectrum(years.round(decimals=3), 2 * years + 3 * torch.sin(2 * math.pi * years))
    assert (spectrum.basis, spectrum.frequencies.tolist()) == ("fft", pytest.approx([2 * math.pi], rel=0.005))
    assert spectrum.target.abs().item() == pytest.approx(1.5, rel=0.05)


def test_an_image_with_holes_keeps_its_rings():
    x = torch.cartesian_prod(LINE, LINE)[normal(48 * 48).argsort()[:2000]]
    slow, fast = x[:, 0].sin(), (5 * x).sin().prod(1)
    spectrum = TargetSpectrum(x, slow + fast)
    assert spectrum.labels == ["1", "7"]
    assert spectrum.error(slow + 0.4 * fast).tolist() == pytest.approx([0, 0.6], abs=0.02)


@pytest.mark.parametrize("arrange", [lambda y: y, lambda y: y[..., None], lambda y: torch.stack([y, -y], 1)])
def test_a_series_is_transformed_along_its_steps(arrange):
    waves = [torch.sin(2 * math.pi * (torch.arange(48) + 50 * normal(32, 1)) / period) for period in (48, 12, 4)]
    spectrum = TargetSpectrum(normal(32, 96), arrange(sum(waves)))
    assert (2 * math.pi / spectrum.frequencies).tolist() == pytest.approx([48, 12, 4])
    output = arrange(0.4 * waves[0] + 0.09 * waves[1] - 0.04 * waves[2])
    assert spectrum.error(output.flatten(1)).tolist() == pytest.approx([0.6, 0.91, 1.04])


def test_a_small_output_keeps_its_frequency_beside_a_large_one():
    y = torch.stack([1e4 * LINE.sin(), (5 * LINE).sin()], 1)
    spectrum = TargetSpectrum(LINE, y)
    assert spectrum.labels == ["1", "5"]
    assert spectrum.error(y * torch.tensor([1, 0])).tolist() == pytest.approx([0, 1], abs=1e-6)


def test_holes_do_not_lend_a_weak_ring_the_error_of_the_strong_ones():
    x = torch.cartesian_prod(LINE, LINE)[normal(48 * 48).argsort()[:2000]]
    slow, noise = 10 * x[:, 0].sin(), 0.1 * normal(2000, seed=1)
    errors = TargetSpectrum(x, slow + noise).compare(slow)["grid_error"][5:]
    assert errors.isfinite().sum() > 10
    assert errors[errors.isfinite()].min() > 0.95


def test_a_noisy_series_has_no_peaks_but_its_cycles():
    waves = [torch.sin(2 * math.pi * (torch.arange(48) + 50 * normal(200, 1)) / period) for period in (48, 12, 4)]
    spectrum = TargetSpectrum(normal(200), sum(waves) + 0.2 * normal(200, 48, seed=1))
    assert (2 * math.pi / spectrum.frequencies).tolist() == pytest.approx([48, 12, 4])
