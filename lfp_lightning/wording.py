"""Numbers and lists as they read in a sentence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lfp_lightning.record import Record

_LISTED_UP_TO = 5
_SOURCES = {"train": " on the training data", "val": " on held-out data", "train+val": " over all possible inputs"}
_POINTS = {"train": "training points", "val": "held-out points", "train+val": "points, training and held-out"}


def number(value: float, digits: int = 3) -> str:
    """
    >>> number(-0.13518), number(12345.6), number(48), number(float("-inf"))
    ('−0.135', '12,346', '48', '−∞')
    """
    text = f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"
    return ("−" + text[1:] if text.startswith("-") else text).replace("inf", "∞").replace("nan", "NaN")


def percent(fraction: float) -> str:
    """
    >>> percent(0.0018), percent(0.384), percent(0.998), percent(1.0), percent(1e-9)
    ('0.18%', '38%', '99.8%', '100%', 'under 0.001%')
    """
    if 0 < fraction < 1e-5:
        return "under 0.001%"
    if fraction > 1e4:
        return "over 1,000,000%"
    return f"{number(100 * fraction, 3 if 0.99 < fraction < 1 else 2)}%"


@dataclass(frozen=True)
class Measure:
    """A score as a reader knows it: its ``name``, and its value times ``scale`` as ``digits`` and a ``unit``.

    >>> MEASURES["accuracy"](0.386), MEASURES["psnr"](9.04), MEASURES["rmse"](0.12345)
    ('38.6%', '9.0 dB', '0.123')
    """

    name: str
    digits: Callable[[float], str] = number
    unit: str = ""
    scale: float = 1.0

    def __call__(self, value: float) -> str:
        return self.digits(self.scale * value) + self.unit

    def said(self, value: float) -> str:
        """Such as "an accuracy of 38.6%"."""
        return f"{'an' if self.name[0] in 'aR' else 'a'} {self.name} of {self(value)}"


def _decimals(count: int) -> Callable[[float], str]:
    return lambda value: f"{value:.{count}f}".replace("-", "−") if abs(value) < 1e3 else number(value)


# By a reading's key. Every sentence, table and chart takes a score's digits from here.
MEASURES = {
    "psnr": Measure("PSNR", _decimals(1), " dB"),
    "accuracy": Measure("accuracy", _decimals(1), "%", 100),
    "overlap": Measure("Dice overlap", _decimals(3)),
    "rmse": Measure("RMSE"),
    "residual": Measure("RMS residual"),
    "loss": Measure("loss"),
}


def when(before: int | None, at: int) -> str:
    """An event that the reading at step ``at`` saw and the one at step ``before`` did not."""
    if before is None:
        return "from the start" if at == 0 else f"by the first reading, at step {at:,}"
    return f"at step {at:,}" if at - before <= 1 else f"between steps {before:,} and {at:,}"


def listed(items: Sequence[str]) -> str:
    """Items separated by semicolons, since they may hold commas."""
    if len(items) > _LISTED_UP_TO + 1:
        items = [*items[:_LISTED_UP_TO], f"and {len(items) - _LISTED_UP_TO} more"]
    return "; ".join(items)


def on_probe(record: Record) -> str:
    """Which data the readings were taken on, as the end of a clause."""
    return _SOURCES.get(record.context.get("probe_source", ""), "")


def probe_in_words(record: Record) -> str:
    """Such as "2,048 training points", or nothing if the record does not say."""
    size, points = record.context.get("probe_size"), _POINTS.get(record.context.get("probe_source", ""), "given points")
    return "" if size is None else f"{size:,} {points}"


def read_on(record: Record, drawn: int | None = None) -> str:
    """Such as " Read on 256 of 2,048 training points.", for a chart that shows ``drawn`` of them."""
    sample = f"{drawn:,} of " if drawn and drawn < record.context.get("probe_size", 0) else ""
    return f" Read on {sample}{probe}." if (probe := probe_in_words(record)) else ""


def in_words(label: str) -> str:
    """A peak's label as a noun.

    >>> in_words("5"), in_words("degree 3")
    ('frequency 5', 'degree 3')
    """
    return label if label.startswith(("degree", "period")) or " cycle" in label else f"frequency {label}"


def capitalised(label: str) -> str:
    return label[:1].upper() + label[1:]
