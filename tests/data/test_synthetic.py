import math

import pytest
import torch

from lfp_lightning.data import SyntheticData


def test_the_default_is_sin_x_plus_sin_5x_at_the_midpoints_of_48_cells():
    data = SyntheticData()
    x, y = data.points()
    torch.testing.assert_close(x[:, 0], torch.linspace(-math.pi, math.pi, 97)[1::2])
    torch.testing.assert_close(y, torch.sin(x) + torch.sin(5 * x))
    assert (data.frequencies, data.input_shape, data.out_features, data.task) == ((1, 5), (1,), 1, "regression")
    assert torch.cdist(x.double(), data.points("val")[0].double()).min() > 1e-4
    assert len(data.train_dataloader()) == 100


def test_vector_frequencies_set_the_dimension():
    data = SyntheticData(frequencies=[[1, 0], [3, 4]], amplitudes=[2, 0.5], n_train=30)
    x, y = data.points()
    assert x.shape == (30, 2)
    torch.testing.assert_close(y[:, 0], 2 * x[:, 0].sin() + 0.5 * (3 * x[:, 0] + 4 * x[:, 1]).sin())


def test_a_function_sets_the_outputs_and_the_task():
    pair = SyntheticData(lambda x: torch.cat([x, x**2], 1))
    labels = SyntheticData(lambda x: x.sum(1) > 0, in_features=3)
    assert (pair.task, pair.out_features, pair.frequencies) == ("regression", 2, None)
    assert (labels.task, labels.out_features, labels.points()[1].dtype) == ("classification", 2, torch.long)


def test_noise_reaches_only_the_training_targets_and_follows_the_seed():
    clean, noisy = SyntheticData(n_train=4000), SyntheticData(n_train=4000, noise=0.3)
    assert (noisy.points()[1] - clean.points()[1]).std() == pytest.approx(0.3, rel=0.05)
    assert torch.equal(noisy.points("test")[1], clean.points("test")[1])
    assert not torch.equal(noisy.points()[1], SyntheticData(n_train=4000, noise=0.3, seed=1).points()[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cosines"}, "'sines', 'xor' or a function"),
        ({"in_features": 2}, "one entry per input"),
        ({"frequencies": []}, "at least one frequency"),
        ({"amplitudes": [1.0]}, "1 amplitudes for 2 frequencies"),
        ({"target": "xor", "n_train": 10, "sampling": "grid"}, "n_train=9"),
        ({"target": torch.log}, "not finite at x"),
        ({"target": torch.sum}, r"must return \(48,\)"),
        ({"bounds": (1, 1)}, "low < high"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        SyntheticData(**options)
