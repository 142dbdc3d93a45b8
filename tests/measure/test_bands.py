import itertools
import math

import numpy as np
import pytest
import torch

from lfp_lightning.core.errors import UsageError
from lfp_lightning.measure import Bands


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def uniform(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).uniform(-1, 1, shape))


def grid(*sizes):
    sides = [(torch.arange(size).double() + 0.5) * 2 / size - 1 for size in sizes]
    return torch.stack(torch.meshgrid(*sides, indexing="ij"), -1).flatten(0, -2)


def band_of(bands, frequency):
    return int(torch.bucketize(torch.tensor(frequency).double(), bands.edges)) - 1


def dense_energy(field, spacing, edges):
    """Band energies of one field by explicit sums, after the weighted-median tilt."""
    index = np.indices(field.shape).reshape(field.ndim, -1).T
    sizes = np.array(field.shape)
    cycles = (index + sizes // 2) % sizes - sizes // 2
    waves = np.exp(-2j * np.pi * (cycles / sizes) @ index.T) / len(index)
    coefficients = waves @ field.flatten()
    for side in range(field.ndim):
        ramp = waves @ index[:, side]
        along = (cycles[:, side] > 0) & (np.abs(cycles).sum(1) == cycles[:, side]) & (cycles[:, side] <= 24)
        slopes, weights = (coefficients[along] / ramp[along]).real, cycles[along, side] ** -0.75
        median = min(slopes, key=lambda slope: weights @ np.abs(slopes - slope))
        no_worse = sorted([0, 2 * np.polyfit(index[:, side], field.flatten(), 1)[0]])
        coefficients = coefficients - ramp * np.clip(median, *no_worse)
    frequency = np.linalg.norm(2 * np.pi * cycles / (sizes * spacing), axis=1)
    assert frequency.max() < edges[-1] and np.sort(frequency)[1] >= edges[0]
    return np.histogram(frequency, edges.numpy(), weights=np.abs(coefficients) ** 2)[0]


def smooth(*shape, axes, seed=0):
    values = normal(*shape, seed=seed)
    for axis in axes:
        values = values + values.roll(1, axis) + values.roll(2, axis)
    return values


LAYOUTS = [
    ((40, 24), (1,)),
    ((40, 24, 1), (1,)),
    ((20, 24, 7), (1,)),
    ((20, 7, 24), (2,)),
    ((10, 12, 30), (1,)),
    ((6, 12, 16), (1, 2)),
    ((4, 3, 12, 16), (2, 3)),
    ((4, 12, 16, 3), (1, 2)),
    ((3, 8, 9, 10), (1, 2, 3)),
    ((2, 2, 8, 9, 10), (2, 3, 4)),
    ((2, 8, 9, 10, 2), (1, 2, 3)),
]


@pytest.mark.parametrize(("shape", "axes"), LAYOUTS)
def test_output_axes_match_a_dense_reference(shape, axes):
    target, residual = smooth(*shape, axes=axes), normal(*shape, seed=1)
    bands = Bands(None, target)
    assert bands.axes == axes

    def energy(values):
        fields = values.movedim(axes, tuple(range(-len(axes), 0))).flatten(0, -len(axes) - 1)
        return sum(dense_energy(field.numpy(), 1.0, bands.edges) for field in fields)

    np.testing.assert_allclose(bands.errors(residual), np.sqrt(energy(residual) / energy(target)), rtol=1e-8)


@pytest.mark.parametrize("sizes", [(50,), (12, 17), (6, 7, 8)])
def test_a_shuffled_grid_matches_a_dense_reference(sizes):
    target, residual = normal(*sizes), normal(*sizes, seed=1)
    order = normal(target.numel(), seed=2).argsort()
    bands = Bands(grid(*sizes)[order].float(), target.flatten()[order])
    energies = [dense_energy(field.numpy(), 2 / np.array(sizes), bands.edges) for field in (residual, target)]
    np.testing.assert_allclose(bands.errors(residual.flatten()[order]), np.sqrt(energies[0] / energies[1]), rtol=1e-8)


def test_each_period_of_a_series_has_its_own_error():
    time = torch.arange(48) + 100 * uniform(64, 1)
    waves = [torch.sin(2 * math.pi * time / period) for period in (48, 12, 4)]
    bands = Bands(normal(64, 96), 5 + sum(waves))
    errors = bands.errors(0.6 * waves[0] + 0.91 * waves[1] + 1.04 * waves[2])
    assert errors[bands.present].tolist() == pytest.approx([0.6, 0.91, 1.04])


def test_unrelated_outputs_are_no_series():
    for seed in range(20):
        x = uniform(200, 2, seed=seed)
        assert Bands(x, torch.sin(x @ normal(2, 3 + seed, seed=seed + 50))).axes == ()
    assert Bands(x, torch.eye(10)[torch.arange(200) % 10]).axes == ()


POINTS = {
    "grid": (grid(256), 1e-9),
    "rounded": (grid(240).round(decimals=3), 0.01),
    "holes": (grid(256)[uniform(256) > -0.6], 0.02),
    "gap": (grid(256)[(grid(256)[:, 0] - 0.3).abs() > 0.05], 0.08),
    "scattered": (uniform(400, 1), 0.06),
    "plane": (uniform(1500, 2), 0.03),
    "pixels": (grid(64, 64)[uniform(4096) > 0.6], 0.03),
    "volume": (uniform(4000, 3), 0.05),
}


@pytest.mark.parametrize("name", POINTS)
def test_two_waves_and_a_tilt_are_told_apart(name):
    x, tolerance = POINTS[name]
    slow, fast = torch.sin(math.pi * x[:, 0]), torch.cos(4 * math.pi * x[:, -1])
    bands = Bands(x, 20 + slow + fast)
    both = [band_of(bands, math.pi), band_of(bands, 4 * math.pi)]
    errors = bands.errors(torch.stack([0.1 * slow + 0.8 * fast, slow + 3 * x[:, 0], 2 - x.sum(1)]))
    np.testing.assert_allclose(errors[:, both], [[0.1, 0.8], [1, 0], [0, 0]], atol=tolerance)
    assert bands.shares[both].tolist() == pytest.approx([0.5, 0.5], abs=0.1)
    assert bands.trend_error(2 - x.sum(1)).item() == pytest.approx(bands.total_error(2 - x.sum(1)).item(), rel=1e-4)


@pytest.mark.parametrize("cycles", [9.5, 14.5, 30.5])
def test_a_fast_wave_whose_ends_differ_is_no_tilt(cycles):
    x = grid(256)[:, 0]
    slow, fast = torch.sin(math.pi * x), torch.sin(cycles * math.pi * x)
    bands = Bands(x, slow + fast)
    assert bands.errors(fast)[0] < 0.1 and bands.trend_error(fast) < 0.1


def test_edges_do_not_depend_on_the_sample():
    pixels = grid(64, 64)
    for samples in (
        [uniform(size, 1, seed=size) for size in (50, 300, 2000)],
        [uniform(size, 2, seed=size) for size in (100, 2000)],
        [pixels, pixels[uniform(4096) > 0.8], pixels[uniform(4096) <= 0.8]],
        [normal(size, 30, seed=size) for size in (200, 500)],
    ):
        first, *others = (Bands(x, x[:, 0].sin()).edges for x in samples)
        assert all(torch.equal(first, edges) for edges in others)
        assert ((first[1:] / first[:-1] - 2.5).abs() <= 0.5 + 1e-9).all()


def test_like_shares_the_edges_with_points_elsewhere():
    x = grid(200)
    train = Bands(x[:180], x[:180].sin())
    assert torch.equal(Bands(x[180:], x[180:].sin(), like=train).edges, train.edges)


def test_boolean_bands_are_walsh_degrees():
    x = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=10)))
    low, high = x[:, 0], x[:, :7].prod(1)
    for rows, tolerance in ((torch.arange(1024), 1e-9), (normal(1024).argsort()[:600], 0.08)):
        bands = Bands(x[rows], (low + high)[rows])
        assert bands.present.nonzero().flatten().tolist() == [0, 6]
        assert bands.errors((0.5 * low + high)[rows])[[0, 6]].tolist() == pytest.approx([0.5, 1], abs=tolerance)


def test_many_dimensions_match_dense_gaussian_averages():
    x, y, residual = normal(150, 8), normal(150, seed=1), normal(150, seed=2)
    bands = Bands(x, y)
    weights = np.exp(-(torch.cdist(x, x).numpy() ** 2) * float(bands.edges[1]) ** 2 / (4 * math.log(2)))
    low = [np.linalg.norm(weights @ (v - v.mean()).numpy() / weights.sum(1)) for v in (residual, y)]
    assert bands.method == "filter"
    assert bands.errors(residual)[0].item() == pytest.approx(low[0] / low[1])


def test_outputs_of_different_scales_count_alike():
    x = grid(64)
    target = torch.cat([1000 * torch.sin(math.pi * x), torch.cos(math.pi * x)], 1)
    bands, residual = Bands(x, target), target * torch.tensor([0, 1])
    assert bands.errors(residual)[0].item() == pytest.approx(0.5**0.5)
    assert bands.errors(residual, per_output=True)[:, 0].tolist() == pytest.approx([0, 1])
    assert bands.total_error(residual, per_output=True).tolist() == pytest.approx([0, 1])


def test_masked_elements_are_not_read():
    time = torch.arange(96) + 100 * uniform(64, 1)
    slow, fast = torch.sin(2 * math.pi * time / 32), torch.sin(2 * math.pi * time / 4)
    for mask in (torch.arange(96) < 80 + 16 * uniform(64, 1), uniform(64, 96) > -0.7):
        bands = Bands(None, (slow + fast).where(mask, torch.nan), mask, axes=1)
        errors = bands.errors((0.3 * slow + fast).where(mask, torch.inf))
        assert errors[[band_of(bands, 2 * math.pi / p) for p in (32, 4)]].tolist() == pytest.approx([0.3, 1], abs=0.04)
    x, rows = grid(64), uniform(64, 1) > -0.5
    masked, dropped = Bands(x, x.exp(), rows), Bands(x[rows[:, 0]], x.exp()[rows[:, 0]])
    torch.testing.assert_close(masked.errors(x**2), dropped.errors((x**2)[rows[:, 0]]), equal_nan=True)


def test_an_image_passed_as_one_sample_is_read_along_its_coordinates():
    x, y = grid(16, 16), normal(256, 3)
    torch.testing.assert_close(Bands(x[None], y[None]).errors(y[None] ** 2), Bands(x, y).errors(y**2))


def test_a_diverged_residual_spoils_no_other():
    x = uniform(100, 1)
    bands = Bands(x, torch.sin(math.pi * x))
    errors = bands.errors(torch.stack([x / 0, torch.sin(math.pi * x)]))[:, 0]
    assert errors[0].isnan() and errors[1].item() == pytest.approx(1)


def test_two_points_have_a_size_and_no_bands():
    bands = Bands(torch.tensor([[0.0], [1.0]]), torch.tensor([1.0, 3.0]))
    assert bands.errors(torch.ones(5, 2)).shape == (5, 0)
    assert bands.total_error(torch.ones(2)).item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, normal(9, 8), None, 0), "counts the samples"),
        ((None, normal(9, 8), None, (1, -1)), "different axes"),
        ((normal(8), normal(9)), "one target for each"),
        ((None, normal(9, 8), torch.ones(3)), "broadcast"),
        ((None, normal(9, 8), torch.zeros(8)), "keeps no element"),
        ((None, normal(9, 8) / 0), "mask="),
        ((normal(9) / 0, normal(9)), "inputs hold NaN"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        Bands(*arguments)
