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
        np.linalg.norm(part @ (output - y)) / np.linalg.norm(part @ y) for part in (average, np.eye(40) - average)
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
