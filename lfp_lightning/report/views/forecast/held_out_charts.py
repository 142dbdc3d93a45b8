"""The held-out score with its forecasts, and the picture or curve that is expected."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from lfp_lightning.forecasting.going_on import expected_at, horizon
from lfp_lightning.history import as_array
from lfp_lightning.record import ForecastReading
from lfp_lightning.report import scenes, style
from lfp_lightning.report.axis import Axis, StepAxis
from lfp_lightning.report.chart import Chart, Series
from lfp_lightning.report.panel import Panel
from lfp_lightning.report.views.forecast.readings import (
    Forecasts,
    best_so_far,
    early_held_out_forecasts,
    with_held_out,
)
from lfp_lightning.wording import MEASURES

_RISING = ("psnr", "accuracy", "overlap")


def held_out_charts(record: Forecasts) -> Iterator[Chart]:
    if not (forecasts := with_held_out(record)):
        return
    name, last = record.context["held_out_measure"], forecasts[-1]
    measure, steps = MEASURES[name], as_array(record.context["held_out_steps"])
    until, scores = 2 * horizon(last["step"], last.get("planned_steps")), as_array(record.context["held_out_scores"])
    best, score, has_turned = best_so_far(record)
    early = early_held_out_forecasts(record)
    # The first steps' scores are far off, and would flatten the part that is forecast.
    shown = steps >= min([*early, last][0]["step"] / 4, best)
    series = [Series("Measured", steps[shown], measure.scale * scores[shown], style.NETWORK, "wide")]
    foot = measure.scale * float(np.nanmin(scores[shown]) if name in _RISING else np.nanmax(scores[shown]))
    series += [Series("Best step", [best] * 2, [measure.scale * score, foot], style.NETWORK, "dotted")] * has_turned
    for one, color in zip(early, style.SERIES[::2], strict=False):
        series += _fan(one, f"Forecast of step {one['step']:,}", color, int(steps[-1]), measure.scale, foot)
    series += _fan(last, "Latest forecast", style.PREDICTION, until, measure.scale, foot)
    label, is_log = f"Held-out {measure.name}", name not in _RISING
    label += " (log scale)" if is_log else f" ({measure.unit.strip()})" * bool(measure.unit)
    yield Chart(
        "held_out_ahead",
        f"The held-out {measure.name}, measured and forecast",
        "Each dashed line was computed at the step where it begins, and not changed since. Its fan should hold the "
        "outcome four times in five, and a dotted line marks the step that it named as the best.",
        StepAxis.over(np.append(steps[shown], until)),
        Axis(label, log=is_log),
        series,
    )


def _fan(reading: ForecastReading, label: str, color: str, until: int, scale: float, foot: float) -> Iterator[Series]:
    ahead = [step for step in reading["future_steps"].tolist() if step <= until]
    steps, keys = [reading["step"], *ahead], [f"held_out_score_forecast{end}" for end in ("", "_lower", "_upper")]
    middle, low, high = (scale * np.array([expected_at(reading, key, step) for step in steps]) for key in keys)
    yield Series(label, np.array(steps), middle, color, "dashed", band=(low, high))
    if (best := reading["best_step"]) in ahead:
        yield Series(
            f"Best step, as of {reading['step']:,}", [best] * 2, [middle[steps.index(best)], foot], color, "dotted"
        )


def expected_charts(record: Forecasts) -> Iterator[Chart]:
    """The last kernel's prediction beside the network's at that step."""
    if not (expected := record.context.get("expected_scenes")):
        return
    (now, then), parts = expected["steps"], list(expected["scenes"].values())
    names = f"At step {now:,}", f"Expected at step {then:,}"
    caption = f"What the kernel of step {now:,} expects, on the {' and '.join(expected['scenes'])} data."
    if not (len(parts) == 2 and scenes.share_a_domain(*parts)):
        parts, caption = parts[-1:], caption.replace("training and ", "")
    if parts[0]["kind"] in ("curve", "series"):
        yield _curves(parts, names, caption)
        return
    arrange, x, y = scenes.layout(parts[0])
    frames = zip(*((part["target"], *part["values"]) for part in parts), strict=True)
    target, present, later = (reduce(np.fmin, (arrange(as_array(one)) for one in frame)) for frame in frames)
    photograph, has_target = parts[0]["kind"] == "image", np.nan_to_num(target).any()
    limits, colormap = scenes.colour_range(target if has_target else present, photograph), style.COLORMAP
    pictures = [(names[0], present), (names[1], later), *[("Target", target)] * bool(has_target)]
    panels = [Panel(title, values, limits, None if photograph else colormap) for title, values in pictures]
    yield Chart("expected_scene", "The prediction to expect", caption, x, y, panels=panels)


def _curves(parts: list[dict[str, Any]], names: tuple[str, str], caption: str) -> Chart:
    x, target, values = (np.concatenate([as_array(p[key]) for p in parts], -1) for key in ("x", "target", "values"))
    order = x.argsort(kind="stable")
    series = [
        Series("Target", x[order], target[order], style.TARGET, "thin"),
        Series(names[0], x[order], values[0, order], style.NETWORK, "wide"),
        Series(names[1], x[order], values[1, order], style.PREDICTION, "dashed"),
    ]
    axis = Axis(parts[0]["axes"][0].capitalize())
    return Chart("expected_scene", "The prediction to expect", caption, axis, Axis("Output"), series)
