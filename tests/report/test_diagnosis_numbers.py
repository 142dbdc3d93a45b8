"""Each number in a diagnosis, from readings whose errors are written out here."""

import math
import re

import pytest
import torch

from lfp_lightning.record import Record
from lfp_lightning.report import findings, summary
from tests.report.written_out import settling, spectrum


def both(training, held_out, **options):
    return [spectrum(training, **options), spectrum(held_out, "val", **options)]


def diagnosis(*records):
    (found,) = (finding for finding in findings(records) if finding.key.endswith("/diagnosis"))
    return found


def advised(*records):
    return {key.split("/advised_")[1]: value for key, value in summary(records).items() if "/advised_" in key}


def test_the_errors_are_those_of_the_last_readings():
    found = diagnosis(*both(settling(0.03), settling(0.07)))
    assert found.diagnosis == "healthy"
    assert "an error of 3% on the training data and 7% held out." in found.text


@pytest.mark.parametrize(("peak", "told"), [(1.0, (40.0, 24.1, 34.0)), (2.0, (46.0, 30.1, 40.0))])
def test_a_pictures_errors_are_told_as_psnr(peak, told):
    def picture(errors, source):  # Of a spread of 0.25, an error of 4% is a root mean square of 0.01.
        psnr = {"psnr": [20 * math.log10(peak / (error / 4)) for error in errors]}
        return spectrum(errors, source, columns=psnr, peak=peak, coordinates=True, interpolation_error=0.08)

    found = diagnosis(picture(settling(0.04), "train"), picture(settling(0.25), "val"))
    assert found.text.endswith(
        "a PSNR of {} dB on the training data and {} dB held out, where plain interpolation gives {} dB.".format(*told)
    )


def test_one_probe_of_both_splits_gives_each_its_own_error():
    splits = [torch.tensor(pair) for pair in zip(settling(0.02), settling(0.06), strict=True)]
    record = spectrum(settling(0.04), "train+val", columns={"split_errors": splits})
    assert "an error of 2% on the training data and 6% held out" in diagnosis(record).text


def test_a_residual_is_told_against_its_first_size():
    assert "a residual at 5% of its first size" in diagnosis(spectrum(settling(0.05), constant_target=True)).text


def test_an_equation_that_starts_out_met_is_told_with_its_conditions():
    sizes = [torch.tensor([0.0, 2.0])] + [torch.tensor([0.06, 0.08])] * 7  # together 0.1, from 2
    record = spectrum([1] + [9] * 7, terms=("equation", "edge"), columns={"term_sizes": sizes}, constant_target=True)
    assert "a residual at 5% of its first size" in diagnosis(record).text


@pytest.mark.parametrize(
    ("training", "held_out", "overfitting"), [(0.98, 0.71, True), (0.98, 0.75, False), (0.71, 0.98, False)]
)
def test_a_classifier_has_memorised_only_if_its_training_accuracy_is_far_ahead(training, held_out, overfitting):
    records = [
        spectrum(settling(0.5), source, columns={"accuracy": [0.1] + [accuracy] * 7})
        for source, accuracy in (("train", training), ("val", held_out))
    ]
    found = diagnosis(*records)
    assert (found.diagnosis == "overfitting") == overfitting
    assert f"an accuracy of {training:.1%} on the training data and {held_out:.1%} held out" in found.text
    assert advised(*records) == ({"data_factor": 4} if overfitting else {})


@pytest.mark.parametrize(
    ("training", "held_out", "overfitting"), [(0.2, 0.8, True), (0.5, 0.8, False), (0.2, 0.6, False), (0.8, 0.2, False)]
)
def test_a_regression_has_memorised_only_if_it_fits_and_carries_little_over(training, held_out, overfitting):
    assert (diagnosis(*both(settling(training), settling(held_out))).diagnosis == "overfitting") == overfitting


def test_overfitting_names_the_best_step_and_the_errors_then_and_now():
    records = both([1, 0.6, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02], [1, 0.7, 0.5, 0.36, 0.3, 0.35, 0.45, 0.55])
    found = diagnosis(*records)
    assert "best near step 130, with an error of 30%, and has worsened to 55%" in found.text
    assert "near step 130, as EarlyStopping on held_out/total_error" in found.advice
    assert advised(*records) == {"steps": 130}


@pytest.mark.parametrize(("held_out", "divisor"), [(0.3, 2), (0.5, 3), (0.7, 5)])
def test_too_rough_is_told_beside_interpolation_and_cured_in_proportion(held_out, divisor):
    records = both(settling(0.02), settling(held_out), coordinates=True, interpolation_error=0.2)
    found = diagnosis(*records)
    assert f"2% on the training data and {held_out:.0%} held out, where plain interpolation gives 20%." in found.text
    assert f" by {divisor}." in found.advice and found.advice.endswith("try_cures(build, train, val, max_steps=1000).")
    assert advised(*records) == {"scale_factor": 1 / divisor}


def test_an_error_as_low_as_the_points_allow_is_told_beside_interpolation():
    found = diagnosis(*both(settling(0.15), settling(0.24), coordinates=True, interpolation_error=0.2))
    assert found.diagnosis == "healthy"
    assert "15% on the training data and 24% held out, where plain interpolation gives 20%." in found.text


@pytest.mark.parametrize(
    ("errors", "said", "divisor", "rate"),
    [
        ([0.5, 1, 3, 2, 2, 2, 2, 2], "rose to 6 times its first value, and has ended with an error of 200%", 30, 0.02),
        (
            [2, 50, 9, 3, 1, 0.8, 0.6, 0.4],
            "25 times its first value, and has only come back to an error of 40%",
            10,
            0.06,
        ),
        ([1, 0.5, 0.2, 0.06, 0.05, 0.07, 0.4, 0.4], "an error of 5% at step 130, and is back at 40%", 3, 0.2),
    ],
)
def test_too_high_a_rate_is_told_by_what_it_did_and_lowered_from_its_highest(errors, said, divisor, rate):
    record = spectrum(errors, columns={"learning_rate": [0.1, 0.6] + [0.3] * 6})
    found = diagnosis(record)
    assert found.diagnosis == "unstable" and said in found.text
    assert found.advice.startswith(f"Divide the learning rate by {divisor}, from 0.6 to {rate}. ")
    assert advised(record) == {"rate_factor": 1 / divisor}


def test_a_divergence_is_dated_by_its_first_failed_reading():
    record = spectrum(settling(0.5), rate=3.0)
    record.failures += [{"step": step, "epoch": 0, "error": "FloatingPointError: NaN"} for step in (1500, 2000)]
    found = diagnosis(Record.from_state(record.to_state()))
    assert "by step 1,500." in found.text and "by 30, from 3 to 0.1." in found.advice


@pytest.mark.parametrize(
    ("rate", "advice", "change"),
    [
        (2e-7, "from 2e-07 to about 0.001.", {"rate": 0.001}),
        (3e-5, "by 10, from 3e-05 to 0.0003.", {"rate_factor": 10}),
    ],
)
def test_a_run_that_has_not_moved_is_told_its_steps_and_a_rate(rate, advice, change):
    record = spectrum([0.9] + [0.899] * 7, rate=rate)
    found = diagnosis(record)
    assert "in 1,000 steps: an error of 90% on the training data" in found.text and advice in found.advice
    assert advised(record) == change


@pytest.mark.parametrize(("main", "factor"), [(0.08, 100), (0.025, 1000), (0.001, 10_000)])
def test_a_neglected_term_is_given_the_weight_that_evens_the_squares(main, factor):
    sizes = [torch.tensor([3 * error, 5.0 if error == 1 else 4.0]) for error in settling(main)]
    record = spectrum(settling(main), terms=("equation", "edge"), columns={"term_sizes": sizes}, coordinates=True)
    found = diagnosis(record)
    assert f'80% of it is left, and only {100 * main:g}% of "equation".' in found.text
    assert f'the weight of "edge" by {factor:,}.' in found.advice
    assert advised(record) == {"weight_factor": factor}


@pytest.mark.parametrize(("total", "interpolation", "factor"), [(0.85, 0.1, 30), (0.5, 0.1, 5), (0.5, 0.4, 3)])
def test_too_smooth_names_the_stuck_bands_and_the_least_of_their_errors(total, interpolation, factor):
    options = {"bands": [0.05, 0.2, 0.7, 0.95], "coordinates": True, "interpolation_error": interpolation}
    records = both(settling(total), settling(total), **options)
    found = diagnosis(*records)
    assert found.diagnosis == "too_smooth" and "misses frequencies 4 to 16 by 70% or more." in found.text
    assert f"by {factor}, or add Fourier features that reach frequency 16." in found.advice
    assert advised(*records) == {"scale_factor": factor}


def test_a_missed_cycle_is_named_by_its_periods():
    series = {
        "axes": (1,),
        "unit": {"kind": "period", "length": 48.0},
        "band_edges": math.pi / 2 ** torch.arange(4.0, -1, -1),
    }
    record = spectrum(
        settling(0.6), bands=[0.05, 0.1, 0.9, 0.2], band_shares=torch.tensor([0.4, 0.05, 0.5, 0.05]), **series
    )
    assert "misses a strong cycle at periods of 4 to 8 steps by 90%." in diagnosis(record).text
    assert advised(record) == {"scale_factor": 4}


def test_a_missed_cycle_comes_before_a_narrow_layer_which_may_be_one_branch_of_several():
    def verdict(bands):
        series = {"axes": (1,), "unit": {"kind": "period", "length": 48.0}}
        record = spectrum(settling(0.6), bands=bands, band_shares=torch.tensor([0.4, 0.05, 0.5, 0.05]), **series)
        layers = [{"name": f"layer {n}", "gain": 1.0, "outputs": n, "is_constant": False} for n in (2, 48)]
        plain = {"error": 0.1, "linear": 0.1, "constant": 1.0, "within": 0.1, "bands": torch.full((4,), 0.1)}
        record.context["examination"] = {"settings": {"layers": layers}, "end": {"step": 1000, "baseline": plain}}
        return diagnosis(record).diagnosis

    assert (verdict([0.05, 0.1, 0.9, 0.2]), verdict([0.6] * 4)) == ("too_smooth", "too_small")


def test_a_run_that_has_worsened_is_not_healthy_for_being_near_interpolation():
    photograph = {"coordinates": True, "interpolation_error": 0.5}
    training, held_out = [1, 0.8, 0.6, 0.5, 0.4, 0.3, 0.2, 0.15], [1, 0.8, 0.6, 0.48, 0.48, 0.48, 0.54, 0.59]
    assert diagnosis(*both(training, held_out, **photograph)).diagnosis == "overfitting"


def test_held_out_data_with_no_error_to_read_is_not_asked_for_again():
    found = diagnosis(*both(settling(0.3), [math.nan] * 8))
    assert "no error could be read on its held-out data" in found.text and "targets vary" in found.advice


@pytest.mark.parametrize(
    ("key", "told"), [("accuracy", "an accuracy of 38.6%"), ("overlap", "a Dice overlap of 0.386")]
)
def test_a_classifiers_first_finding_is_its_score(key, told):
    found = findings([spectrum(settling(0.5), "val", columns={"accuracy": [0.9] * 8, key: [0.1] * 7 + [0.3861]})])
    assert (found[1].text, found[1].value) == (f"At step 1,000 it has {told} on held-out data.", 0.3861)
    assert told in found[0].text


def test_still_learning_gives_the_held_out_fall_and_steps_that_add_up():
    records = both([1, 0.95, 0.9, 0.8, 0.7, 0.55, 0.4, 0.2], [1, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.3])
    found = diagnosis(*records)
    assert "20% on the training data and 30% held out, and the held-out error fell by 40% over the second" in found.text
    more = int(re.search(r"about ([\d,]+) more steps", found.advice)[1].replace(",", ""))
    assert advised(*records) == {"steps": 1000 + more}
    # The error halves over the last 500 steps, or as the steps double. Either way it is at 10% within 1,000 more.
    assert 500 <= more <= 2000
