"""What is found in a training step, against the pair that each step is known to compare."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

import lfp_lightning
from lfp_lightning.core.calling import call_model
from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.observation import Observation

GENERATOR = torch.Generator().manual_seed(0)
X, Y = (torch.randn(12, size, generator=GENERATOR) for size in (2, 3))
LABELS, BITS = Y.argmax(1), (Y > 0).float()
SOME = torch.arange(12) % 3 > 0
HOLES = Y.where(SOME[:, None], torch.nan)


class Stepping(pl.LightningModule):
    def __init__(self, step):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.step = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3)), step

    def training_step(self, batch, batch_idx):
        return self.step(self.net, batch)


def observed(step, batch=X):
    model = Stepping(step)
    with torch.no_grad(), untouched(model):
        observation = Observation(model, [batch])
        return model.net, observation, observation.terms(model)


def pinball(error):
    return torch.maximum(0.9 * error, -0.1 * error).mean()


def penalty(net):
    return sum(weight.square().sum() + (weight - weight.detach().round()).abs().sum() for weight in net.parameters())


REGRESSIONS = {
    "torch's loss": lambda net, x: F.mse_loss(net(x), Y),
    "by keyword, reversed": lambda net, x: F.huber_loss(input=Y, target=net(x)),
    "squares by hand": lambda net, x: ((Y - net(x)) ** 2).mean(),
    "a product": lambda net, x: ((error := net(x) - Y) * error).sum(),
    "a sum with the negated target": lambda net, x: (net(x) + -Y).abs().mean(),
    "flattened": lambda net, x: F.l1_loss(net(x).flatten(), Y.flatten()),
    "relative norms": lambda net, x: ((net(x) - Y).norm(dim=1) / Y.norm(dim=1)).square().mean(),
    "weighted": lambda net, x: ((net(x) - Y) * (1 + X[:, :1].abs())).square().mean(),
    "a residual against zeros": lambda net, x: F.mse_loss(net(x) - Y, torch.zeros_like(Y)),
    "pinball": lambda net, x: pinball(Y - net(x)),
    "log-cosh": lambda net, x: (net(x) - Y).cosh().log().mean(),
    "with penalties on the weights": lambda net, x: F.mse_loss(net(x), Y) + penalty(net),
    "with a constant for each row": lambda net, x: ((net(x) - Y).square().sum(1) + torch.ones(12)).mean(),
    "in a dict": lambda net, x: {"loss": F.mse_loss(net(x), Y)},
}


@pytest.mark.parametrize("step", REGRESSIONS.values(), ids=REGRESSIONS)
def test_a_regression_however_it_is_spelled(step):
    net, _, (term,) = observed(step)
    torch.testing.assert_close((term.prediction, term.target, term.inputs), (net(X), Y, X))
    assert (term.mask, term.task) == (None, "regression")


def test_scaled_inputs_and_targets_and_a_skip():
    net, observation, (term,) = observed(lambda net, x: F.mse_loss(x[:, :1] + net(x / 4), (Y - 1) / 2))
    torch.testing.assert_close((term.prediction, term.target), (X[:, :1] + net(X / 4), (Y - 1) / 2))
    assert torch.equal(observation.call.x, X / 4)


MASKED = {
    "multiplied": lambda net, x: ((net(x) - Y).square() * SOME[:, None]).sum(),
    "selected before": lambda net, x: F.mse_loss(net(x)[SOME], Y[SOME]),
    "selected after": lambda net, x: F.mse_loss(net(x), Y, reduction="none")[SOME].mean(),
    "missing values": lambda net, x: (net(x) - HOLES).nan_to_num().square().mean(),
}


@pytest.mark.parametrize("step", MASKED.values(), ids=MASKED)
def test_rows_that_do_not_count_are_left_out(step):
    net, _, (term,) = observed(step)
    torch.testing.assert_close((term.prediction, term.target, term.inputs), (net(X)[SOME], Y[SOME], X[SOME]))


def by_hand(net, x, **options):
    lfp_lightning.observe(logits := net(x), BITS, **options)
    return (F.softplus(logits) - BITS * logits).mean()


def gathered(net, x):
    lfp_lightning.observe(logits := net(x), LABELS)
    return -logits.log_softmax(1).gather(1, LABELS[:, None]).mean()


def soft(net, x):
    lfp_lightning.observe(logits := net(x), F.one_hot(LABELS).float())
    return -(logits.log_softmax(1) * F.one_hot(LABELS)).sum()


ONE_HOT = F.one_hot(LABELS).float()
CLASSIFIERS = {
    "labels": (lambda net, x: F.cross_entropy(net(x), LABELS, label_smoothing=0.1), ONE_HOT),
    "log-probabilities": (lambda net, x: F.nll_loss(net(x).log_softmax(1), LABELS), ONE_HOT),
    "soft labels": (lambda net, x: F.cross_entropy(net(x), Y.softmax(1)), Y.softmax(1)),
    "distillation": (lambda net, x: F.kl_div(net(x).log_softmax(1), Y.softmax(1), reduction="sum"), Y.softmax(1)),
    "declared labels": (gathered, ONE_HOT),
    "declared one-hot": (soft, ONE_HOT),
    "logits": (lambda net, x: F.binary_cross_entropy_with_logits(net(x), BITS), BITS),
    "probabilities": (lambda net, x: F.binary_cross_entropy(net(x).sigmoid(), BITS), BITS),
    "declared logits": (by_hand, BITS),
}


@pytest.mark.parametrize(("step", "target"), CLASSIFIERS.values(), ids=CLASSIFIERS)
def test_a_classifier_is_read_as_probabilities(step, target):
    net, _, (term,) = observed(step)
    expected = net(X).sigmoid() if target is BITS else net(X).softmax(1)
    torch.testing.assert_close([part.float() for part in term.values()], [expected, target])
    assert term.task == "classification"


@pytest.mark.parametrize("ignored", [-100, 1])
def test_ignored_labels(ignored):
    labels = LABELS.where(SOME, ignored)
    _, _, (term,) = observed(lambda net, x: F.cross_entropy(net(x), labels, ignore_index=ignored))
    assert torch.equal(term.inputs, X[labels != ignored])


def test_shifted_and_flattened_sequences_get_their_shape_back():
    labels = LABELS.view(3, 4).clone()
    labels[0, 2:] = -100

    def step(net, x):
        return F.cross_entropy(net(x)[:, :-1].contiguous().view(-1, 3), labels[:, 1:].flatten())

    net, _, (term,) = observed(step, X.view(3, 4, 2))
    torch.testing.assert_close(term.prediction, net(X).view(3, 4, 3)[:, :-1])
    assert torch.equal(term.target.where(term.mask, -100), labels[:, 1:]) and term.class_axis == 2


UNREADABLE = {
    "a reward": lambda net, x: -(net(x).sigmoid() * BITS).sum(),
    "a critic": lambda net, x: net(x).mean() - net(x + 1).mean(),
    "a hinge": lambda net, x: (1 - (2 * BITS - 1) * net(x)).relu().mean(),
    "an adversary": lambda net, x: -F.mse_loss(net(x), Y) - F.cross_entropy(net(x), LABELS),
}


@pytest.mark.parametrize("step", UNREADABLE.values(), ids=UNREADABLE)
def test_nothing_is_found_where_the_loss_does_not_pull_towards_a_target(step):
    _, observation, terms = observed(step)
    assert terms == [] and torch.equal(observation.call.x, X)


def test_a_pinn_has_its_equation_and_its_boundary_each_on_its_own_points():
    edge = torch.tensor([[0.0, 0.0], [1.0, 1.0]])

    def slope(net, x):
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]

    def step(net, x):
        boundary = net(edge).square().mean()
        return boundary + (slope(net, x.requires_grad_()) + x.sin()).square().mean()

    net, observation, (equation, boundary) = observed(step)
    expected = slope(net, X.clone().requires_grad_())
    torch.testing.assert_close((equation.prediction, equation.target, equation.inputs), (expected, -X.sin(), X))
    torch.testing.assert_close((boundary.prediction, boundary.inputs), (net(edge), edge))
    assert boundary.is_residual and observation.y is None


def test_a_declared_term_leads_under_its_name_and_is_not_found_twice():
    def step(net, x):
        lfp_lightning.observe(few := net(x[:2]), inputs=x[:2] + 1, name="boundary")
        return few.square().sum() + F.mse_loss(net(x), Y)

    _, _, terms = observed(step)
    assert [term.name for term in terms] == ["boundary", "term 2"] and torch.equal(terms[0].inputs, X[:2] + 1)


def test_a_declared_residual_is_not_found_again_as_a_difference():
    def step(net, x):
        lfp_lightning.observe(residual := net(x) - Y, inputs=x, name="equation")
        return residual.square().mean()

    assert [term.name for term in observed(step)[2]] == ["equation"]


def test_observe_does_nothing_in_training_and_names_a_mistake_in_a_reading():
    assert lfp_lightning.observe("anything", object()) is None
    with pytest.raises(ValueError, match=r"shape \(12, 3\) with a target of shape \(12, 2\)"):
        observed(lambda net, x: lfp_lightning.observe(net(x), X))
    with pytest.raises(ValueError, match="link must be"):
        observed(lambda net, x: by_hand(net, x, link="tanh"))


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 3)

    def forward(self, **inputs):
        pooled = (self.layer(inputs["values"][..., None]) * inputs["mask"][..., None]).sum(1) * inputs["gain"]
        return {"hidden": pooled.detach(), "loss": F.mse_loss(pooled, inputs["labels"]), "pooled": pooled}


def test_the_other_arguments_follow_the_rows_in_any_order():
    model = Stepping(lambda net, batch: net(**batch)["loss"])
    model.net, mask = Pooling(), X.sign() > 0
    batches = [
        {"labels": Y[rows], "mask": mask[rows], "gain": 2.0, "values": X[rows]} for rows in torch.arange(12).split(6)
    ]
    with torch.no_grad(), untouched(model):
        call = Observation(model, batches).call
        expected = model.net(values=X + 1e-3, mask=mask, gain=2.0, labels=Y)["pooled"]
        for rows in (slice(None), slice(3, 9), torch.tensor([11, 0, 5])):
            x = X[rows] + 1e-3
            torch.testing.assert_close(call_model(model, x, call.bound(x)), expected[rows])


def test_a_chain_of_modules_is_one_function():
    model = Stepping(lambda net, x: F.mse_loss(net[2](net[0](2 * x).relu()), Y))
    with torch.no_grad(), untouched(model):
        call, x = Observation(model, [X]).call, torch.ones(5, 2)
        torch.testing.assert_close(call_model(model, x, call.bound(x)), model.net[2](model.net[0](x).relu()))
