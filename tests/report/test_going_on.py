"""Each number of the sentence on whether to go on, from readings written out here."""

import math

import pytest
import torch

from lfp_lightning.record import Record
from lfp_lightning.report import findings
from lfp_lightning.report.views import charts

AHEAD = torch.tensor([1500, 2000, 3000, 4000, 8000])


def psnr(errors):
    return -20 * torch.as_tensor(errors).double().log10()


def reading(step, now, ahead, best=math.inf, **more):
    scores = psnr(ahead)
    return {
        "step": step,
        "epoch": 0,
        "future_steps": AHEAD,
        "held_out_method": "kernel",
        "held_out_error": now,
        "held_out_score": float(psnr(now)),
        "held_out_forecast": torch.tensor(ahead),
        "held_out_score_forecast": scores,
        "held_out_score_forecast_lower": scores - 1,
        "held_out_score_forecast_upper": scores + 0.5,
        "best_step": best,
    } | more


def record(*readings, errors=(0.4, 0.3, 0.2, 0.15, 0.1), measure="psnr"):
    context = {
        "held_out_measure": measure,
        "held_out_steps": torch.tensor([100, 400, 800, 900, 1000]),
        "held_out_errors": torch.tensor(errors),
        "held_out_scores": psnr(errors),
        "seconds_a_step": 0.18,
    }
    return Record("forecast", "forecast", list(readings), context)


def said(record, key="going_on"):
    return next((one for one in findings([record]) if one.key == f"forecast/{key}"), None)


def test_on_the_way_it_gives_the_planned_end_and_twice_that_with_their_minutes():
    found = said(record(reading(1000, 0.1, [0.08, 0.05, 0.02, 0.01, 0.001], planned_steps=2000)))
    assert found.text == (
        "More training should help: the held-out PSNR is 20.0 dB, and should be 26.0 dB (25.0 to 26.5) at the planned "
        "2,000 steps, in about 3 minutes, and 40.0 dB (39.0 to 40.5) at twice that, in about 9 minutes."
    )
    assert (found.value, found.details["forecast/doubled_held_out_score"]) == ("helps", pytest.approx(40))


def test_at_the_end_it_gives_twice_the_steps_and_calls_an_extrapolation_one():
    last = reading(1000, 0.1, [0.095, 0.09, 0.01, 0.01, 0.01], planned_steps=1000, held_out_method="extrapolation")
    assert said(record(last)).text == (
        "More training should help a little, to judge by the curve alone: the held-out PSNR is 20.0 dB, and should be "
        "20.9 dB (19.9 to 21.4) after twice the steps, in about 3 minutes."
    )


def test_a_peak_ahead_is_named():
    text = said(record(reading(1000, 0.1, [0.05, 0.06, 0.08, 0.2, 0.3], best=1500, planned_steps=2000))).text
    assert text.startswith("More training should help until about step 1,500 (26.0 dB), and then do harm: ")


@pytest.mark.parametrize(("later", "value"), [(0.103, "no_gain"), (0.097, "no_gain"), (0.12, "harms")])
def test_a_run_that_is_past_its_best_is_told_where_that_was(later, value):
    found = said(record(reading(1000, 0.1, [later] * 5, best=400), errors=(0.4, 0.01, 0.08, 0.09, 0.1)))
    assert found.value == value and "is 20.0 dB (40.0 dB at step 400, the best), and" in found.text


def test_an_accuracy_is_a_percentage():
    scores = {f"held_out_score_forecast{end}": torch.full((5,), 0.9312) for end in ("", "_lower", "_upper")}
    text = said(record(reading(1000, 0.1, [0.05] * 5, held_out_score=0.875, **scores), measure="accuracy")).text
    assert "the held-out accuracy is 87.5%, and should be 93.1% after twice the steps" in text


def test_an_early_forecast_of_the_best_step_stands_beside_the_real_one_in_words_and_in_the_chart():
    steps = torch.tensor([200, 350, 500, 800, 1000])
    early = reading(100, 0.4, [0.1, 0.02, 0.05, 0.08, 0.1], best=350, future_steps=steps)
    run = record(early, reading(1000, 0.1, [0.1] * 5, best=400), errors=(0.4, 0.01, 0.08, 0.09, 0.1))
    assert said(run, "best_step_foretold").text == (
        "The forecast of step 100 put the least held-out error at about step 350. It was at step 400, with 40.0 dB."
    )
    later = reading(200, 0.1, [0.1] * 5, future_steps=2 * steps)
    both = record(early, later, run.history[-1], errors=(0.4, 0.01, 0.08, 0.09, 0.1))
    assert "step 350, and that of step 200 beyond step 2,000. It was" in said(both, "best_step_foretold").text
    (chart,) = charts(run)
    points = {series.label: [float(values[0]) for values in series.at()] for series in chart.series}
    assert points["Best step"] == pytest.approx([400, 40])
    assert points["Best step, as of 100"] == pytest.approx([350, float(psnr(0.02))])


@pytest.mark.parametrize(
    ("error", "accuracy", "lead"),
    [
        (0.2, 0.74, "make its probabilities worse, but hardly its accuracy:"),
        (0.05, 0.74, "make its probabilities better, but hardly its accuracy:"),
        (0.2, 0.7, "do harm:"),
        (0.05, 0.8, "help:"),
        (0.1, 0.8, "help:"),
        (0.1, 0.74, "bring little:"),
    ],
)
def test_a_classifiers_outlook_goes_by_the_accuracy_that_it_quotes(error, accuracy, lead):
    scores = {f"held_out_score_forecast{end}": torch.full((5,), accuracy) for end in ("", "_lower", "_upper")}
    last = reading(1000, 0.1, [error] * 5, held_out_score=0.74, **scores)
    assert said(record(last, measure="accuracy")).text.startswith(f"More training should {lead}")


def test_a_classifiers_step_of_least_error_is_not_called_that_of_its_best_accuracy():
    scores = {f"held_out_score_forecast{end}": torch.full((5,), 0.63) for end in ("", "_lower", "_upper")}
    last = reading(1000, 0.4, [0.4] * 5, best=400, held_out_score=0.63, **scores)
    found = record(last, errors=(0.3, 0.1, 0.2, 0.3, 0.4), measure="accuracy")
    found.context["held_out_scores"] = torch.tensor([0.5, 0.61, 0.65, 0.64, 0.63])
    assert "is 63.0% (61.0% at step 400, where its probabilities were best)" in said(found).text
