import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

from lfp_lightning.cli import main
from lfp_lightning.cli.fit_settings import FitSettings
from lfp_lightning.record import load_records

T = (np.arange(40) + 0.5) * (2 * math.pi / 40)
HEIGHT = np.sin(T) + np.sin(4 * T)


def forecast(*words):
    assert main(["forecast", *words, "--run_dir", "out"]) == 0
    return json.loads(Path("out/summary.json").read_text(encoding="utf-8"))


def function_table():
    with Path("out/function.csv").open(encoding="utf-8") as file:
        names, *rows = csv.reader(file)
    return names, np.array(rows, dtype=float)


def test_a_preset_prints_its_table_and_writes_a_config_that_trains_the_same(capsys):
    summary = forecast("--preset", "synthetic", "--momentum", "0.5", "--model.width", "512")
    low, high = (row["step"] for row in summary["frequencies"])
    assert 10 * low < high
    assert f" {high:,}\n" in capsys.readouterr().out
    assert Path("out/forecast.png").stat().st_size > 10_000
    settings = FitSettings(["--config", "out/config.yaml"])
    model, trainer = settings.model, settings.trainer_options()
    assert trainer["max_epochs"] == -1 and high < trainer["max_steps"] < 2 * high
    assert (model.lr, model.momentum, model.width) == (summary["lr"], 0.5, 512)


def test_a_pilots_config_trains_with_its_optimizer_until_its_forecast_is_due(capsys):
    network = ["--model", "CoordinateNet", "--model.hidden", "[32, 32]", "--model.scale", "2", "--model.lr", "3e-4"]
    summary = forecast(
        "--preset", "synthetic", *network, "--optimizer", "Adam", "--pilot_steps", "25", "--max_steps", "300"
    )
    assert "Adam at learning rate 0.0003" in capsys.readouterr().out
    assert Path("out/forecast.png").stat().st_size > 10_000
    off = ["--spectrum", "null", "--lfp", "null", "--lyapunov", "null", "--wandb", "disabled"]
    assert main(["fit", "--config", "out/config.yaml", "--run_dir", "run", *off]) == 0
    (record,) = load_records("run/readings.pt")
    errors = record.history[1]["band_error"]
    assert errors[errors.isfinite()].tolist() == pytest.approx([band["error"] for band in summary["bands"]], rel=1e-3)
    assert record.history[-1]["step"] > max(band["step"] or 0 for band in summary["bands"]) > 25


@pytest.mark.parametrize("options", [[], ["--standardize"]])
def test_a_csv_gives_the_function_in_its_own_units(options):
    rows = [f"{10 + h:.8f};{t:.8f}".replace(".", ",") for t, h in zip(T, HEIGHT, strict=True)]
    Path("wave.csv").write_text("\n".join(["höhe;t", *rows]), encoding="utf-8")
    summary = forecast("wave.csv", "--target", "höhe", *options)
    unit = T.std() if options else 1
    assert (summary["method"], summary["points"]) == ("lfp", 40)
    assert [row["frequency"] / unit for row in summary["frequencies"]] == pytest.approx([1, 4], rel=1e-3)
    names, table = function_table()
    assert names == ["t", "höhe"]
    assert table[:, 1] == pytest.approx(np.interp(table[:, 0], T, 10 + HEIGHT), abs=1e-3)


@pytest.mark.parametrize("options", [[], ["--standardize"]])
def test_a_monthly_series_is_forecast_with_its_periods_and_dates(options, capsys):
    levels = (math.sin(math.pi * m / 6) + math.sin(math.pi * m / 24) for m in range(96))
    rows = [f"{2000 + m // 12}-{m % 12 + 1:02},{level:.4f}" for m, level in enumerate(levels)]
    Path("series.csv").write_text("\n".join(["Month,Level", *rows]))
    assert forecast("series.csv", *options)["periods"] == ["4 years", "12 months"]
    said = capsys.readouterr().out
    assert "Month (in months since 2000-01-01)" in said
    assert "12 months" in said
    days = [line[:10] for line in Path("out/function.csv").read_text().splitlines()[1:]]
    assert (days[0], days[-1], days) == ("2000-01-01", "2007-12-01", sorted(days))


@pytest.mark.parametrize("command", ["forecast bad.csv", "fit --model MLP --data TableData --data.path bad.csv"])
def test_a_refused_table_prints_its_cause_alone(command, capsys):
    Path("bad.csv").write_text("t,y\n1,2\n2,\n3,4\n")
    assert main(command.split()) == 2
    cause = "bad.csv, line 3: the column 'y' has no value (1 of its 3 rows have none). Fill in or delete those rows."
    said = capsys.readouterr().err.replace(f"{Path.cwd()}/", "")
    assert said == f"lfp {command.split()[0]}: error: {cause}\n"


def test_an_npz_with_classes_and_another_model():
    np.savez("points.npz", x=T[:, None] - math.pi, y=(np.sin(T) > 0).astype(int))
    words = "--model MLP --model.hidden [32] --data.task classification --frequencies 1 --max_steps 200"
    summary = forecast("points.npz", *words.split())
    assert (summary["method"], summary["loss"]) == ("empirical", "cross_entropy")
    names, table = function_table()
    assert names[1:] == ["P(0)", "P(1)"]
    assert table[0, 2] > 0.9 > 0.1 > table[-1, 2]


def test_too_high_a_rate_is_an_answer_and_not_a_config():
    assert not forecast("--preset", "synthetic", "--lr", "1")["converges"]
    assert [path.name for path in Path("out").iterdir()] == ["summary.json"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Say what to forecast"),
        ("missing.csv", "no file"),
        ("--preset synthetic --target y", "belongs to a file"),
        ("--preset synthetic --threshold 10", "between 0 and 1"),
        ("--preset synthetic --optimizer Adam --lr_scheduler ConstantLR", "no --ckpt_path or --lr_scheduler"),
        ("--preset synthetic --pilot_steps 50", "needs an optimizer"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(words, message, capsys):
    assert main(["forecast", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
