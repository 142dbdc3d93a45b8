"""The lines that a report opens with, which are the same in the terminal, the page, wandb and a notebook."""

import re
from collections.abc import Iterator

from lfp_lightning.finding import DIVERGED, Finding
from lfp_lightning.report import training
from lfp_lightning.report.contents import Section
from lfp_lightning.report.run import Run

CAVEATS = "Caveats"
_MOST_OF_THE_LOSS = 0.9


class Opening:
    """What is wrong and how surely, what to change, what more training would bring, and what was not read or checked.

    Attributes:
        lines: Each of these under its title.
        diagnosis: The finding that the first two tell, if there is one.
        forecast: That of the third.
        said: The sentences of findings that the lines hold, and that need no repeating.
    """

    def __init__(self, run: Run, sections: list[Section]) -> None:
        self._run, self._found = run, [finding for section in sections for finding in section.findings]
        self._spectra = [record for record in run.records if record.kind == "spectrum"]
        self._has_diverged = training.diverged(run)
        self.diagnosis = next(self._keyed("diagnosis"), None)
        self.forecast = None if self._has_diverged else next(self._keyed("going_on"), None)
        # A cause that was found without knowing of a divergence does not explain it.
        if self._has_diverged and self.diagnosis and not self._explains_divergence(self.diagnosis):
            self.diagnosis = None
        caveats = list(dict.fromkeys(self._caveats()))
        self.lines = self._verdict(caveats) | ({CAVEATS: _joined(caveats)} if caveats else {})
        told = [one for one in self._found if one in (self.diagnosis, self.forecast)] + [*self._keyed("stood_down")]
        self.said = {*self.lines.values(), *caveats, *(text for one in told for text in (one.text, one.advice) if text)}

    def _keyed(self, key: str) -> Iterator[Finding]:
        return (finding for finding in self._found if finding.key.endswith(f"/{key}"))

    def _explains_divergence(self, diagnosis: Finding) -> bool:
        was_seen = any(record.divergences() for record in self._spectra)
        return diagnosis.value == "unstable" or (was_seen and diagnosis.certainty == "proved")

    def _verdict(self, caveats: list[str]) -> dict[str, str]:
        if diagnosis := self.diagnosis:
            text, change = (
                diagnosis.text,
                diagnosis.advice or (DIVERGED if self._has_diverged else _no_change(diagnosis)),
            )
        elif self._has_diverged:
            step = training.first_overflow(self._run)
            text, change = f"Training diverged{f' by step {step:,}' if step else ''}.", DIVERGED
        elif self._spectra:
            # Whatever else was found, such as that a forecast came true, must not pass for a verdict.
            text, change = "There is none, since the run's errors could not be read.", "See the caveats."
        else:
            said = [*caveats, *(one.text for key in ("going_on", "stood_down") for one in self._keyed(key))]
            first = next((one.text for one in self._found if one.text not in said), None)
            advice = next((one.advice for one in self._found if one.advice), None)
            lines = {"First finding": first, "What to try": advice, "Forecast": self.forecast and self.forecast.text}
            return {title: line for title, line in lines.items() if line}
        return {"Diagnosis": text, "What to change": change, "Forecast": self._outlook()}

    def _outlook(self) -> str:
        if self.forecast:
            is_advised = self.diagnosis is not None and self.diagnosis.value == "still_learning"
            doubts = is_advised and self.forecast.value in ("no_gain", "harms")
            return self.forecast.text + " That does not bear out the advice to train on." * doubts
        if self._has_diverged:
            return "More training brings nothing after a divergence."
        if any(record.kind == "forecast" for record in self._run.records):
            return "The readings do not say what more training would bring."
        return "None was made. Use diagnostics(), or lfp fit --forecast LearningForecast."

    def _caveats(self) -> Iterator[str]:
        if self._run.unfinished:
            yield f"{self._run.unfinished} The report shows the readings saved so far."
        by_cause: dict[object, list[str]] = {}
        for finding in self._keyed("stood_down"):
            by_cause.setdefault(finding.value, []).append(finding.key.removesuffix("/stood_down"))
        for cause, names in by_cause.items():
            yield f"{' and '.join(names)} cannot read this model, and stood down. {cause}"
        if not self._has_diverged:  # After that, failed readings are no news.
            yield from (finding.text for finding in self._keyed("failed_readings"))
        if unread := next(self._keyed("unread"), None):
            yield unread.text
        elif (explained := next(self._keyed("explained"), None)) and float(explained.value) < _MOST_OF_THE_LOSS:
            yield explained.text
        yield from self._unchecked()

    def _unchecked(self) -> Iterator[str]:
        contexts = [record.context for record in self._spectra if record.history]
        if not self._spectra and self._run.records:
            yield "With no FrequencySpectrum, the run's errors were not read and nothing was diagnosed."
        sources = {context.get("probe_source") for context in contexts}
        if sources in ({"train"}, {"val"}) and not any("stood_down" in one.context for one in self._spectra):
            yield f"No {'held-out' if 'train' in sources else 'training'} data was read."
        if "train" in sources and not any("reproduced_until" in context for context in contexts):
            yield "No reading was checked against the real step's loss."
        for failed in (context.get("examination", {}).get("failed") for context in contexts):
            yield from [f"Some checks for faults could not be made ({failed[0]})."] if failed else []


def _joined(caveats: list[str]) -> str:
    """A remedy that several share is given once, after the last of them.

    >>> _joined(["A failed. Mend it.", "B failed. Mend it."])
    'A failed. B failed. Mend it.'
    """
    sentences = [sentence for caveat in caveats for sentence in re.split(r"(?<=\.) (?=[A-Z])", caveat)]
    return " ".join(reversed(dict.fromkeys(reversed(sentences))))


def _no_change(diagnosis: Finding) -> str:
    return "Nothing." if diagnosis.value == "healthy" else "The readings point to no change."
