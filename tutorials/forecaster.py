"""A forecaster in darts that misses its short period: python tutorials/forecaster.py"""

import argparse
from pathlib import Path

import numpy as np
from darts import TimeSeries
from darts.metrics import rmse
from darts.models import NHiTSModel

from lfp_lightning.callbacks import diagnostics

HORIZON, NOISE = 48, 0.1


def make_series(count: int, seed: int) -> list[TimeSeries]:
    """Cycles of 48, 12 and 4 steps, each series with phases of its own, and noise."""
    random, time = np.random.default_rng(seed), np.arange(3 * HORIZON)
    values = NOISE * random.standard_normal((count, len(time)))
    for period, height in ((48, 1.0), (12, 0.6), (4, 0.4)):
        values += height * np.sin(2 * np.pi * (time / period + random.random((count, 1))))
    return [TimeSeries.from_values(row.astype(np.float32)) for row in values]


def train(name: str, arguments: argparse.Namespace, *, pooling: tuple[int, ...]) -> float:
    """The error of forecasts on new series. Each stack sees its input pooled over that many steps."""
    model = NHiTSModel(
        input_chunk_length=2 * HORIZON,
        output_chunk_length=HORIZON,
        pooling_kernel_sizes=tuple((size,) for size in pooling),
        MaxPool1d=False,
        layer_widths=128,
        n_epochs=arguments.epochs,
        random_state=0,
        pl_trainer_kwargs={
            "callbacks": diagnostics(),
            "default_root_dir": arguments.folder / name,
            "accelerator": "cpu",
            "enable_model_summary": False,
            "enable_progress_bar": False,
        },
    )
    count = arguments.series
    model.fit(make_series(count, seed=0), val_series=make_series(count // 4, seed=1))
    test = make_series(count // 4, seed=2)
    forecasts = model.predict(HORIZON, [series[:-HORIZON] for series in test])
    return float(np.mean(rmse(test, forecasts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--folder", type=Path, default=Path("runs/forecaster"))
    arguments = parser.parse_args()

    before = train("pooled", arguments, pooling=(16, 8, 4))
    after = train("fine", arguments, pooling=(16, 4, 1))
    print(f"\nTest RMSE: {before:.3f} with every stack pooled, {after:.3f} with one that is not. The noise is {NOISE}.")


if __name__ == "__main__":
    main()
