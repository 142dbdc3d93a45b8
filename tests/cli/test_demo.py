import json
import re
from pathlib import Path

from lfp_lightning.cli import main
from lfp_lightning.record import load_records
from tests.callbacks.harness import largest


def test_the_demo_learns_the_low_frequency_first_when_its_forecast_says(capsys):
    assert main(["demo", "--run_dir", "demo", "--wandb", "disabled"]) == 0
    before, _, after = capsys.readouterr().out.partition("Run directory")
    records = {record.name: record.history for record in load_records("demo/readings.pt")}
    assert largest(reading["gap"] for reading in records["lfp"]) < 0.01

    steps = [reading["step"] for reading in records["spectrum"]]
    assert steps[:5] == [0, 1, 2, 3, 4]
    assert len(steps) == len(records["lyapunov"]) < 70
    low, high = (next(r["step"] for r in records["spectrum"] if r["error"][k] <= 0.1) for k in (0, 1))
    assert 10 * low < high

    rows = re.findall(r"at step ([\d,]+) +between steps ([\d,]+) and ([\d,]+) +agrees", after)
    assert len(rows) == 2
    for row, reached in zip(rows, (low, high), strict=True):
        forecast, earliest, latest = (int(number.replace(",", "")) for number in row)
        assert row[0] in before
        assert (earliest, latest) == (steps[steps.index(reached) - 1], reached)
        assert 0.98 * earliest <= forecast <= 1.02 * latest
    test_loss = json.loads(Path("demo/summary.json").read_text())["metrics"]["test/loss"]
    rmse, said = f"{(2 * test_loss) ** 0.5:.3g}", " ".join(after.split())
    assert f"held out (an RMSE of {rmse})." in said and f"the held-out RMSE is {rmse}, and should be" in said
    page = Path("demo/report.html").read_text(encoding="utf-8")
    assert f"came true: frequency 1 was due at step {rows[0][0]}, and was learned between steps {rows[0][1]} " in page
    assert 'data-key="forecast_and_outcome"' in page
