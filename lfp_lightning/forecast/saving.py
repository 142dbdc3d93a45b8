"""A forecast on disk: summary.json, its figure, and the forecast function as a table."""

from pathlib import Path

import numpy as np
import torch

from lfp_lightning.core.files import write_csv, write_json
from lfp_lightning.forecast.figure import shown_inputs
from lfp_lightning.forecast.pilot_result import PilotForecast
from lfp_lightning.forecast.result import Forecast

_MAX_LISTED_FEATURES = 256  # more are an image's pixels, which nobody reads in a table


def save_forecast(
    forecast: Forecast | PilotForecast, directory: Path, *, data: object = None, steps: int | None = None
) -> list[str]:
    """Write the files and return their names. A ``TableData`` lends its column names and units to the table."""
    write_json(directory / "summary.json", forecast.to_dict())
    if isinstance(forecast, Forecast) and not forecast.converges:
        return ["summary.json"]
    figure = forecast.plot(steps) if isinstance(forecast, Forecast) else forecast.plot()
    files = ["forecast.png", "forecast.pdf"]
    for file in files:
        figure.savefig(directory / file, dpi=130)
    if isinstance(forecast, Forecast) and forecast.x[0].numel() <= _MAX_LISTED_FEATURES:
        files.append("function.csv")
        _save_function(forecast, directory / files[-1], data, steps)
    return ["summary.json", *files]


def _save_function(forecast: Forecast, path: Path, data: object, steps: int | None) -> None:
    x = shown_inputs((forecast.x, forecast.y), forecast.held_out)
    inputs, outputs = x.reshape(len(x), -1).double(), forecast.predict(x, steps)
    features = getattr(data, "feature_names", None) or [f"x{i}" for i in range(inputs.shape[1])]
    if forecast.loss == "cross_entropy":
        classes = getattr(data, "classes", None) or range(max(2, outputs.shape[1]))
        targets = [f"P({label})" for label in classes[-outputs.shape[1] :]]
    else:
        targets = getattr(data, "target_names", None) or [f"y{i}" for i in range(outputs.shape[1])]
    names = [*features, *targets]
    mean, deviation = inputs.new_tensor([getattr(data, "scaling", {}).get(name, (0.0, 1.0)) for name in names]).T
    columns = dict(enumerate((torch.cat([inputs, outputs], 1) * deviation + mean).T.tolist()))
    for name, axis in getattr(data, "time_axes", {}).items():
        columns[names.index(name)] = axis.texts(np.array(columns[names.index(name)]))
    write_csv(path, names, zip(*columns.values(), strict=True))
