"""Each number that the report gives of a forecast, from readings written out here or a real run."""

import math

import pytest
import torch

from lfp_lightning.callbacks import LearningForecast
from lfp_lightning.record import Record
from lfp_lightning.report import Run, describe, findings, summary, table
from tests.stored_problems import PROBLEMS, train

INF = math.inf
MEASURED = torch.tensor([0, 50, 100, 200, 400, 800, 1000])
# Each band's error is 10^(−step / its own of these), and so is 10% at that step.
LEARNED = torch.tensor([40.0, 300, 640, 5000]).double()


def reading(step, due, early=None, late=None, **more):
    ahead = torch.ones(2, 4)
    return {
        "step": step,
        "epoch": 0,
        "method": "kernel",
        "band_edges": torch.tensor([1.0, 2, 4, 8, 16]),
        "band_error": 0.1 ** (step / LEARNED),
        "loss": 1.0,
        "future_steps": torch.tensor([2 * step, 20 * step]),
        **dict.fromkeys(("forecast", "lower", "upper"), ahead),
        "learned_at": torch.tensor(due).double(),
        "learned_at_lower": torch.tensor(early or due).double(),
        "learned_at_upper": torch.tensor(late or due).double(),
    } | more


def record(*readings):
    context = {
        "threshold": 0.1,
        "band_shares": torch.tensor([0.4, 0.1, 0.3, 0.2]),
        "measured_steps": MEASURED,
        "measured_error": 0.1 ** (MEASURED[:, None] / (LEARNED - 0.5)),
        "measured_loss": torch.ones(7),
    }
    return Record("forecast", "forecast", list(readings), context)


def said(key, *readings):
    return next((one for one in findings([record(*readings)]) if one.key == f"forecast/{key}"), None)


def test_the_next_band_and_the_last_are_dated_with_their_intervals():
    last = reading(1000, [40, 3456, 1234, 7890], [40, 3000, 1111, 5678], [40, 4000, 1789, INF])
    found = said("forecast", last)
    assert found.text == (
        "From the kernel at step 1,000, frequencies 4 to 8: due at about step 1,200 (1,100 to 1,800); "
        "frequencies 8 to 16: due at about step 7,900 (5,700 to beyond 20,000)."
    )
    assert found.values == {"forecast/forecast": "expected", "forecast/all_learned_at": 7890}


def test_the_stuck_bands_are_counted_and_the_largest_is_named():
    found = said("forecast", reading(1000, [40, INF, INF, INF], method="extrapolation", reason="it was asked for"))
    assert (
        found.text
        == "By extrapolation at step 1,000, frequencies 4 to 8 and 2 more bands: not expected by step 20,000."
    )
    assert found.values == {"forecast/forecast": "not_expected"}


def test_a_band_that_was_learned_at_this_very_step_is_not_still_due():
    found = said("forecast", reading(1000, [40, 300, 1000, math.nan]))
    assert (found.text, found.value) == ("Nothing is left to forecast: every band is within 10%.", "learned")


def test_the_forecast_of_a_tenth_of_the_way_is_set_beside_what_happened():
    early = reading(100, [40, 250, 400, INF], [40, 200, 350, INF], [40, 330, 500, INF])
    others = [reading(step, [40, INF, INF, INF]) for step in (25, 400, 1000)]
    found = said("intervals_held", others[0], early, *others[1:])
    assert found.text == (
        "The forecast of step 100 beside what happened: "
        "frequencies 2 to 4 due at about step 250 (200 to 330), learned at about step 300; "
        "frequencies 4 to 8 due at about step 400 (350 to 500), learned at about step 640; "
        "1 band not expected by step 1,000, and not learned."
    )
    assert found.value == pytest.approx(2 / 3)


@pytest.mark.parametrize(("late", "held"), [(900, 0.0), (INF, 1.0)])
def test_a_band_that_is_overdue_has_missed_only_once_its_interval_is_over(late, held):
    found = said("intervals_held", reading(100, [40, 90, 90, 700], [40, 90, 90, 600], [40, 90, 90, late]))
    assert found.text.endswith(", still open at 1,000.") and found.value == held


def test_misses_are_told_as_factors():
    score = {"scored": 1200, "miss": math.log(1.25), "baseline_miss": math.log(3), "coverage": 0.75}
    found = said("miss_factor", reading(1000, [40, 300, 640, INF], **score))
    assert "(1,200) were off by a factor of 1.25 on average, and exponential extrapolation by 3.00." in found.text
    assert "The 80% interval held 75% of them." in found.text
    assert found.values == pytest.approx({"forecast/miss_factor": 1.25, "forecast/baseline_miss_factor": 3})


def with_final_loss(expected, low, high, planned=4000):
    losses = {"final_loss": expected, "final_loss_lower": low, "final_loss_upper": high}
    return reading(1000, [40, 300, 640, INF], planned_steps=planned, **losses)


def test_the_loss_at_the_planned_end_comes_with_its_interval():
    last = with_final_loss(0.0123, 0.00456, 0.0789)
    assert said("expected_loss", last).text == "At step 4,000 the loss should be about 0.012 (0.0046 to 0.079)."
    assert summary([record(last)])["forecast/expected_loss"] == 0.0123
    assert said("expected_loss", with_final_loss(0.5, 0.5, 0.5)).text.endswith("about 0.5.")
    assert said("expected_loss", with_final_loss(0.5, 0.4, 0.6, planned=1000)) is None


@pytest.mark.parametrize(("upper", "leads"), [(0.29, True), (0.31, False)])
def test_a_forecast_loss_leads_only_if_the_intervals_do_not_meet(upper, leads):
    runs = Run("a", [record(with_final_loss(0.123, 0.1, upper))]), Run("b", [record(with_final_loss(0.5, 0.3, 0.9))])
    text = " ".join(describe(runs).split())
    assert ("a leads in training loss forecast for the planned end (0.12, against 0.5)." in text) == leads


def test_the_table_has_each_bands_error_and_step_under_its_middle_frequency():
    row = table(record(reading(1000, [40, 300, 640, 5000]))).iloc[0]
    assert (row["learned_at_2.9"], row["learned_at_11"]) == (300, 5000)
    assert row["band_error_11"] == pytest.approx(10**-0.2)


def test_the_measured_losses_that_are_drawn_are_the_networks():
    forecast = LearningForecast(method="extrapolation", strict=True)
    trained = train("sines", [forecast], 8)
    torch.manual_seed(0)
    initial, data, *_ = PROBLEMS["sines"]()
    x, y = data.tensors
    expected = [(model(x) - y).square().mean().item() / 2 for model in (initial, trained)]  # as MLP defines it
    assert forecast.context["measured_loss"][[0, -1]].tolist() == pytest.approx(expected, rel=1e-4)
