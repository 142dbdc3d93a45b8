"""Both predictions against independent references."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, jacrev
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import LFPPrediction
from lfp_lightning.data import SyntheticData
from lfp_lightning.models import TwoLayerNet
from lfp_lightning.testing.subject import Subject, subject_data
from tests.callbacks.harness import assert_same_weights, column, fit, largest, loader, make_trainer, seed, steps_of

X, Y = (tensor.double() for tensor in subject_data().tensors)


def follow(module, options=None, **settings):
    prediction = LFPPrediction(strict=True, **(options or {}))
    return prediction, fit([prediction], module, **({"precision": "64-true", "max_epochs": 4} | settings))


class Linear(Subject):
    """Linear in its parameters, and so exactly its own twin."""

    def __init__(self, optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.05)):
        super().__init__()
        self.net, self.make_optimizer = nn.Sequential(nn.Dropout(0.3), nn.Linear(2, 1)), optimizer

    def configure_optimizers(self):
        return self.make_optimizer(self)


def groups(model):
    weight, bias = model.parameters()
    return torch.optim.AdamW([{"params": [weight], "weight_decay": 0.3}, {"params": [bias], "lr": 0.2}], lr=0.05)


def one_cycle(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=13)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class OwnLoss(Linear):
    """Robust, penalised, annealed by a hook, and skipping some batches."""

    def on_train_epoch_start(self):
        self.penalty = 0.1 * self.current_epoch

    def training_step(self, batch, batch_idx):
        if batch_idx == 1:
            return None
        return F.huber_loss(self(batch[0]), batch[1], delta=0.2) + self.penalty * self.net[1].weight.square().sum()


class Thawing(Linear):
    def __init__(self):
        super().__init__(lambda model: torch.optim.Adam([model.net[1].weight], lr=0.05))
        self.net[1].bias.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            self.trainer.optimizers[0].add_param_group({"params": [self.net[1].bias.requires_grad_()], "lr": 0.3})


class WarmUpAndGradientHook(Linear):
    def on_before_optimizer_step(self, optimizer):
        self.net[1].bias.grad *= -0.5

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)
        optimizer.step(closure)


class Sampling(Linear):
    def forward(self, x):
        return self.net(x + torch.randn_like(x))


LINEAR_RUNS = {
    "noise in eval mode too": (Sampling, {}),
    "Adam": (Linear, {}),
    "AdamW with groups": (partial(Linear, groups), {}),
    "Nesterov with a schedule": (partial(Linear, one_cycle), {}),
    "accumulation, clipped by norm": (
        partial(Linear, one_cycle),
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3},
    ),
    "clipped by value": (Linear, {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}),
    "its own loss": (OwnLoss, {}),
    "frozen, then thawed": (Thawing, {}),
    "hooks": (WarmUpAndGradientHook, {}),
}


@pytest.mark.parametrize(("module", "settings"), LINEAR_RUNS.values(), ids=LINEAR_RUNS)
def test_twin_of_a_linear_model_differs_by_rounding(module, settings):
    prediction, _ = follow(module, **settings)
    assert (prediction.history[-1]["fit"] - prediction.history[0]["fit"]).abs().max() > 0.05
    assert largest(column(prediction, "gap")) < 1e-12
    assert largest(column(prediction, "kernel_drift")[:3]) < 1e-12


def test_twin_keeps_step_through_a_second_fit():
    prediction, model = follow(Linear)
    model.trainer.fit_loop.max_epochs = 6
    model.trainer.fit(model, loader())
    assert (len(prediction.history), largest(column(prediction, "gap"))) == (7, pytest.approx(0, abs=1e-12))


class Narrow(pl.LightningModule):
    """Its training step goes around `forward`."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Chained(Narrow):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net[2](self.net[0](batch[0]).tanh()), batch[1])


def jacobian(model, x):
    parts = jacrev(lambda weights: functional_call(model, weights, (x,))[:, 0])(dict(model.named_parameters()))
    return torch.cat([part.flatten(1) for part in parts.values()], dim=1).detach()


@pytest.mark.parametrize(
    ("module", "options"), [(Narrow, {}), (Chained, {}), (Narrow, {"network": "net"}), (Narrow, {"loss": F.mse_loss})]
)
def test_twin_gap_and_drift_match_a_dense_jacobian(module, options):
    x, y = X[:16], Y[:16, 0]
    prediction, model = follow(
        module, options, train=partial(DataLoader, TensorDataset(x, y[:, None]), 16), max_epochs=20
    )
    seed()
    initial = module().double()
    start, output = jacobian(initial, x), initial(x)[:, 0].detach()
    for _ in range(20):
        output = output - 0.1 * 2 / 16 * start @ (start.T @ (output - y))
    torch.testing.assert_close(prediction.predict(x)[:, 0], output)
    gap = (model(x)[:, 0] - output).norm() / (y - y.mean()).norm()
    end = jacobian(model, x)
    drift = (end @ end.T - start @ start.T).norm() / (start @ start.T).norm()
    assert gap > 0.01
    assert (prediction.history[-1]["gap"], prediction.history[-1]["kernel_drift"]) == pytest.approx(
        (gap.item(), drift.item())
    )
    assert "no closed-form kernel" in prediction.context["reason"]


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.utils.parametrizations.weight_norm])
def test_gap_of_a_batchnorm_network_is_second_order_in_the_learning_rate(wrap):
    class Slow(Subject):
        def __init__(self, lr):
            super().__init__()
            self.lr, self.net[4] = lr, wrap(self.net[4])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    large, small = (follow(partial(Slow, lr))[0].history[-1]["gap"] for lr in (1e-4, 1e-5))
    assert large / small == pytest.approx(100, rel=0.05)


def test_a_classifiers_gap_is_on_probabilities_of_held_out_points():
    class Classifier(Narrow):
        def __init__(self):
            super().__init__()
            self.net[2] = nn.Linear(4, 3)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

        validation_step = training_step

    labels = (Y[:, 0] > -0.3).long() + (Y[:, 0] > 0.3)
    train, val = (partial(DataLoader, TensorDataset(X[rows], labels[rows]), 8) for rows in (slice(30), slice(30, 47)))
    prediction, model = follow(Classifier, train=train, val=val)
    target = F.one_hot(labels[30:]).double()
    gap = (model(X[30:]).softmax(1) - prediction.predict(X[30:]).softmax(1)).norm() / (target - target.mean(0)).norm()
    assert prediction.history[-1]["gap"] == pytest.approx(gap.item())


class Manual(Narrow):
    automatic_optimization = False


class WithLBFGS(Narrow):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class SideLoss(Narrow):
    def training_step(self, batch, batch_idx):
        hidden = self.net[0](batch[0])
        return F.mse_loss(self.net[2](hidden.tanh()), batch[1]) + hidden.square().mean()


class Clamped(Narrow):
    def on_train_batch_end(self, *_):
        self.net[0].weight.data.clamp_(-0.1, 0.1)


class ClampedInStep(Narrow):
    def training_step(self, batch, batch_idx):
        self.net[0].weight.data.clamp_(-0.1, 0.1)
        return super().training_step(batch, batch_idx)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * gradient * context.saved_tensors[0] ** 2


class OwnBackward(Narrow):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net[2](Cube.apply(self.net[0](batch[0]))), batch[1])


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (Manual, {}, "manual optimisation"),
        (WithLBFGS, {}, "L-BFGS"),
        (SideLoss, {}, "in more places than its last output"),
        (OwnBackward, {}, "no forward-mode derivative"),
        (Clamped, {}, "changes the weights between steps"),
        (ClampedInStep, {}, "writes into weights"),
        (Narrow, {"forward": lambda model, x: x[:, :1] * model.net[2].bias}, "false zero"),
    ],
)
def test_what_cannot_be_followed_stands_down_with_its_cause(module, options, cause):
    prediction = LFPPrediction(**options)
    with pytest.warns(RuntimeWarning, match=f"stands down.*{cause}"):
        assert_same_weights(fit([prediction], module), fit([], module))
    assert steps_of(prediction) in ([], [0]) and len(prediction.failures) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": ""}, "never calls 'forward'"),
        ({"network": "nothing"}, r"such as \['net'\]"),
        ({"method": "lfp"}, "no closed-form kernel"),
    ],
)
def test_a_wrong_argument_is_refused_before_training(options, message):
    trainer = make_trainer([LFPPrediction(**options)])
    with pytest.raises(ValueError, match=message):
        trainer.fit(Narrow(), loader())
    assert trainer.global_step == 0


def test_a_gradient_changed_behind_the_twins_back_ends_the_prediction():
    class Meddler(pl.Callback):
        def on_after_backward(self, trainer, pl_module):
            pl_module.net[0].weight.grad.neg_()

    prediction = LFPPrediction()
    with pytest.warns(RuntimeWarning, match="first gradient differs"):
        fit([prediction, Meddler()], Narrow)
    assert steps_of(prediction) == [0]


def test_a_diverged_twin_is_said_to_be_so():
    class Saturating(Narrow):
        def __init__(self):
            super().__init__()
            self.net.append(nn.Tanh())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e4)

    with pytest.warns(UserWarning, match="diverged"):
        prediction, _ = follow(Saturating, precision="32-true", max_epochs=6)
    assert torch.tensor(prediction.history[-1]["gap"]).isnan()


class Wide(TwoLayerNet):
    def __init__(self, lr=2e-3, width=4096, **options):
        super().__init__(2, width, bias_range=2.0, lr=lr, **options)


class WideWithScheduleAndMSE(Wide):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.8, dampening=0.2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def small_inputs():
    x = X.float() / 4
    # The first input appears twice, with two labels.
    return DataLoader(TensorDataset(torch.cat([x, x[:1]]), torch.cat([Y, Y[:1] + 1]).float()), 10, shuffle=True)


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (partial(Wide, lr=1e-4, momentum=0.8, nesterov=True), {}),
        (partial(Wide, lr=1e-4, antisymmetric=False, a_scale=10.0), {"accumulate_grad_batches": 2}),
        (WideWithScheduleAndMSE, {}),
    ],
)
def test_closed_form_follows_real_training_on_mini_batches(module, settings):
    # At width 4,096 the gap is near the limit, and which side it falls on depends on the neurons that torch draws.
    prediction, _ = follow(partial(module, width=16384), train=small_inputs, precision="32-true", **settings)
    first, last = prediction.history[0], prediction.history[-1]
    assert set(column(prediction, "method")) == {"lfp"}
    # Finite width leaves a gap. A wrong rate, momentum or batch would leave one like the movement itself.
    assert (last["fit"] - last["fit_prediction"]).norm() < 0.02 * (last["fit"] - first["fit"]).norm()


def test_closed_form_never_looks_at_the_trained_network():
    class Shove(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.a.data *= 3

    predictions = [LFPPrediction(), LFPPrediction()]
    for callbacks in ([predictions[0]], [predictions[1], Shove()]):
        seed()
        make_trainer(callbacks).fit(TwoLayerNet(width=256), SyntheticData(repeats=5))
    assert torch.equal(*(prediction.predict(X[:, :1] / 2) for prediction in predictions))
    assert predictions[1].history[-1]["gap"] > predictions[0].history[-1]["gap"]


def test_rotation_matters_where_the_weights_turn():
    both = [LFPPrediction(rotation=rotation) for rotation in (True, False)]
    seed()
    model = TwoLayerNet(2, 8192, a_scale=1.0, w_scale=1.0, bias_range=2.0, momentum=0.8)
    make_trainer(both, max_epochs=1).fit(model, SyntheticData("xor", repeats=40))
    assert both[0].history[-1]["gap"] < 0.3 * both[1].history[-1]["gap"]


class Penalised(Wide):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 1e-6 * self.a.square().sum()


class Summed(Wide):
    def training_step(self, batch, batch_idx):
        return 1e-2 * F.mse_loss(self(batch[0]), batch[1], reduction="sum")


class Jittered(Wide):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 1e-3 * self.trainer.training, batch[1]


@pytest.mark.parametrize(
    ("module", "settings", "reason"),
    [
        (partial(Wide, optimizer="adam"), {}, "needs SGD"),
        (partial(Wide, weight_decay=0.1), {}, "weight decay"),
        (Wide, {"gradient_clip_val": 1.0}, "clipping"),
        (Wide, {"train": loader}, "bias_range"),
        (Penalised, {}, "squared error alone"),
        (Summed, {}, "squared error alone"),
        (Jittered, {}, "augmentation"),
    ],
)
def test_auto_takes_the_twin_outside_the_closed_forms_assumptions(module, settings, reason):
    prediction, _ = follow(module, **({"train": small_inputs, "max_steps": 1} | settings))
    assert prediction.history[-1]["method"] == "linearized"
    assert reason in prediction.context["reason"]


@pytest.mark.parametrize("method", ["lfp", "linearized"])
def test_no_step_between_readings_fetches_a_value_to_the_host(method):
    """On a GPU each of these operations would make the host wait."""
    waits = {"_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select"}
    seen = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    class Watched(LFPPrediction):
        def before_batch(self, model, *arguments):
            with Spy() if model.global_step > 1 else nullcontext():
                super().before_batch(model, *arguments)

        def before_step(self, model, optimizer):
            with Spy() if model.global_step > 1 else nullcontext():
                super().before_step(model, optimizer)

        def after_step(self, model, optimizer):
            with Spy() if model.global_step > 1 else nullcontext():
                super().after_step(model, optimizer)

    fit([Watched(method=method, strict=True)], partial(Wide, lr=1e-4, momentum=0.5), small_inputs, max_epochs=1)
    assert "mm" in seen and not seen & waits


def test_reading_and_predicting_with_no_training():
    model = Narrow()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="step 0"):
        assert LFPPrediction().read(model, (X, Y))["gap"] == 0
    torch.testing.assert_close(model.state_dict(), before)
    with pytest.raises(ValueError, match="before training"):
        LFPPrediction().predict(X)
