"""Quantile losses in darts and neuralforecast: the figures are those of the library's own median and loss."""

import numpy as np
import pytest
import pytorch_lightning as pl

from tests.callbacks.harness import QUIET
from tests.libraries.own_metrics import watched
from tests.libraries.set_ups import series


def test_darts():
    from darts import TimeSeries, metrics
    from darts.models import NBEATSModel
    from darts.utils.likelihood_models import QuantileRegression

    parts = TimeSeries.from_values(series(182)).split_before(99)
    forecasters = []

    def train(callbacks):
        settings = {"accelerator": "cpu", "callbacks": callbacks} | QUIET
        sizes = {"num_stacks": 2, "num_layers": 2, "layer_widths": 16, "batch_size": 16, "n_epochs": 5}
        likelihood = QuantileRegression([0.05, 0.5, 0.95])
        model = NBEATSModel(24, 12, likelihood=likelihood, random_state=0, pl_trainer_kwargs=settings, **sizes)
        forecasters.append(model.fit(parts[0], val_series=parts[1]))
        return model.model

    _, *spectra, _ = watched(train)
    for spectrum, part in zip(spectra, parts, strict=True):
        options = {"forecast_horizon": 12, "retrain": False, "last_points_only": False, "verbose": False}
        windows = forecasters[1].historical_forecasts(part, predict_likelihood_parameters=True, **options)
        squares = [metrics.mse(part, window, q=0.5) for window in windows]
        pinball = sum(metrics.mql(part, window, q=q) for window in windows for q in (0.05, 0.5, 0.95)) / len(windows)
        assert spectrum.history[-1]["term_sizes"].tolist() == pytest.approx([np.mean(squares) ** 0.5], rel=1e-4)
        assert spectrum.history[-1]["loss"] == pytest.approx(pinball / 2, rel=1e-4)  # darts' metric is doubled
        assert spectrum.context["terms"][0]["reads"] == "the median"


def test_neuralforecast():
    import pandas as pd
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.numpy import mqloss, rmse
    from neuralforecast.losses.pytorch import MQLoss
    from neuralforecast.models import NHITS

    frame, forecasters = pd.DataFrame({"unique_id": "a", "ds": np.arange(100), "y": series(100)}), []

    def train(callbacks):
        class Returning(pl.Callback):
            """neuralforecast trains deep copies of its callbacks."""

            def on_fit_end(self, trainer, _):
                for mine, trained in zip(callbacks, trainer.callbacks, strict=False):
                    vars(mine).update(vars(trained))

        sizes = {"mlp_units": 3 * [[16, 16]], "windows_batch_size": None, "max_steps": 20, "val_check_steps": 10}
        model = NHITS(
            1, 24, loss=MQLoss([80]), accelerator="cpu", callbacks=[*callbacks, Returning()], **sizes, **QUIET
        )
        forecasters.append(NeuralForecast([model], freq=1))
        forecasters[-1].fit(frame, val_size=20)
        return forecasters[-1].models[0]

    _, *spectra, _ = watched(train)
    for spectrum, ends in zip(spectra, (range(24, 80), range(80, 100)), strict=True):
        past = pd.concat([frame[:end].assign(unique_id=end) for end in ends])
        made, y = forecasters[1].predict(past), frame.y.to_numpy()[ends]
        quantiles = made[["NHITS-lo-80", "NHITS-median", "NHITS-hi-80"]].to_numpy()
        summed = 3 * mqloss(y, quantiles, np.array([0.1, 0.5, 0.9]))  # The metric is a mean over the quantiles.
        assert spectrum.history[-1]["term_sizes"].tolist() == pytest.approx([rmse(y, quantiles[:, 1])], rel=1e-4)
        assert spectrum.history[-1]["loss"] == pytest.approx(summed, rel=1e-4)
