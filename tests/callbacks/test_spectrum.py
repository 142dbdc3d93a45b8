import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lfp_lightning.callbacks import FrequencySpectrum
from lfp_lightning.data import ParityData, SyntheticData
from lfp_lightning.models import MLP
from lfp_lightning.testing.subject import Subject
from tests.callbacks.harness import fit, make_trainer

LINE = ((torch.arange(64.0) + 0.5) * math.pi / 32 - math.pi)[:, None]


class TwoWaves(Subject):
    """Linear in orthogonal features, so that each step multiplies the errors by exactly 0.5 and 0.98."""

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(self.net.weight)

    def forward(self, x):
        return self.net(torch.cat([x.sin(), 0.2 * (5 * x).sin()], dim=1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def test_errors_and_learning_times_follow_the_closed_form():
    spectrum = FrequencySpectrum(every_n_steps=2)
    fit([spectrum], TwoWaves, partial(DataLoader, TensorDataset(LINE, LINE.sin() + (5 * LINE).sin()), 64), max_epochs=8)
    for reading in spectrum.history:
        assert reading["error"].tolist() == pytest.approx([0.5 ** reading["step"], 0.98 ** reading["step"]], abs=1e-6)
    assert spectrum.learned == {"1": (2, 4), "5": (8, None)}
    assert spectrum.table()["step"].tolist() == [0, 2, 4, 6, 8]
    assert spectrum.history[-1]["low_error"] < spectrum.history[-1]["high_error"]


@pytest.mark.parametrize(
    ("loss", "link"), [(F.mse_loss, lambda z: z), (F.binary_cross_entropy_with_logits, torch.sigmoid)]
)
def test_float_labels_of_zero_and_one_are_read_as_the_loss_reads_them(loss, link):
    class Binary(TwoWaves):
        def training_step(self, batch, batch_idx):
            return loss(self(batch[0]), batch[1])

    spectrum, y = FrequencySpectrum(), (LINE > 0).float()
    model = fit([spectrum], Binary, partial(DataLoader, TensorDataset(LINE, y), 64))
    torch.testing.assert_close(spectrum.history[-1]["fit"], link(model(LINE))[:, 0])


def test_declared_frequencies_are_followed_unless_the_user_names_others():
    declared, named = FrequencySpectrum(), FrequencySpectrum(frequencies=[2.5])
    make_trainer([declared, named], max_steps=1).fit(MLP(1), SyntheticData(frequencies=[2.5, 7.25]))
    assert (declared.context["labels"], named.context["labels"]) == (["2.5", "7.25"], ["2.5"])


def test_a_grid_larger_than_the_probe_is_taken_whole():
    x = torch.cartesian_prod(LINE[:, 0], LINE[:, 0])
    spectrum = FrequencySpectrum()
    fit([spectrum], train=partial(DataLoader, TensorDataset(x, (5 * x).sin().prod(1, keepdim=True)), 64), max_steps=1)
    assert [spectrum.context[key] for key in ("basis", "probe_size", "labels")] == ["fft", 4096, ["7"]]


def test_parity_is_read_on_the_whole_cube_unless_a_split_is_named():
    whole, train = FrequencySpectrum(), FrequencySpectrum(split="train")
    make_trainer([whole, train], max_steps=1).fit(MLP(10), ParityData())
    assert (whole.context["probe_source"], train.context["probe_size"]) == ("train+val", 200)
    assert whole.context["grid_target"].tolist() == [0] * 9 + [1]


def test_token_ids_may_be_renumbered():
    generator = torch.Generator().manual_seed(0)
    tokens, table = torch.randint(5, (60, 3), generator=generator), torch.randn(5, 1, generator=generator)
    errors = []
    for order in (torch.arange(5), torch.tensor([3, 0, 4, 2, 1])):
        model = nn.EmbeddingBag.from_pretrained(table[order.argsort()])
        with pytest.warns(UserWarning) as caught:
            errors.append(FrequencySpectrum().read(model, (order[tokens], table[tokens[:, 0]]))["high_error"])
        assert "tokens" in str(caught[0].message)
    assert errors[0] == pytest.approx(errors[1])
