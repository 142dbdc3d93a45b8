"""With no arguments, inside each library: what is observed is the step's own loss, and the run is unchanged."""

import math

import pytest
import torch
import torch.nn.functional as F

from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum, LFPPrediction, LyapunovExponents, diagnostics
from tests.callbacks.harness import assert_readings_are_finite, assert_same_weights, column
from tests.libraries.set_ups import SET_UPS


def squared(term):
    return (term.prediction - term.target).square().mean()


def cross_entropy(term):
    each = F.cross_entropy(term.prediction.movedim(term.class_axis, 1), term.target, reduction="none")
    return each[term.mask].mean()


def relative_l2(term):
    return ((term.prediction - term.target).flatten(1).norm(dim=1) / term.target.flatten(1).norm(dim=1)).sum()


# Each library's loss, written from its documentation, and the shape of the main prediction in a batch.
LOSSES = {
    "pina_poisson": (squared, (64, 1)),
    "darts_nbeats": (squared, (32, 12, 1)),
    "neuralforecast_nhits": (lambda term: (term.prediction - term.target).abs()[term.mask].mean(), (64, 12, 1)),
    "masked_classifier_with_lora": (cross_entropy, (8, 2)),
    "causal_model_with_padding": (cross_entropy, (8, 9, 30)),
    "timm_resnet18": (cross_entropy, (8, 3)),
    "neuraloperator_fno": (relative_l2, (8, 1, 12, 12)),
    "autoencoder": (squared, (8, 64)),
    "siren_on_a_whole_image": (squared, (48 * 48, 1)),
}


class Observed(Diagnostic):
    def measure(self, model, probe):
        step = next(self.steps(model, probe))
        rebuilt = sum(LOSSES[self.name][0](term) for term in step.terms)
        return {"own": step.loss, "rebuilt": rebuilt, "shape": tuple(step.terms[0].prediction.shape)}


@pytest.mark.parametrize("name", SET_UPS)
def test_the_step_is_observed_and_the_run_is_unchanged(name):
    observed, spectrum, exponents, twin = callbacks = [
        Observed(name=name, strict=True),
        *(make(strict=True) for make in (FrequencySpectrum, LyapunovExponents, LFPPrediction)),
    ]
    assert_same_weights(SET_UPS[name](callbacks), SET_UPS[name]())
    assert column(observed, "rebuilt") == pytest.approx(column(observed, "own"), rel=1e-5)
    assert set(column(observed, "shape")) == {LOSSES[name][1]}
    for diagnostic in (spectrum, exponents, twin):
        assert (diagnostic.history[0]["step"], diagnostic.history[-1]["step"], diagnostic.failures) == (0, 6, [])
        assert_readings_are_finite(diagnostic)
    assert twin.history[0]["gap"] < 1e-4 and 0 < twin.history[-1]["gap"] < math.inf


@pytest.mark.parametrize("name", SET_UPS)
def test_the_one_line_ends_with_a_report(name, capsys):
    *watching, closing = diagnostics(strict=True)
    assert_same_weights(SET_UPS[name]([*watching, closing]), SET_UPS[name]())
    assert f"Report: {closing.path}" in capsys.readouterr().out and closing.path.stat().st_size
    assert [one.history[-1]["step"] for one in watching if one.name != "held_out"] == [6, 6, 6]


def test_pina_has_a_term_for_each_condition():
    class Shapes(Diagnostic):
        def measure(self, model, probe):
            terms = self.terms(model, probe)
            return {"inputs": [term.inputs for term in terms], "forcing": terms[0].target}

    SET_UPS["pina_poisson"]([shapes := Shapes(strict=True)], 1)
    (inside, edge), forcing = (shapes.history[0][key] for key in ("inputs", "forcing"))
    assert set(edge.flatten().tolist()) == {0, 1}
    torch.testing.assert_close(forcing, -(math.pi**2) * (math.pi * inside).sin())


def test_a_darts_model_can_be_saved_with_the_diagnostics_in_it():
    from darts import TimeSeries
    from darts.models import NBEATSModel

    callbacks = diagnostics(lfp=True, strict=True)
    settings = {"accelerator": "cpu", "callbacks": callbacks, "enable_progress_bar": False}
    model = NBEATSModel(8, 4, num_stacks=1, layer_widths=8, n_epochs=1, pl_trainer_kwargs=settings)
    model.fit(TimeSeries.from_values(torch.arange(60.0).sin().numpy())).save("model.pt")
    assert NBEATSModel.load("model.pt", trusted=True).predict(4).values() == pytest.approx(model.predict(4).values())
