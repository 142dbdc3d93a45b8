"""The losses that people use, each against the prediction and the target that it is known to compare."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from lfp_lightning.core.untouched import untouched
from lfp_lightning.observing.observation import Observation, ProbeChanged
from tests.observing.test_observation import BITS, LABELS, ONE_HOT, SOME, Stepping, X, Y, observed

COUNTS, GREY, COLUMN = (3 * Y.abs()).round(), Y.sigmoid(), Y[:, :1]
LEVELS = torch.tensor([0.02, 0.5, 0.9])


def quantiles_in_turn(f):
    misses = [(level, Y[:, 0] - f[:, index]) for index, level in enumerate(LEVELS.tolist())]
    return sum(torch.max(level * miss, (level - 1) * miss).mean() for level, miss in misses)


def dice(p, y):
    return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


def tversky(p, y):
    both, extra, missed = (p * y).sum(0), (p * (1 - y)).sum(0), ((1 - p) * y).sum(0)
    missed *= 0.7
    return (1 - both / (both + 0.3 * extra + missed)).mean()


def focal(f):
    right = f.sigmoid() * BITS + (1 - f.sigmoid()) * (1 - BITS)
    return (F.binary_cross_entropy_with_logits(f, BITS, reduction="none") * (1 - right) ** 2).mean()


def likelihood(distribution, y):
    return -distribution.log_prob(y).mean()


def unit(rows):
    return rows / rows.norm(dim=1, keepdim=True)


def same(f):
    return f


def middle(f):
    return f[:, 1]


def softmax(f):
    return f.softmax(1)


# The loss of the outputs; what is read of them, against what; whether as classes; and what that stands for.
LOSSES = {
    "a pinball by two differences": (
        lambda f: (0.9 * (Y - f).relu() + 0.1 * (f - Y).relu()).mean(),
        *(same, Y, False, "the 90% quantile"),
    ),
    "quantiles along an axis": (
        lambda f: torch.max(LEVELS * (miss := COLUMN - f), (LEVELS - 1) * miss).mean(),
        *(middle, COLUMN, False, "the median"),
    ),
    "quantiles in turn": (quantiles_in_turn, middle, COLUMN, False, "the median"),
    "the worst few": (lambda f: (f - Y).square().flatten().topk(5).values.mean(), same, Y, False, None),
    "those above the mean": (lambda f: (e := (f - Y).abs())[e > e.mean()].mean(), same, Y, False, None),
    "a dead zone": (lambda f: ((f - Y).abs() - 0.3).relu().mean(), same, Y, False, None),
    "in place": (lambda f: f.clone().sub_(Y).square_().mean(), same, Y, False, None),
    "dice": (lambda f: dice(f.sigmoid(), BITS), torch.sigmoid, BITS, True, None),
    "dice of classes": (lambda f: dice(f.softmax(1), ONE_HOT), softmax, ONE_HOT, True, None),
    "dice by a difference": (
        lambda f: ((p := f.sigmoid()) - BITS).abs().sum() / (p.sum() + BITS.sum()),
        *(torch.sigmoid, BITS, True, None),
    ),
    "an expectile": (
        lambda f: ((miss := Y - f).square() * (0.9 - (miss < 0).float()).abs()).mean(),
        *(same, Y, False, "a prediction that the loss skews to one side"),
    ),
    "tversky": (lambda f: tversky(f.sigmoid(), BITS), torch.sigmoid, BITS, True, None),
    "gaussian": (lambda f: F.gaussian_nll_loss(f, Y, f.flip(1).exp()), same, Y, False, None),
    "gaussian by hand": (
        lambda f: ((f[:, :1] - COLUMN) ** 2 / f[:, 1:2].exp() + f[:, 1:2]).mean(),
        *(lambda f: f[:, :1], COLUMN, False, None),
    ),
    "student": (
        lambda f: likelihood(distributions.StudentT(3, f[:, 1], f[:, 0].exp()), Y[:, 0]),
        *(middle, COLUMN, False, "the mean"),
    ),
    "poisson": (lambda f: F.poisson_nll_loss(f, COUNTS), torch.exp, COUNTS, False, "the mean"),
    "poisson by hand": (
        lambda f: ((rate := F.softplus(f)) - COUNTS * rate.log()).mean(),
        *(F.softplus, COUNTS, False, "the mean"),
    ),
    "negative binomial": (
        lambda f: likelihood(distributions.NegativeBinomial(2.0, logits=f), COUNTS),
        *(lambda f: 2 * f.exp(), COUNTS, False, "the mean"),
    ),
    "grey levels": (lambda f: F.binary_cross_entropy(f.sigmoid(), GREY), torch.sigmoid, GREY, False, None),
    "grey logits": (lambda f: F.binary_cross_entropy_with_logits(f, GREY), torch.sigmoid, GREY, False, None),
    "logits that lie in (0, 1)": (
        lambda f: F.binary_cross_entropy_with_logits(f / 9 + 0.5, BITS),
        *(lambda f: (f / 9 + 0.5).sigmoid(), BITS, True, None),
    ),
    "focal": (focal, torch.sigmoid, BITS, True, None),
    "focal of classes": (
        lambda f: ((1 - (-(each := F.cross_entropy(f, LABELS, reduction="none"))).exp()) ** 2 * each).mean(),
        *(softmax, ONE_HOT, True, None),
    ),
    "logits by hand": (lambda f: F.softplus(f).mean() - (BITS * f).mean(), torch.sigmoid, BITS, True, None),
    "probabilities by hand": (
        lambda f: -(BITS * (p := f.sigmoid()).log() + (1 - BITS) * (1 - p).log()).mean(),
        *(torch.sigmoid, BITS, True, None),
    ),
    "one-hot by hand": (lambda f: -(ONE_HOT * f.softmax(1).log()).sum(), softmax, ONE_HOT, True, None),
    "gathered": (lambda f: -f.softmax(1).gather(1, LABELS[:, None]).log().mean(), softmax, ONE_HOT, True, None),
    "indexed": (lambda f: -f.log_softmax(1)[torch.arange(12), LABELS].mean(), softmax, ONE_HOT, True, None),
    "cosine": (lambda f: -F.cosine_similarity(f, Y).mean(), unit, unit(Y), False, "the direction"),
    "cosine by hand": (lambda f: -(unit(f) * Y).sum(), unit, unit(Y), False, "the direction"),
}


@pytest.mark.parametrize(("loss", "read", "target", "classifies", "meaning"), LOSSES.values(), ids=LOSSES)
def test_each_loss_has_its_natural_prediction(loss, read, target, classifies, meaning):
    net, observation, (term,) = observed(lambda net, x: loss(net(x)))
    found = [part.float().flatten() for part in term.values()]
    torch.testing.assert_close(found, [read(net(X)).flatten(), target.flatten()])
    assert (term.mask, term.task == "classification", observation.reads.get("loss")) == (None, classifies, meaning)
    assert observation.explained == 1 and torch.equal(term.inputs, X)


def test_a_flattened_segmentation_gets_its_picture_and_its_channel_back():
    masks = BITS.view(3, 1, 4, 3)
    _, _, (term,) = observed(lambda net, x: dice(net(x).sigmoid().flatten(2), masks.flatten(2)), X.view(3, 1, 4, 2))
    assert torch.equal(term.target, masks) and term.class_axis == 1


def test_a_contrastive_loss_is_read_as_finding_each_pair_and_its_rows_have_no_inputs():
    def step(net, x):
        return F.cross_entropy(unit(net(x)) @ unit(net(x + 0.1)).T / 0.2, torch.arange(12))

    net, _, (term,) = observed(step)
    torch.testing.assert_close(term.values()[0].float(), (unit(net(X)) @ unit(net(X + 0.1)).T / 0.2).softmax(1))
    assert term.inputs is None


def test_noise_prediction_is_read_against_the_noise():
    def step(net, x):
        noise = torch.randn(12, 3)
        return F.mse_loss(net(x + noise[:, :2]), noise)

    net, _, (term,) = observed(step)
    torch.testing.assert_close(term.inputs, X + term.target[:, :2])
    torch.testing.assert_close(term.prediction, net(term.inputs))


class Variational(Stepping):
    def __init__(self, weight=0.5):
        super().__init__(None)
        self.decoder, self.weight = nn.Linear(1, 3), weight

    def parts(self, x):
        mean, log_variance, _ = self.net(x).chunk(3, 1)
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1) / 2
        return (self.decoder(mean) - Y).square().sum(1), divergence

    def training_step(self, x, batch_idx):
        miss, divergence = self.parts(x)
        self.log_dict({"train_kl": divergence.mean().item(), "train/reconstruction": miss.mean().detach()})
        return (miss + self.weight * divergence).mean()


@pytest.mark.parametrize("weight", [0.5, 0.0])
def test_a_vaes_terms_have_their_logged_names_and_their_shares(weight):
    with torch.no_grad(), untouched(model := Variational(weight)):
        observation = Observation(model, [X])
        miss, divergence = (part.mean().item() for part in model.parts(X))
    share = miss / (miss + weight * divergence)
    assert observation.shares == pytest.approx({"reconstruction": share, "kl": 1 - share}, abs=1e-6)
    assert next(iter(observation.shares)) == "reconstruction" and observation.explained == pytest.approx(1)


def test_names_come_from_a_dict_or_a_loss_module_and_numbers_are_the_last_resort():
    model = Stepping(None)
    model.edges = nn.L1Loss()

    def step(net, x):
        fit = F.mse_loss(net(x), Y)
        return {"loss": fit + model.edges(net(x[:4]), Y[:4]) + net(x[:2]).square().mean(), "fit": fit}

    model.step = step
    with torch.no_grad(), untouched(model):
        assert list(Observation(model, [X]).shares) == ["fit", "edges", "term 3"]


def test_a_part_that_is_not_read_is_not_explained_and_a_penalty_on_the_weights_is():
    def parts(net):
        return F.mse_loss(net(X), Y), 3 * (1 - (2 * BITS - 1) * net(X)).relu().mean(), net[0].weight.square().sum()

    net, observation, _ = observed(lambda net, x: sum(parts(net)))
    read, unread, penalty = (part.item() for part in parts(net))
    assert observation.explained == pytest.approx((read + penalty) / (read + unread + penalty))


@pytest.mark.parametrize("with_the_value", [False, True])
def test_a_residual_has_its_whole_forcing_as_its_target(with_the_value):
    def operator(net, x):
        value = net(x.requires_grad_())[:, :2]
        return torch.autograd.grad(value.sum(), x, create_graph=True)[0], value

    def step(net, x):
        slope, value = operator(net, x)
        residual = slope + x.sin()
        residual = residual - (3 * x).cos() + 2
        return (residual + value if with_the_value else residual).square().mean()

    net, _, (term,) = observed(step)
    slope, value = operator(net, X.clone())
    expected = (slope + value if with_the_value else slope, (3 * X).cos() - X.sin() - 2)
    torch.testing.assert_close((term.prediction, term.target), expected)


def test_an_exact_fit_keeps_its_mask_and_a_mask_that_changes_is_followed():
    model = Stepping(lambda net, x: ((net(x) - exact).square() * model.kept[:, None]).sum())
    exact, model.kept = model.net(X).detach(), SOME
    with torch.no_grad(), untouched(model):
        observation = Observation(model, [X])
        assert torch.equal(observation.look(model, check=True).terms[0].inputs, X[SOME])
        model.kept = ~SOME
        assert torch.equal(observation.terms(model)[0].inputs, X[~SOME])
        with pytest.raises(ProbeChanged):
            observation.look(model, check=True)


def test_equal_batches_count_as_often_as_they_occur_unless_there_is_no_other():
    model = Stepping(lambda net, batch: F.mse_loss(net(batch[0]), batch[1]))
    one, other = (X[:2], Y[:2]), (X[2:4], Y[2:4])
    with torch.no_grad(), untouched(model):
        assert [Observation(model, some).rows for some in ([one, one, other, one], [one] * 4)] == [8, 2]


def test_a_batch_with_an_empty_target_is_read_like_those_after_it():
    model = Stepping(lambda net, batch: dice(net(batch[0]).sigmoid(), batch[1]))
    with torch.no_grad(), untouched(model):
        (term,) = Observation(model, [(X, 0 * BITS), (X, BITS)]).terms(model)
    assert (len(term.target), term.target.sum()) == (24, BITS.sum())
