"""Draw the README's picture from `lfp fit --preset image`: python scripts/forecast_picture.py RUN_DIR PICTURE"""

import argparse

import numpy as np
from matplotlib.axes import Axes

from lfp_lightning.record import Record
from lfp_lightning.report import load_run, style
from lfp_lightning.report.draw import draw_on
from lfp_lightning.report.views import charts
from lfp_lightning.report.views.forecast.readings import early_forecast


def show_network(axes: Axes, spectra: list[Record], step: float) -> None:
    """The network's picture at the snapshot nearest to ``step``, with the held-out pixels laid into its holes."""
    snapshots = [{r["step"]: r["scenes"][0] for r in record.history if r.get("scenes")} for record in spectra]
    nearest = min(set.intersection(*map(set, snapshots)), key=lambda found: abs(found - step))
    pixels = np.fmax.reduce([one[nearest].float().numpy() for one in snapshots])
    axes.imshow(pixels.clip(0, 1), cmap="gray", interpolation="nearest")
    axes.set_title(f"The network at step {nearest:,}", fontsize=11, loc="left")
    axes.set_axis_off()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("picture")
    arguments = parser.parse_args()

    records = load_run(arguments.run_dir).records
    forecast = next(record for record in records if record.kind == "forecast")
    spectra, early = [record for record in records if record.kind == "spectrum"], early_forecast(forecast)
    if early is None:
        parser.error("the run is too short to hold an early forecast")
    figure = style.new_figure(13.5, 4.2)
    first, middle, last = figure.subfigures(1, 3, width_ratios=(1, 2.3, 1), squeeze=False)[0]
    show_network(first.add_subplot(), spectra, early["step"])
    draw_on(middle.add_subplot(), next(chart for chart in charts(forecast) if chart.key == "beside_outcome"))
    show_network(last.add_subplot(), spectra, forecast.history[-1]["step"])
    figure.savefig(arguments.picture, dpi=110)


if __name__ == "__main__":
    main()
