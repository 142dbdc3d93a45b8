import copy
import math

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from lfp_lightning.data import ParityData, SyntheticData
from lfp_lightning.models import MLP
from tests.runs.helpers import quiet_trainer


def three_bands(x):
    return (x[:, 0] > -1).long() + (x[:, 0] > 1).long()


@pytest.mark.parametrize("shape", [(2, 1), (2,)])
def test_regression_loss_is_half_the_mean_square_however_the_targets_are_shaped(shape):
    assert MLP(1).loss(torch.tensor([[1.0], [2.0]]), torch.tensor([0.0, 5.0]).reshape(shape)) == (1 + 9) / 4


def test_regression_loss_sums_over_outputs():
    assert MLP(1, out_features=3).loss(torch.ones(5, 3), torch.zeros(5, 3)) == 1.5


@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (4, 4)])
def test_a_classifier_that_knows_nothing_loses_the_log_of_its_classes(outputs, classes):
    model = MLP(1, out_features=outputs, task="classification")
    assert model.loss(torch.zeros(2, outputs), torch.tensor([0, 1])) == pytest.approx(math.log(classes))


def test_targets_of_another_width_are_refused_and_not_broadcast():
    with pytest.raises(ValueError, match="Set out_features"):
        MLP(1).loss(torch.zeros(4, 1), torch.zeros(4, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ranking"}, "task must be"),
        ({"optimizer": "lbfgs"}, "optimizer must be"),
        ({"momentum": 0.9}, "optimizer='sgd'"),
        ({"lr": -1.0}, "negative"),
        ({"out_features": 0}, "at least 1"),
        ({"hidden": [4, 0]}, "at least 1"),
        ({"activation": "swish"}, "one of relu"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MLP(1, **options)


def test_training_is_plain_gradient_descent_on_the_papers_loss():
    torch.manual_seed(0)
    model, data = MLP(1, hidden=[8], optimizer="sgd", lr=0.05, momentum=0.5), SyntheticData(repeats=7)
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.5)
    x, y = data.points()
    for _ in range(14):
        optimizer.zero_grad()
        (torch.nn.functional.mse_loss(reference(x), y) / 2).backward()
        optimizer.step()
    quiet_trainer(max_epochs=2).fit(model, data)
    torch.testing.assert_close(parameters_to_vector(model.parameters()), parameters_to_vector(reference.parameters()))


def test_accuracy_is_logged_for_signs_and_not_for_continuous_targets():
    model, data, trainer = MLP(5, hidden=[4]), ParityData(5, n_train=9), quiet_trainer()
    x, y = data.points("test")
    (metrics,) = trainer.test(model, data, verbose=False)
    assert metrics["test/accuracy"] == pytest.approx((model(x).sign() == y).float().mean().item())
    assert list(trainer.test(MLP(1), SyntheticData(), verbose=False)[0]) == ["test/loss"]


@pytest.mark.parametrize("n_test", [257, 2])
def test_metrics_on_three_ranks_count_each_point_once(n_test):
    torch.manual_seed(0)
    data = SyntheticData(three_bands, n_test=n_test)
    model = MLP(1, hidden=[4], out_features=3, task="classification")
    x, y = data.points("test")
    (metrics,) = quiet_trainer(devices=3).test(model, data, verbose=False)
    assert metrics["test/loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item(), rel=1e-5)
    assert metrics["test/accuracy"] == pytest.approx((model(x).argmax(1) == y).float().mean().item())


@pytest.mark.parametrize("batch_size", [None, 4])
def test_the_trajectory_is_the_same_on_one_two_and_three_ranks(batch_size):
    def trained(devices):
        torch.manual_seed(0)
        model = MLP(1, hidden=[8], optimizer="sgd", lr=0.05)
        trainer = quiet_trainer(devices=devices, max_epochs=2, precision="64-true")
        trainer.fit(model.double(), SyntheticData(n_train=11, batch_size=batch_size, repeats=3))
        return parameters_to_vector(model.parameters()), trainer.callback_metrics["train/loss"].item()

    weights, loss = trained(1)
    for devices in (2, 3):
        other_weights, other_loss = trained(devices)
        torch.testing.assert_close(other_weights, weights, rtol=1e-12, atol=1e-12)
        assert other_loss == pytest.approx(loss, rel=1e-5)


def test_a_checkpoint_loads_under_weights_only_with_every_option():
    model = MLP(1, hidden=[3, 2], activation="tanh", out_features=3, task="classification", optimizer="adamw", lr=0.1)
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(model, SyntheticData(three_bands))
    trainer.save_checkpoint("model.ckpt")
    loaded = MLP.load_from_checkpoint("model.ckpt")
    x = torch.randn(4, 1)
    assert torch.equal(loaded(x), model(x))
    assert isinstance(loaded.configure_optimizers(), torch.optim.AdamW)
    assert (loaded.lr, loaded.task) == (0.1, "classification")
