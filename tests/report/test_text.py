"""The opening, the verdict on several runs, and the terminal's report."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from lfp_lightning.data import SyntheticData
from lfp_lightning.models import MLP
from lfp_lightning.record import Record
from lfp_lightning.report import Finding, Run, describe, load_run, write_report
from lfp_lightning.runs import DivergedError, train
from tests.report.records import lfp_record, lyapunov_record, spectrum_record


def words(*runs, **options):
    return " ".join(describe(runs, **options).split())


def saying(*findings):
    return Record("mine", context={"findings": [dataclasses.asdict(finding) for finding in findings]})


def scored(name, **metrics):
    return Run(name, [], metrics=metrics)


def test_the_report_opens_with_the_diagnosis_the_change_and_the_forecast():
    record = saying(
        Finding("other", "Something else.", 1, advice="Do another thing."),
        Finding("going_on", "It will not improve.", 1),
        Finding("diagnosis", "It is too smooth.", "too_smooth", advice="Triple the scale."),
    )
    run = Run("run", [lfp_record(), record])
    opening = "Diagnosis: It is too smooth. What to change: Triple the scale. Forecast: It will not improve."
    assert words(run).startswith(opening)
    assert words(run, most_findings=0).split(" Caveats: ")[0] == opening


def test_after_a_divergence_the_opening_says_nothing_else():
    run = Run("run", [saying(Finding("diagnosis", "It is fine.", "healthy"))], metrics={"train/loss": math.inf})
    assert words(run, most_findings=0).startswith("Diagnosis: Training diverged. What to change: Lower the")


def test_each_finding_comes_with_its_data_and_its_advice():
    chaotic, left = lyapunov_record(top=lambda step: 0.5), lfp_record(gap=lambda step: 0.2)
    chaotic.context |= {"probe_size": 32, "probe_source": "train"}
    left.context |= {"probe_size": 1024, "probe_source": "val"}
    text = words(Run("run", [spectrum_record(), chaotic, left]))
    assert "theory? Read on 1,024 held-out points: - The network left" in text
    assert "chaotic? Read on 32 training points: - At initialisation" in text
    assert "Advice: Try smaller initial weights" in text


def test_held_out_figures_decide_and_each_run_is_credited_with_its_lead():
    text = words(scored("big", train_loss=0.01, val_acc=0.6), scored("small", train_loss=0.2, val_acc=0.9))
    assert "small is the better run on held-out data." in text
    assert "small leads in validation accuracy (90.0%, against 60.0%)." in text
    assert "big leads in training loss (0.01, against 0.2)." in text


@pytest.mark.parametrize("seed", range(10))
def test_a_run_is_called_best_only_if_it_leads_every_other_by_five_percent(seed):
    random = np.random.default_rng(seed)
    losses = random.choice([-1, 1]) * random.uniform(1, 1.25, 3)
    text = words(*(scored(f"run{index}", val_loss=loss) for index, loss in enumerate(losses)))
    lowest, second, _ = np.sort(losses)
    clear = second - lowest > 0.05 * abs(second + lowest) / 2
    assert [f"run{index} is the best run" in text for index in range(3)] == list((losses == lowest) & clear)


def test_mixed_results_name_no_winner():
    text = words(scored("a", val_loss=0.1, val_acc=0.6), scored("b", val_loss=0.2, val_acc=0.9))
    assert "No run is best in everything" in text


def test_a_diverged_run_wins_nothing_with_its_last_good_reading():
    fast = Run("fast", [spectrum_record(times=(1, 2))], metrics={"train/loss": math.nan})
    text = words(fast, Run("slow", [spectrum_record(times=(50, 9000))]), Run("usual", [spectrum_record()]))
    assert "usual is the better run, with no held-out figure to go by." in text
    assert "Not ranked, having diverged: fast." in text
    assert "fast leads" not in text


def test_an_unfair_comparison_says_so():
    other = spectrum_record([0, 100])
    other.context["fit_target"] = 2 * other.context["fit_target"]
    text = words(Run("a", [spectrum_record()]), Run("b", [other]))
    assert "number of steps: a 5,000; b 100." in text
    assert "differ in their data" in text
    assert "differ" not in words(Run("a", [spectrum_record()]), Run("b", [spectrum_record(times=(5, 50))]))


def test_the_table_writes_numbers_as_the_text_does_and_calls_no_healthy_network_dead():
    constant_at_first = lyapunov_record(top=lambda step: 0.5 if step else -math.inf, depth=1)
    runs = [Run(name, [lfp_record(drift=lambda step: 6.22), constant_at_first]) for name in "ab"]
    table = write_report(runs, "report.html").read_text(encoding="utf-8").split("<table>")[1].split("</table>")[0]
    assert table.count(">622%<") == 2
    assert "dead" not in table
    assert "final_kernel_drift" not in table


def test_an_accuracy_in_percent_is_not_scaled_again():
    assert "validation accuracy 85.0%" in words(scored("run", val_acc=85.0))


@pytest.mark.parametrize(
    ("learned", "steps", "result"),
    [
        ([28, 1198], [0, 20, 50, 1000, 2000], "came true"),
        ([28, 500], [0, 20, 50, 1000, 2000], "missed"),
        ([28, None], [0, 20, 50, 1000, 2000], "missed"),
        ([28, 500], [0, 20, 50, 1000], "missed"),
        ([28, 1198], [0, 20, 50, 1000], "is still open"),
    ],
)
def test_a_forecast_made_before_training_is_held_against_the_readings(learned, steps, result):
    record = spectrum_record(steps)  # 10% at steps 27.6 and 1,197.3
    record.context["expected"] = {"learned": learned, "steps": torch.arange(2), "error": torch.ones(2, 2)}
    assert f"- The forecast made before training {result}:" in words(Run("run", [record]))


def test_one_overflow_that_training_recovered_from_is_no_divergence():
    record = spectrum_record([0, 10, 1000])
    record.failures = [{"step": 20, "epoch": 0, "error": "FloatingPointError: the outputs hold NaN"}]
    assert "Training diverged" not in words(Run("run", [record]))
    record.history.pop()
    assert words(Run("run", [record])).startswith("Diagnosis: Training diverged by step 20.")


def test_a_run_that_was_stopped_at_nan_says_so_with_no_reading_to_show_it():
    with pytest.raises(DivergedError):
        train(
            MLP(1, hidden=[8], optimizer="sgd", lr=1e9), SyntheticData(), run_dir="run", wandb="disabled", max_epochs=1
        )
    assert load_run("run").diverged
    assert "Diagnosis: Training diverged" in words(load_run("run"))
