import pytest
import pytorch_lightning as pl
import torch

from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents
from lfp_lightning.models import DeepNarrowNet
from lfp_lightning.theory.lyapunov_laws import gaussian_standard_errors


def test_the_initial_scales():
    torch.manual_seed(0)
    model = DeepNarrowNet(400, width=100, depth=30, gain=1.5, bias_std=0.3)
    assert model.input[0].weight.std().item() == pytest.approx(1.5 / 20, rel=0.02)
    assert model.hidden[7][0].weight.std().item() == pytest.approx(1.5 / 10, rel=0.03)
    assert torch.cat([layer[0].bias for layer in model.hidden]).std().item() == pytest.approx(0.3, rel=0.05)


def test_the_offered_layers_lie_between_input_and_readout():
    model, x = DeepNarrowNet(12, width=5, depth=3, out_features=2), torch.randn(4, 3, 2, 2)
    chain = model.layer_chain(x)
    assert len(chain.layers) == 3
    assert torch.equal(model.readout(torch.nn.Sequential(*chain.layers)(chain.start)), model(x))


@pytest.mark.parametrize(
    ("activation", "gain", "bias_std"), [("tanh", 0.8, 0), ("linear", 1.2, 0.5), ("relu", 1.4, 0.1)]
)
def test_its_theory_describes_it(activation, gain, bias_std):
    torch.manual_seed(0)
    model = DeepNarrowNet(2, 16, 600, gain, bias_std, activation)
    measured = lyapunov_exponents(model, torch.randn(2, 2)).exponents.item()
    error = gaussian_standard_errors(7 if activation == "relu" else 16, 600)[0].item()
    assert measured == pytest.approx(model.lyapunov_theory()["exact_exponents"][0].item(), abs=4 * error)


@pytest.mark.parametrize("options", [{"gain": 2.0}, {"bias_std": 0.1}, {"activation": "sigmoid"}])
def test_no_exact_law_is_claimed_away_from_the_origin(options):
    assert "exact_exponents" not in DeepNarrowNet(**options).lyapunov_theory()


def test_it_trains_and_reloads():
    torch.manual_seed(0)
    x = torch.randn(32, 2)
    model = DeepNarrowNet(2, width=8, depth=4, gain=1.1, task="classification", lr=0.02)
    trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader([(x, x[:, 0] > 0)] * 60, batch_size=None))
    trainer.save_checkpoint("model.ckpt")
    reloaded = DeepNarrowNet.load_from_checkpoint("model.ckpt")
    assert reloaded.gain == 1.1 and torch.equal(reloaded(x)[:, 0] > 0, x[:, 0] > 0)


@pytest.mark.parametrize("options", [{"depth": 0}, {"gain": 0.0}, {"bias_std": -1.0}, {"activation": "swish"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DeepNarrowNet(**options)
