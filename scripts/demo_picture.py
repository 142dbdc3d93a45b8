"""Draw the manual's picture of `lfp demo`: python scripts/demo_picture.py RUN_DIR docs/images/demo.png"""

import argparse
from dataclasses import replace

from lfp_lightning.record import Record
from lfp_lightning.report import load_run, style, summary
from lfp_lightning.report.chart import Chart
from lfp_lightning.report.draw import draw_on
from lfp_lightning.report.views import charts


def chart_at(record: Record, key: str, step: float, title: str) -> Chart:
    earlier = replace(record, history=[reading for reading in record.history if reading["step"] <= step])
    return replace(next(chart for chart in charts(earlier) if chart.key == key), title=title)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir")
    parser.add_argument("picture")
    arguments = parser.parse_args()

    records = {record.name: record for record in load_run(arguments.run_dir).records}
    spectrum, lfp = records["spectrum"], records["lfp"]
    early, last = 2 * float(summary([spectrum])["spectrum/learned_by_step_1"]), spectrum.history[-1]["step"]
    panels = [
        chart_at(lfp, "prediction", early, "First the slow wave"),
        chart_at(lfp, "prediction", last, "Then the fast one"),
        chart_at(spectrum, "peak_errors", last, "When each frequency is learned"),
    ]
    figure = style.new_figure(13.5, 3.6)
    for panel, chart in zip(figure.subfigures(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw_on(panel.add_subplot(), chart)
    figure.savefig(arguments.picture, dpi=120)


if __name__ == "__main__":
    main()
