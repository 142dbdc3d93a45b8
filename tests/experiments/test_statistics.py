import numpy as np
import pytest
from scipy import stats

from lfp_lightning.experiments.statistics import Evidence, Verdicts, estimates, means, means_at_most, proportions


def test_p_values_agree_with_scipy():
    samples = np.random.default_rng(0).normal(0.5, 1, 12)
    assert means(samples, 0.1).p_value == pytest.approx(stats.ttest_1samp(samples, 0.1).pvalue)
    assert means_at_most(samples, 0.1).p_value == pytest.approx(
        stats.ttest_1samp(samples, 0.1, alternative="greater").pvalue
    )
    assert proportions(30, 100, 0.5).p_value == pytest.approx(stats.binomtest(30, 100).pvalue)
    assert proportions(30, 100, 0.2, side="at most").p_value == pytest.approx(
        stats.binomtest(30, 100, 0.2, "greater").pvalue
    )


def test_many_comparisons_keep_the_false_alarm_rate():
    noise = np.random.default_rng(0).normal(size=(1000, 30))
    alarms = np.mean([estimates(row, 0, 1).p_value < 0.1 for row in noise])
    assert alarms == pytest.approx(1 - (1 - 0.1 / 30) ** 30, abs=4 * 0.3 / 1000**0.5)


def test_the_worst_comparison_is_reported_and_an_allowance_excuses_it():
    evidence = estimates([1.0, 2.5], [1.1, 2.0], 0.1)
    assert (evidence.measured, evidence.expected) == (2.5, 2.0) and evidence.p_value < 1e-5
    assert estimates([1.0, 2.5], [1.1, 2.0], 0.1, allowance=0.5).p_value == 1


def test_checks_share_the_rate_and_a_control_must_be_rejected():
    verdicts = Verdicts()
    for p_value in (2e-4, 3e-4):
        verdicts.holds("true", Evidence(0, 0, p_value))
        verdicts.control("false", Evidence(0, 0, p_value))
    assert [check.passed for check in verdicts.checks()] == [False, True, True, False]


def test_a_measurement_of_nan_passes_nothing():
    verdicts = Verdicts()
    verdicts.holds("true", means([1.0, np.nan], 0))
    verdicts.control("false", means([1.0, np.nan], 0))
    assert not any(check.passed for check in verdicts.checks())
