import dataclasses
import json
import math

import pytest
import torch

from lfp_lightning.record import Record, save_records
from lfp_lightning.report import Finding, figures, findings, load_run, summary, write_report
from lfp_lightning.report.views import VIEWS, View
from tests.report.records import STEPS, all_records, lfp_record, lyapunov_record, plugin_record, spectrum_record


def by_key(*records):
    return {finding.key: finding for finding in findings(records)}


def test_a_learning_time_is_the_interval_between_two_readings():
    text = by_key(spectrum_record(times=(12, 520)))["spectrum/learned"].text  # 10% at steps 27.6 and 1,197
    assert "frequency 1 between steps 20 and 50; frequency 5 between steps 1,000 and 2,000" in text


def test_readings_at_every_step_name_the_step():
    assert "frequency 1 at step 28" in by_key(spectrum_record(range(40)))["spectrum/learned"].text


@pytest.mark.parametrize("seed", range(10))
def test_the_interval_holds_the_true_time_and_the_order_is_never_overstated(seed):
    generator = torch.Generator().manual_seed(seed)
    times = (10 ** (3 * torch.rand(2, generator=generator))).tolist()
    steps = sorted({0, 5000, *(10 ** (3.6 * torch.rand(8, generator=generator))).long().tolist()})
    values = summary([spectrum_record(steps, times)])
    intervals = [(values[f"spectrum/learned_after_step_{k}"], values[f"spectrum/learned_by_step_{k}"]) for k in (1, 5)]
    for (after, by), time in zip(intervals, times, strict=True):
        assert after < math.log(10) * time <= by
    expected = None if intervals[0] == intervals[1] else float(times[0] < times[1])
    assert values.get("spectrum/low_first_share") == expected


def test_the_lead_of_low_frequencies_is_a_lower_bound():
    order = by_key(spectrum_record())["spectrum/low_first_share"]
    assert order.text == "Low frequencies came first: frequency 5 took at least 20 times as many steps as frequency 1."


def test_readings_too_sparse_for_an_order_give_advice_instead():
    found = by_key(spectrum_record([0, 5000]))
    assert "spectrum/low_first_share" not in found
    assert 'schedule="log"' in found["spectrum/learned"].advice


def test_a_reversed_order_is_reported_as_such():
    assert by_key(spectrum_record(times=(520, 12)))["spectrum/low_first_share"].text.startswith("High frequencies")


def test_a_frequency_still_being_learned_gets_its_error():
    found = by_key(spectrum_record([0, 50, 100, 200]))
    assert f"frequency 5 has an error of {100 * math.exp(-200 / 520):.0f}%" in found["spectrum/not_learned"].text
    assert "spectrum/all_learned_by_step" not in found["spectrum/learned"].values


def test_a_frequency_learned_and_lost_does_not_count():
    record = spectrum_record()
    record.history[-1]["error"] = torch.tensor([0.01, 0.6], dtype=torch.float64)
    found = by_key(record)
    assert found["spectrum/learned"].value == 1
    assert "though it had been learned by step 2,000" in found["spectrum/not_learned"].text


def test_nan_is_neither_learned_nor_unlearned():
    record = spectrum_record()
    for reading in record.history:
        reading["error"][1] = math.nan
    assert not any("frequency 5" in finding.text for finding in findings([record]))


def test_following_the_theory():
    (followed, drift) = findings([lfp_record()])
    assert "followed the linear theory" in followed.text
    assert "0.2%" in followed.text
    assert "stayed as they were" in drift.text


def test_leaving_the_theory_says_when_and_where():
    left = by_key(lfp_record(gap=lambda step: step / 3000, drift=lambda step: 0.5))["lfp/max_gap"]
    assert "left the linear theory between steps 100 and 200" in left.text
    assert "frequency 5 was furthest off" in left.text
    assert left.values["lfp/left_by_step"] == 200


def test_a_gap_without_drift_is_put_down_to_width():
    assert by_key(lfp_record(gap=lambda step: 0.2))["lfp/max_gap"].advice.startswith("Widen")


def test_a_network_that_stood_still_is_not_said_to_follow_the_theory():
    record = lfp_record([0, 100])
    record.history[1]["fit"] = record.history[0]["fit"] + 1e-3
    assert "says nothing of the theory" in by_key(record)["lfp/max_gap"].text


def test_a_prediction_that_diverged_leaves_no_final_gap():
    values = summary([lfp_record(gap=lambda step: 0.01 if step < 150 else math.nan)])
    assert values["lfp/diverged_by_step"] == 200
    assert "lfp/final_gap" not in values


def test_agreement_at_step_zero_is_no_finding():
    assert findings([lfp_record([0])]) == []


def test_a_change_of_regime_is_dated():
    found = by_key(lyapunov_record(top=lambda step: -0.3 if step < 150 else 0.2))
    assert (found["lyapunov/initial_regime"].value, found["lyapunov/final_regime"].value) == ("ordered", "chaotic")
    assert f"shrinks about {math.exp(0.3 * 20):.0f}-fold" in found["lyapunov/initial_regime"].text
    assert "between steps 100 and 200" in found["lyapunov/final_regime"].text
    assert found["lyapunov/most_expanding_layer"].value == "block.19"


def test_growth_beyond_the_range_of_a_float_is_still_worded():
    (finding, *_) = findings([lyapunov_record([0], top=lambda step: 0.5, depth=10_000)])
    assert f"1e{5000 / math.log(10):.0f}" in finding.text


def test_a_dead_network_has_no_exponent_in_the_summary():
    values = summary([lyapunov_record(top=lambda step: -math.inf)])
    assert values == {"lyapunov/initial_regime": "dead", "lyapunov/final_regime": "dead"}


def test_a_shallow_networks_exponents_are_summarised_but_not_read_out():
    record = lyapunov_record(top=lambda step: 0.5 if step else -math.inf, depth=1)
    assert findings([record]) == []
    assert summary([record]) == {
        "lyapunov/initial_regime": "constant",
        "lyapunov/final_regime": "chaotic",
        "lyapunov/final_top": 0.5,
    }


def test_a_network_that_starts_dead_or_dies_gets_the_fitting_advice():
    assert "wider layers" in findings([lyapunov_record(top=lambda step: -math.inf)])[0].advice
    died = findings([lyapunov_record(top=lambda step: -math.inf if step > 150 else -0.1)])[1]
    assert "turned dead between steps 100 and 200" in died.text
    assert "learning rate" in died.advice


def test_after_a_divergence_that_is_the_only_advice():
    record = spectrum_record([0, 10])
    record.failures = [{"step": 20, "epoch": 0, "error": "FloatingPointError: the outputs hold NaN or infinity"}]
    first, *others = findings([record])
    assert first.advice.startswith("Lower the learning rate")
    assert {finding.advice for finding in others} == {None}


def test_a_plugins_scalars_become_findings():
    assert summary([plugin_record()]) == {"mine/final_norm": 1 + STEPS[-1]}


def test_failures_are_counted_and_quoted():
    record = Record("mine", failures=[{"step": step, "epoch": 0, "error": "out of memory"} for step in (7, 9)])
    (finding,) = findings([record])
    assert (finding.key, finding.value) == ("mine/failed_readings", 2)
    assert "step 7" in finding.text
    assert "out of memory" in finding.text


def test_the_summary_is_flat_strict_json_under_each_records_name():
    values = summary([*all_records(), spectrum_record(name="held_out")])
    assert json.loads(json.dumps(values, allow_nan=False)) == values
    assert {key.split("/")[0] for key in values} == {"spectrum", "lfp", "lyapunov", "mine", "held_out"}


def test_a_plugins_own_findings_come_first_with_their_advice_and_details():
    record = plugin_record()
    own = Finding("final_norm", "The weights blew up.", 7.0, advice="Add weight decay.", details={"since": 5})
    record.context["findings"] = [dataclasses.asdict(own)]
    assert findings([record]) == [own.under("mine")]
    assert summary([record]) == {"mine/final_norm": 7.0, "mine/since": 5}


@pytest.mark.parametrize("kind", [*VIEWS, "plugin"])
def test_a_diagnostic_that_stood_down_says_why_and_does_not_advise_strict(kind):
    cause = "The step calls no module. Pass forward=."
    record = Record("mine", kind, [], {"stood_down": cause}, [{"step": 0, "epoch": 0, "error": cause}])
    save_records([record], "readings.pt")
    run = load_run("readings.pt")
    (finding,) = findings(run.records)
    assert (finding.text, finding.advice) == (f"mine cannot read this model, and stood down. {cause}", None)
    page = write_report(run, "report.html").read_text(encoding="utf-8").split("</main>")[0]
    assert cause in page
    assert "strict" not in page
    assert figures(record) == {}


def test_a_view_that_lacks_a_piece_cannot_be_made():
    pieces = vars(VIEWS["lfp"])
    for missing in (field.name for field in dataclasses.fields(View)):
        with pytest.raises(TypeError, match=missing):
            View(**{name: piece for name, piece in pieces.items() if name not in (missing, "__orig_class__")})


@pytest.mark.parametrize(("gap", "left"), [(0.19, False), (0.29, False), (0.31, True)])
def test_a_gap_within_three_rounding_floors_is_called_rounding(gap, left):
    record = lfp_record(gap=lambda step: gap)
    for reading in record.history:
        reading["rounding_floor"] = 0.1
    finding = by_key(record)["lfp/max_gap"]
    assert ("left the linear theory" in finding.text) == finding.advice.startswith("Widen") == left
    assert ("is rounding" in finding.text) != left
    assert "followed" not in finding.text


def test_a_small_gap_with_a_large_drift_is_one_sentence():
    (finding,) = findings([lfp_record(drift=lambda step: 0.4)])
    assert "drifted by 40%, but that hardly shows in its output" in finding.text
    assert finding.values["lfp/final_kernel_drift"] == 0.4
    assert finding.advice is None


@pytest.mark.parametrize(("optimizer", "promised"), [("SGD", True), ("Adam", False), (None, False)])
def test_the_forecast_command_is_promised_only_for_gradient_descent(optimizer, promised):
    record = lfp_record()
    record.context |= {"method": "linearized", "optimizer": optimizer}
    assert ("lfp forecast" in (by_key(record)["lfp/max_gap"].advice or "")) == promised


def test_a_forecast_names_the_bands_that_hold_the_target_and_not_a_trace():
    def sentence(shares):
        ahead, errors = torch.ones(1, 3), torch.ones(3)
        learned = dict.fromkeys(
            ("learned_at", "learned_at_lower", "learned_at_upper"), torch.tensor([300, *[math.inf] * 2])
        )
        reading = {"step": 100, "epoch": 1, "method": "kernel", "band_edges": torch.tensor([1.0, 2, 4, 8])} | learned
        reading |= {"band_error": errors, "future_steps": torch.tensor([2000])}
        reading |= dict.fromkeys(("forecast", "lower", "upper"), ahead)
        context = {"measured_steps": torch.tensor([100]), "measured_error": ahead, "band_shares": torch.tensor(shares)}
        return findings([Record("forecast", "forecast", [reading], context | {"threshold": 0.1})])[0].text

    stuck = "frequencies 4 to 8 and 1 more band: not expected by step 2,000."
    assert sentence([1e-4, 0.1, 0.9]) == f"From the kernel at step 100, {stuck}"
    assert (
        sentence([0.2, 0.1, 0.7]) == f"From the kernel at step 100, frequencies 1 to 2: due at about step 300; {stuck}"
    )
