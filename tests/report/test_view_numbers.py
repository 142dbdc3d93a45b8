"""Each number in the findings of a spectrum, a prediction, the exponents and a comparison, against a formula."""

import math

import pytest
import torch

from lfp_lightning.record import Record
from lfp_lightning.report import Run, describe, findings, summary, table, write_report
from tests.report.records import lfp_record, lyapunov_record, plugin_record, spectrum_record
from tests.report.written_out import TERM, settling, spectrum


def said(record, key):
    return next((one for one in findings([record]) if one.key == f"{record.name}/{key}"), None)


def words(*runs):
    return " ".join(describe(runs).split())


def ending_with(source="train", **last):
    record = spectrum(settling(0.3), source, peak=1.0 if "psnr" in last else None)
    record.history[-1] |= {key: torch.tensor(v) if isinstance(v, list) else v for key, v in last.items()}
    return record


def test_the_resolved_frequency_comes_with_the_psnr_and_the_errors_that_matter():
    bands = {"band_error": [0.02, 0.45, 0.9, 0.8], "band_size": [0.02, 0.2, 0.009, 0.011]}
    found = said(ending_with(resolved_frequency=2.0, psnr=23.456, **bands), "final_resolved_frequency")
    assert found.text == (
        "At step 1,000 on the training data, the target is resolved to within 10% up to frequency 2, with a PSNR of "
        "23.5 dB. Errors that remain: 45% at frequencies 2 to 4; 80% at frequencies 8 to 16."
    )
    assert list(found.values.values()) == [2.0, 0.3, 23.456]


@pytest.mark.parametrize(
    ("errors", "reach", "claim"),
    [([0.05] * 4, 16.0, "to within 10% in every band."), ([0.5] * 4, 0.0, "slowest band has come to within 10%.")],
)
def test_all_bands_or_none_are_said_so(errors, reach, claim):
    assert claim in said(ending_with(band_error=errors, resolved_frequency=reach), "final_resolved_frequency").text


def test_a_trend_is_told_only_where_it_holds_most_of_the_squared_error():
    found = said(ending_with(trend_error=0.22), "final_trend_error")  # 0.22² is 54% of 0.3², and 0.2² is 44%
    assert "error of 30% on the training data" in found.text and found.text.endswith(": 22% of the target's size.")
    assert found.value == 0.22
    assert said(ending_with(trend_error=0.2), "final_trend_error") is None
    assert said(ending_with(trend_error=0.4), "final_trend_error").text.endswith("no band.")
    assert said(ending_with(trend_error=0.04, total_error=0.045), "final_trend_error") is None


def test_a_lagging_output_is_counted_from_one():
    found = said(ending_with(output_error=[0.3, 0.5, 0.2]), "worst_output_error")
    assert "Output 2 of 3 lags" in found.text and "is 50%, against 20% for the best" in found.text
    assert found.value == 0.5
    for errors in ([0.3, 0.39, 0.2], [0.09, 0.01]):
        assert said(ending_with(output_error=errors), "worst_output_error") is None


def test_each_term_has_its_last_size_and_its_first():
    sizes = [torch.tensor([8.0, 0.5]) / (1 + index) for index in range(8)]
    record = spectrum(settling(0.3), terms=("equation", "edge"), columns={"term_sizes": sizes})
    assert said(record, "terms").text.endswith('"equation" 1, from 8; "edge" 0.062, from 0.5.')


def test_the_smooth_part_and_the_detail_have_their_own_errors():
    found = said(spectrum_record([0, 100, 200], times=(100, 400)), "final_low_error")
    assert found.text == (  # e^−2 and e^−0.5
        "Broad shape is ahead of detail: the error at step 200 is 14% in the target's smooth part and 61% in its fine "
        "detail."
    )
    assert list(found.values.values()) == pytest.approx([math.exp(-2), math.exp(-0.5)])
    assert said(spectrum_record([0, 200], times=(400, 100)), "final_low_error").text.startswith("The error")


def test_the_counts_and_steps_of_what_was_learned():
    def values(steps):  # 10% at steps 27.6 and 1,197.3
        found = summary([spectrum_record(steps)])
        return [found.get(f"spectrum/{key}") for key in ("learned", "not_learned", "all_learned_by_step")]

    assert values([0, 10]) == [0, 2, None]
    assert values([0, 10, 50]) == [1, 1, None]
    assert values([0, 10, 50, 1500, 3000]) == [2, 0, 1500]
    assert "at step 50: frequency 5 has an error of 91%." in said(spectrum_record([0, 50]), "not_learned").text


def test_a_mixed_order_is_counted_in_pairs():
    learned = torch.tensor([20, 10, 30])
    history = [
        {"step": step, "epoch": 0, "frequencies": torch.tensor([1.0, 2, 3]), "error": (step < learned).double()}
        for step in (0, 10, 20, 30)
    ]
    found = said(Record("spectrum", "spectrum", history, {"labels": ["1", "2", "3"]}), "low_first_share")
    assert "of 3 pairs" in found.text and found.text.endswith("first in 2.") and found.value == pytest.approx(2 / 3)


def test_the_strongest_degrees_are_the_networks_and_the_targets():
    context = {"basis": "walsh", "grid": torch.arange(1, 5), "grid_target": torch.tensor([0.0, 0, 0, 1])}
    history = [{"step": 9, "epoch": 0, "grid_output": torch.tensor([0.1, 0.5, 0.2, 0.1])}]
    found = said(Record("spectrum", "spectrum", history, context), "strongest_degree")
    assert "output is strongest at degree 2 and the target at degree 4" in found.text and found.value == 2


def test_leaving_the_theory_gives_the_gap_then_and_now_and_the_largest():
    gaps = {10: 0.04, 20: 0.07, 50: 0.3, 100: 0.2}
    record = lfp_record([0, *gaps], gap=gaps.get, drift=lambda step: step / 250)
    found = said(record, "max_gap")
    # The gap is a wave of amplitude √2 · 7%, where the target's has amplitude 1.
    assert found.text.endswith(
        "between steps 10 and 20, when its gap to the LFP formula reached 7%. Of the target's main waves, frequency 5 "
        "was furthest off, by 9.9%. At step 100 the gap is 20%."
    )
    assert found.values == {"lfp/max_gap": 0.3, "lfp/final_gap": 0.2, "lfp/left_by_step": 20}
    assert "have changed: its tangent kernel drifted by 40% up to step 100." in said(record, "final_kernel_drift").text


def test_following_the_theory_gives_the_largest_gap_and_its_own_rounding():
    gaps = {10: 0.03, 1000: 0.01}
    record = lfp_record([0, *gaps], gap=gaps.get)
    assert said(record, "max_gap").text.endswith("up to step 1,000, its largest gap to the LFP formula was 3%.")
    for reading, floor in zip(record.history, (0.0, 0.012, 0.002), strict=True):
        reading["rounding_floor"] = floor
    assert said(record, "max_gap").text.endswith("that alone gives 1.2%).")


def test_an_exponent_is_told_as_the_factor_over_the_whole_depth():
    record = lyapunov_record([0, 1500], top=lambda step: math.log(2 if step else 0.5), depth=10)
    record.history[-1]["dead_fraction"] = 0.25
    first, last, dead, layer = findings([record])
    assert "shrinks about 1,024-fold over 10 layers (top exponent −0.693 ± 0.01)." in first.text
    assert last.text.startswith("At step 1,500 the network is chaotic") and "grows about 1,024-fold" in last.text
    assert first.details | last.details == pytest.approx(
        {"lyapunov/initial_top": -0.6931, "lyapunov/final_top": 0.6931}, abs=1e-4
    )
    assert dead.text.startswith("For 25% of the inputs") and dead.value == 0.25
    assert layer.text.endswith("is block.9, 2.2-fold.")  # 2 e^0.1


def test_the_layer_at_which_the_signal_dies_is_counted_from_one():
    record = lyapunov_record([0], top=lambda step: -math.inf, depth=6)
    record.history[0]["layer_growth"] = torch.tensor([0.1, 0.2, *[-math.inf] * 4])
    assert "gets past layer 3 of 6." in findings([record])[0].text


@pytest.mark.parametrize(
    ("factor", "advice"), [(11, "Try smaller"), (9, ""), (1 / 90, ""), (1 / 110, "If training is slow")]
)
def test_an_initialisation_is_to_change_beyond_tenfold_growth_or_hundredfold_shrinking(factor, advice):
    found = findings([lyapunov_record([0], top=lambda step: math.log(factor) / 20)])[0]
    assert found.advice.startswith(advice) if advice else found.advice is None


def test_a_plugins_scalar_is_told_from_first_to_last():
    assert findings([plugin_record([2, 10, 1500])])[0].text == "mine/norm went from 3 at step 2 to 1,501 at step 1,500."


def test_a_comparison_quotes_the_leader_and_the_runner_up():
    runs = [
        Run(name, [ending_with("val", psnr=psnr, resolved_frequency=reach)])
        for name, psnr, reach in (("a", 20.0, 8.0), ("b", 31.26, 2.0), ("c", 25.0, 4.0))
    ]
    text = words(*runs)
    assert "b is the best run on held-out data." in text
    assert "b leads in PSNR on held-out data (31.3 dB, against 25.0 dB)." in text
    assert "a leads in resolved on held-out data (up to frequency 8, against up to frequency 4)." in text


@pytest.mark.parametrize(
    ("key", "one", "other", "lead"),
    [
        ("psnr", 30.3, 30.0, None),
        ("psnr", 30.5, 30.0, "(30.5 dB, against 30.0 dB)"),
        ("total_error", 0.2, 0.208, None),
        ("total_error", 0.2, 0.22, "(20%, against 22%)"),
    ],
)
def test_runs_within_five_percent_of_error_are_level(key, one, other, lead):
    text = words(Run("a", [ending_with(**{key: one})]), Run("b", [ending_with(**{key: other})]))
    assert lead in text.split("a leads in")[1] if lead else "The runs are level" in text


def test_a_comparison_of_learning_times_needs_intervals_that_do_not_meet():
    steps = [0, 20, 50, 1000, 2000]
    text = words(Run("a", [spectrum_record(steps, (12, 5000))]), Run("b", [spectrum_record(steps, (15, 520))]))
    assert "learning frequency 5 (between steps 1,000 and 2,000, against not by step 2,000)" in text.split("b leads")[1]
    assert "learning frequency 1" not in text


def test_the_table_has_each_bands_error_under_its_middle_frequency():
    row = table(ending_with(band_error=[0.125, 0.25, 0.5, 0.75])).iloc[-1]
    assert [row[f"band_error_{middle}"] for middle in (1.4, 2.9, 5.7, 11)] == [0.125, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("method", "drift", "widen"), [("lfp", 0.04, True), ("lfp", 0.06, False), ("linearized", 0.04, False)]
)
def test_only_the_formulas_gap_without_drift_is_put_down_to_width(method, drift, widen):
    record = lfp_record(gap=lambda step: 0.2, drift=lambda step: drift)
    record.context["method"] = method
    assert said(record, "max_gap").advice.startswith("Widen") == widen


@pytest.mark.parametrize(("share", "still"), [(0.04, True), (0.06, False)])
def test_an_output_has_hardly_moved_within_a_twentieth_of_the_targets_spread(share, still):
    record = lfp_record([0, 100])
    record.context["fit_target"] = 10 * record.context["fit_target"]
    record.history[1]["fit"] = share * record.context["fit_target"]
    assert ("hardly moved, so its gap of 0.2%" in said(record, "max_gap").text) == still


@pytest.mark.parametrize(("depth", "top"), [(4, "0.5"), (5, "0.5, chaotic")])
def test_the_table_of_runs_names_a_regime_from_five_layers_on(depth, top):
    runs = [Run(name, [lyapunov_record([0], top=lambda step: 0.5, depth=depth)]) for name in "ab"]
    page = write_report(runs, "report.html").read_text(encoding="utf-8")
    assert page.split("<table>")[1].split("</table>")[0].count(f">{top}<") == 2


def test_a_lead_over_a_frequency_that_is_still_open_is_what_it_needs():
    order = said(spectrum_record([0, 20, 50, 170]), "low_first_share")
    assert order.text.endswith("frequency 5 needs at least 3 times as many steps as frequency 1.")


def test_peaks_are_named_in_the_units_of_the_bands():
    record = spectrum_record()
    record.context |= {"frequencies_given": True, "terms": [TERM | {"unit": {"kind": "period", "length": 48.0}}]}
    assert "period of 6.3 steps between steps 20 and 50" in said(record, "learned").text


def test_a_frequency_that_was_there_from_the_start_leads_one_that_had_to_be_learned():
    early, late = spectrum_record([0, 5000]), spectrum_record([0, 5000])
    early.history[0]["error"] = early.history[1]["error"]
    assert "learning frequency 5 (from the start, against between steps 0 and 5,000)" in (
        words(Run("a", [early]), Run("b", [late]))
    )
