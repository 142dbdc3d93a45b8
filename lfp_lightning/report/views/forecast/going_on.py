"""The answer to "is it worth going on?", in the measure that the user goes by."""

import math
from collections.abc import Callable, Iterator

from lfp_lightning.finding import Finding
from lfp_lightning.forecasting.going_on import expected_at, horizon
from lfp_lightning.record import ForecastReading
from lfp_lightning.report.views.forecast.findings import about
from lfp_lightning.report.views.forecast.readings import (
    Forecasts,
    best_so_far,
    early_held_out_forecasts,
    issued,
    with_held_out,
)
from lfp_lightning.report.views.parts import score_mark, shown
from lfp_lightning.wording import MEASURES, Measure, number

_LITTLE, _MUCH = 0.05, 0.2  # of the error
_OF_CLASSES = ("accuracy", "overlap")


def duration(seconds: float) -> str:
    """
    >>> duration(20), duration(70), duration(1000), duration(9000)
    ('under a minute', 'about 1 minute', 'about 17 minutes', 'about 2.5 hours')
    """
    if seconds < 45:
        return "under a minute"
    count, unit = (round(seconds / 60), "minute") if seconds < 5400 else (seconds / 3600, "hour")
    return f"about {number(count, 2)} {unit}{'s' * (count != 1)}"


def going_on(record: Forecasts) -> Iterator[Finding]:
    """What more training would bring, and how an early forecast of the best step turned out."""
    if forecasts := with_held_out(record):
        yield _held_out(record, forecasts[-1])
        yield from _best_step_outcome(record)
        if (reason := forecasts[-1].get("held_out_reason")) and reason != forecasts[-1].get("reason"):
            yield Finding("held_out_method", f"The held-out error is extrapolated, since {reason}.", "extrapolation")
    elif (forecasts := issued(record)) and math.isfinite(float(forecasts[-1].get("loss_forecast", [math.nan])[0])):
        yield from _training_loss(record, forecasts[-1])


def _held_out(record: Forecasts, last: ForecastReading) -> Finding:
    measure, step = MEASURES[record.context["held_out_measure"]], last["step"]
    twice = 2 * horizon(step, last.get("planned_steps"))
    errors, now = last["held_out_forecast"][last["future_steps"] <= twice], last["held_out_error"]
    least, final = float(errors.min()), float(errors[-1])
    best, best_score, has_turned = best_so_far(record)
    if least < (1 - _LITTLE) * now and last["best_step"] > step:
        value, lead = "helps", "More training should help" + " a little" * (least > (1 - _MUCH) * now)
        if last["best_step"] < twice and final > (1 + _LITTLE / 2) * least:
            peak = measure(expected_at(last, "held_out_score_forecast", int(last["best_step"])))
            lead += f" until about step {about(last['best_step'])} ({peak}), and then do harm"
    elif final > (1 + _LITTLE) * now:
        value, lead = "harms", "More training should do harm"
    else:
        value, lead = "no_gain", "More training should bring little" + " that is new" * (final < (1 - _LITTLE) * now)
    # A classifier's error also changes with how sure it is, so where its score says otherwise, that leads.
    classifies = record.context["held_out_measure"] in _OF_CLASSES
    if classifies and (by_score := _outlook_of_score(last, twice)) != value:
        how = "better" if value == "helps" else "worse"
        level = f"make its probabilities {how}, but hardly its {measure.name}"
        value, lead = by_score, "More training should " + {"helps": "help", "harms": "do harm"}.get(by_score, level)
    why = "where its probabilities were best" if classifies else "the best"
    past = f" ({measure(best_score)} at step {best:,}, {why})" if has_turned else ""
    ahead = _expected(record, last, measure, lambda end, at: expected_at(last, f"held_out_score_forecast{end}", at))
    guess = "" if last["held_out_method"] == "kernel" else ", to judge by the curve alone"
    text = f"{lead}{guess}: the held-out {measure.name} is {measure(last['held_out_score'])}{past}, and {ahead}."
    doubled = expected_at(last, "held_out_score_forecast", twice)
    details = {"best_step": last["best_step"], "doubled_held_out_score": doubled}
    scores = {at: expected_at(last, "held_out_score_forecast", at) for at in (step, twice // 2, twice)}
    scores |= {best: best_score} if has_turned else {}
    marks = [score_mark(measure, at, score) for at, score in scores.items()]
    return shown(Finding("going_on", text, value, details=details), "held_out_ahead", *marks)


def _outlook_of_score(last: ForecastReading, until: int) -> str:
    """What more training does to what an accuracy or an overlap lacks of 1."""
    wrong, now = 1 - last["held_out_score_forecast"][last["future_steps"] <= until], 1 - last["held_out_score"]
    return "helps" if wrong.min() < (1 - _LITTLE) * now else "harms" if wrong[-1] > (1 + _LITTLE) * now else "no_gain"


def _training_loss(record: Forecasts, last: ForecastReading) -> Iterator[Finding]:
    steps, loss = last["future_steps"].tolist(), MEASURES["loss"]
    if 2 * (end := horizon(last["step"], last.get("planned_steps"))) in steps:  # An earlier release looked less far.
        values = {
            "": last["loss_forecast"],
            "_lower": last["loss_forecast_lower"],
            "_upper": last["loss_forecast_upper"],
        }
        ahead = _expected(record, last, loss, lambda end, at: float(values[end][steps.index(at)]))
        text = f"No held-out error was read. The training loss is {number(last['loss'])}, and"
        marks = [score_mark(loss, last["step"], last["loss"])]
        marks += [score_mark(loss, at, float(values[""][steps.index(at)])) for at in (end, 2 * end) if at in steps]
        yield shown(Finding("going_on", f"{text} {ahead}.", "no_held_out_data"), "loss_ahead", *marks)


def _expected(record: Forecasts, last: ForecastReading, measure: Measure, value: Callable[[str, int], float]) -> str:
    """What to expect at the planned end and at twice that, each with its interval and the time that it takes."""
    step, pace = last["step"], record.context.get("seconds_a_step")
    end = horizon(step, last.get("planned_steps"))

    def clause(at: int, when: str) -> str:
        low, high = (measure.digits(measure.scale * value(side, at)) for side in ("_lower", "_upper"))
        interval = f" ({low} to {high})" if low != high else ""
        return f"{measure(value('', at))}{interval} {when}" + (f", in {duration(pace * (at - step))}" if pace else "")

    schedule = ", with the schedule stretched to match" * last.get("longer_schedule", False)
    if end == step:
        return f"should be {clause(2 * end, f'after twice the steps{schedule}')}"
    return (
        f"should be {clause(end, f'at the planned {end:,} steps')}, and {clause(2 * end, f'at twice that{schedule}')}"
    )


def _best_step_outcome(record: Forecasts) -> Iterator[Finding]:
    (best, score, has_turned), early = best_so_far(record), early_held_out_forecasts(record)
    measure, last = MEASURES[record.context["held_out_measure"]], record.history[-1]["step"]
    if not early or (not has_turned and early[-1]["best_step"] >= last):
        return
    said = [
        f"at about step {about(one['best_step'])}"
        if one["best_step"] < math.inf
        else f"beyond step {int(one['future_steps'][-1]):,}"
        for one in early
    ]
    text = f"The forecast of step {early[0]['step']:,} put the least held-out error {said[0]}"
    text += f", and that of step {early[1]['step']:,} {said[1]}." if early[1:] else "."
    came = f"It was at step {best:,}, with {measure(score)}" if has_turned else f"It had not turned by step {last:,}"
    details = {"best_step_measured": best}
    finding = Finding("best_step_foretold", f"{text} {came}.", early[-1]["best_step"], details=details)
    yield shown(finding, "held_out_ahead", *[score_mark(measure, best, score)] * has_turned)
