"""The three sentences that a report opens with: the diagnosis, the one thing to change and the forecast."""

from lfp_lightning.finding import DIVERGED, Finding
from lfp_lightning.report import training
from lfp_lightning.report.contents import Section
from lfp_lightning.report.run import Run

_MOST_OF_THE_LOSS = 0.9


def opening(run: Run, sections: list[Section]) -> dict[str, str]:
    """Each sentence that the readings support, under its title."""
    found = [finding for section in sections for finding in section.findings]
    diagnosis, forecast = _keyed(found, "diagnosis"), _keyed(found, "forecast")
    if training.diverged(run):  # All else is a symptom.
        if diagnosis and diagnosis.value == "unstable":
            return {"Diagnosis": diagnosis.text, "What to change": diagnosis.advice or DIVERGED}
        step = training.first_overflow(run)
        return {"Diagnosis": f"Training diverged{f' by step {step:,}' if step else ''}.", "What to change": DIVERGED}
    said = [*warnings(run, sections), forecast and forecast.text]
    sentences = {
        "Diagnosis": diagnosis and diagnosis.text,
        "What to change": diagnosis and (diagnosis.advice or ("Nothing." if diagnosis.value == "healthy" else None)),
        "Forecast": forecast and forecast.text,
    }
    if diagnosis is None and any(one.kind == "spectrum" and "stood_down" in one.context for one in run.records):
        # Whatever else was found, such as that a forecast came true, must not pass for a verdict.
        sentences = {"Diagnosis": "There is none, since the run's errors could not be read."}
    elif diagnosis is None and (first := next((finding for finding in found if finding.text not in said), None)):
        advice = next((finding.advice for finding in found if finding.advice), None)
        sentences = {"First finding": first.text, "What to try": advice} | sentences
    return {title: text for title, text in sentences.items() if text}


def warnings(run: Run, sections: list[Section]) -> list[str]:
    """What a reader must know before trusting the opening."""
    found = [f"{run.unfinished} The report shows the readings saved so far."] if run.unfinished else []
    # After a divergence, failed readings are no news.
    keys = ("stood_down",) if training.diverged(run) else ("stood_down", "failed_readings")
    found += [finding.text for section in sections for key in keys if (finding := _keyed(section.findings, key))]
    everything = [finding for section in sections for finding in section.findings]
    if unread := _keyed(everything, "unread"):
        return [*found, unread.text]
    explained = _keyed(everything, "explained")
    return [*found, explained.text] if explained and float(explained.value) < _MOST_OF_THE_LOSS else found


def _keyed(found: list[Finding], key: str) -> Finding | None:
    return next((finding for finding in found if finding.key.endswith(f"/{key}")), None)
