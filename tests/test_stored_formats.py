"""The files in stored/ stand for what users have saved with a release. They are never regenerated."""

import lzma
import pickle
from pathlib import Path

import pytest
import torch

from lfp_lightning import report
from lfp_lightning.callbacks import Diagnostic, diagnostics
from lfp_lightning.cli import main
from lfp_lightning.report import load_run
from tests.callbacks.harness import BUILT_IN, fit, steps_of
from tests.stored_problems import PROBLEMS, train

STORED = Path(__file__).parent / "stored"
# Each is a list of callbacks after `fit`. The .pt beside it has the weights, and what that release itself gave.
PICKLES = sorted(path.name.removesuffix(".pkl.xz") for path in STORED.glob("pickle-*.pkl.xz"))

each_pickle = pytest.mark.parametrize("stem", PICKLES)


def test_a_checkpoint_of_format_1_resumes():
    """One epoch of the harness's run, with a twin."""
    diagnostics = [make(strict=True) for make in BUILT_IN]
    fit(diagnostics, ckpt_path=STORED / "format-1.ckpt")
    assert [steps_of(diagnostic) for diagnostic in diagnostics] == [[0, 3, 6]] * 3
    assert diagnostics[1].history[2]["gap"] > diagnostics[1].history[1]["gap"] > 0


def test_a_run_directory_of_format_1_is_reported_and_resumes():
    """Two steps of a narrow synthetic preset, with the closed form."""
    stored = STORED / "format-1-run"
    assert main(["report", str(stored), "--run_dir=page"]) == 0
    assert "Is it ordered or chaotic?" in Path("page/report.html").read_text(encoding="utf-8")
    assert main(["fit", f"--ckpt_path={stored}", "--trainer.max_epochs=2", "--run_dir=longer"]) == 0
    assert [steps_of(record) for record in load_run("longer").records] == [[0, 1, 2, 3, 4]] * 3


def test_a_run_directory_of_format_2_is_reported_and_resumes():
    """Two steps of a narrow synthetic preset, with a twin."""
    stored = STORED / "format-2-run"
    assert main(["report", str(stored), "--run_dir=page"]) == 0
    assert "Is it ordered or chaotic?" in Path("page/report.html").read_text(encoding="utf-8")
    assert main(["fit", f"--ckpt_path={stored}", "--trainer.max_epochs=2", "--run_dir=longer"]) == 0
    steps = {record.name: steps_of(record) for record in load_run("longer").records}
    assert steps["spectrum"] == steps["held_out"] == steps["lfp"] == [0, 1, 2, 3, 4]


def released(stem):
    return torch.load(STORED / f"{stem}.pt", weights_only=True)


def assert_same_values(found, expected, **tolerance):
    for key, value in expected.items():
        if isinstance(value, str):
            assert found[key] == value, key
        else:
            torch.testing.assert_close(found[key], value, equal_nan=True, msg=key, **tolerance)


def assert_holds(record, expected):
    assert (record.name, record.kind) == (expected["name"], expected["kind"])
    assert steps_of(record) == expected["steps"]
    assert {key: record.context[key] for key in expected["context"]} == expected["context"]
    if record.history:
        assert_same_values(record.history[-1], expected["last"], rtol=0, atol=0)


def test_a_checkpoint_of_format_2_is_reported():
    """Sixty steps under `diagnostics(lfp=True)`, with validation data: the run of pickle-2."""
    run = load_run(STORED / "format-2.ckpt")
    for record, expected in zip(run.records, released("pickle-2")["diagnostics"], strict=True):
        assert_holds(record, expected)
    assert "kernel" in [reading.get("method") for reading in run.records[2].history]
    assert "Diagnosis:" in report.describe(run)
    assert "Does it follow the linear theory?" in report.write_report(run, "page.html").read_text(encoding="utf-8")


def test_a_checkpoint_of_format_2_resumes_as_if_it_had_never_stopped():
    resumed, whole = (diagnostics(lfp=True, budget=None, strict=True) for _ in range(2))
    train("sines", resumed, 64, ckpt_path=STORED / "format-2.ckpt")
    train("sines", whole, 64)
    for one, other, stored in zip(resumed[:-1], whole[:-1], load_run(STORED / "format-2.ckpt").records, strict=True):
        # The reading at step 60 was taken only because that run ended, and may go.
        for found, expected in zip(one.history, stored.history[:-1], strict=False):
            assert_same_values(found, expected, rtol=0, atol=0)
        assert (one.failures, steps_of(one)[-1]) == ([], 64)
        keys = {"spectrum": ["band_error"], "forecast": ["band_error"], "lfp": ["gap"], "lyapunov": ["exponents"]}
        assert_same_values(one.history[-1], {k: other.history[-1][k] for k in keys[one.kind]}, rtol=1e-3, atol=1e-5)


def unpickled(stem):
    return pickle.loads(lzma.decompress((STORED / f"{stem}.pkl.xz").read_bytes()))


def beside_expected(callbacks, stem):
    assert len(callbacks) == released(stem)["callbacks"]
    ours = [callback for callback in callbacks if isinstance(callback, Diagnostic)]
    return list(zip(ours, released(stem)["diagnostics"], strict=True))


def pickled_again(callbacks):
    return pickle.loads(pickle.dumps(callbacks))


@each_pickle
def test_a_pickle_keeps_its_history_and_arguments_and_can_be_pickled_again(stem):
    for callbacks in (unpickled(stem), pickled_again(unpickled(stem))):
        for diagnostic, expected in beside_expected(callbacks, stem):
            assert_holds(diagnostic.record, expected)
            assert diagnostic.failures == []
            assert {name: getattr(diagnostic, name) for name in expected["arguments"]} == expected["arguments"]


@pytest.mark.parametrize("stem", ["pickle-1", "pickle-2"])
def test_a_pickle_is_plotted_and_reported(stem):
    used = [one for one, expected in beside_expected(unpickled(stem), stem) if expected["steps"]]
    for diagnostic in {one.kind: one for one in used}.values():
        assert list(diagnostic.table().reset_index()["step"]) == steps_of(diagnostic)
        assert diagnostic.plot()
    assert "Does it follow the linear theory?" in report.describe(report.Run(stem, [one.record for one in used]))


@each_pickle
def test_a_pickle_reads_and_predicts_as_its_release_did(stem):
    model, data, *_ = PROBLEMS[released(stem)["problem"]]()
    model.load_state_dict(released(stem)["weights"])
    for diagnostic, expected in beside_expected(pickled_again(unpickled(stem)), stem):
        if "predicted" in expected:
            torch.testing.assert_close(diagnostic.predict(data.tensors[0][:5], model), expected["predicted"])
        if "read" in expected:
            reading = diagnostic.read(model, None if diagnostic.name == "own_probe" else data.tensors)
            assert_same_values(reading, expected["read"], rtol=1e-3, atol=1e-5)


@each_pickle
def test_a_pickle_watches_a_new_fit_on_its_own_schedule(stem, capsys):
    callbacks = unpickled(stem)
    train(released(stem)["problem"], callbacks, 4)
    for diagnostic, expected in beside_expected(callbacks, stem):
        assert diagnostic.failures == []
        if "steps_of_a_new_fit" in expected:
            assert steps_of(diagnostic) == expected["steps_of_a_new_fit"], diagnostic.name
        elif expected["steps"]:  # One of `diagnostics()`, which chooses the steps between.
            assert (steps_of(diagnostic)[0], steps_of(diagnostic)[-1]) == (0, 4)
    assert ("Diagnosis:" in capsys.readouterr().out) == (not isinstance(callbacks[-1], Diagnostic))
    assert Path("stored-report.html").exists() == (stem == "pickle-2")
