import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from lfp_lightning.measure import GaussianFilter


@pytest.mark.parametrize("seed", range(3))
def test_errors_match_the_dense_definition(seed):
    x, y, output = (np.random.default_rng([seed, i]).normal(size=(40, size)) for i, size in enumerate((3, 2, 2)))
    average = np.exp(-cdist(x, x, "sqeuclidean") / (2 * 0.7))
    average /= average.sum(1, keepdims=True)
    expected = [
        np.linalg.norm(part @ (output - y)) / np.linalg.norm(part @ (y - y.mean(0)))
        for part in (average, np.eye(40) - average)
    ]
    gaussian = GaussianFilter(torch.tensor(x + 1e4), torch.tensor(y), variance=0.7)
    assert gaussian.errors(torch.tensor(output)) == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_default_width_parts_a_slow_wave_from_a_fast_one_in_any_unit(scale):
    x = torch.linspace(-math.pi, math.pi, 200)
    low, high = GaussianFilter(scale * x, x.sin() + (5 * x).sin()).errors(x.sin())
    assert high > 0.9
    assert low < high / 3


def test_default_width_still_averages_in_high_dimension():
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(200, 500, generator=generator), torch.randn(200, generator=generator)
    assert GaussianFilter(x).norms(noise)[1] > 0.4 * noise.norm()


def test_the_targets_mean_does_not_flatter_a_constant():
    x = torch.linspace(-math.pi, math.pi, 200)
    assert GaussianFilter(x, 20 + x.sin() + (5 * x).sin()).errors(torch.full_like(x, 20)) == pytest.approx((1, 1))


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_are_averaged_over_their_pixels(channels_last):
    y, output = (np.random.default_rng(seed).normal(size=(5, 3, 10, 12)) for seed in range(2))
    pixels = np.indices((10, 12)).reshape(2, -1).T
    average = np.exp(-cdist(pixels, pixels, "sqeuclidean") / (2 * 2.5))
    average /= average.sum(1, keepdims=True)
    residual, centred = ((v).reshape(15, 120).T for v in (output - y, y - y.mean((0, 2, 3), keepdims=True)))
    expected = [
        np.linalg.norm(part @ residual) / np.linalg.norm(part @ centred) for part in (average, np.eye(120) - average)
    ]
    y, output = (torch.tensor(v).movedim(1, -1 if channels_last else 1) for v in (y, output))
    assert GaussianFilter(torch.zeros(5), y, variance=2.5).errors(output) == pytest.approx(expected)


def test_dropping_a_series_detail_differs_from_dropping_its_shape():
    time = torch.arange(48.0) + 7.3 * torch.arange(32.0)[:, None]
    shape, detail = torch.sin(2 * math.pi * time / 48), torch.sin(2 * math.pi * time / 4)
    gaussian = GaussianFilter(time, shape + detail)
    assert gaussian.errors(shape) == pytest.approx((0, 1), abs=0.15)
    assert gaussian.errors(detail) == pytest.approx((1, 0), abs=0.2)
