"""Findings of LyapunovExponents: ordered or chaotic, before and after training."""

import math
from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.interpret.wording import number, percent, plural, when
from lfp_lightning.report.readings import as_array, having

_RESCALE = "lfp_lightning.measure.rescale_to_exponent scales them to an exponent that you choose."
_EXTREME_GROWTH = math.log(100)  # over the whole depth; less than this is no reason to change an initialisation


def findings(record: Record) -> Iterator[Finding]:
    readings = [r for r in having(record, "exponents") if "regime" in r and not math.isnan(r["exponents"][0])]
    if not readings:
        return
    first, last = readings[0], readings[-1]
    if first["step"] == 0:
        yield Finding(
            "initial_regime",
            f"At initialisation the network was {_state(first)}.",
            first["regime"],
            advice=_remedy(first),
            details={"initial_top": _top(first)},
        )
    if last["step"] > 0:
        changes = [index for index in range(1, len(readings)) if readings[index - 1]["regime"] != last["regime"]]
        text = f"At step {last['step']:,} it is {_state(last)}."
        if changes:
            text += f" It became so {when(readings[changes[-1] - 1]['step'], readings[changes[-1]]['step'])}."
        yield Finding("final_regime", text, last["regime"], details={"final_top": _top(last)})
    yield from _dead_inputs(last)
    yield from _strongest_layer(record, last)


def _top(reading: Reading) -> float:
    return float(reading["exponents"][0])


def _state(reading: Reading) -> str:
    if not math.isfinite(_top(reading)):
        dead = np.flatnonzero(np.isneginf(as_array(reading.get("layer_growth", []))))
        layer = f"gets past layer {dead[0] + 1:,} of {reading['depth']:,}" if dead.size else "reaches the last layer"
        return f"dead: no change to an input of the probe {layer}"
    error = float(reading["standard_error"][0]) if "standard_error" in reading else math.nan
    exponent = number(_top(reading)) + (f" ± {number(error, 2)}" if 0 < error < math.inf else "")
    growth = _top(reading) * reading["depth"]
    decades = abs(growth) / math.log(10)
    factor = number(10**decades, 2) if decades < 6 else f"1e{decades:.0f}"
    return (
        f"{reading['regime']}: its top exponent is {exponent}, so through {plural(reading['depth'], 'layer')} the "
        f"strongest small change to the input {'grows' if growth > 0 else 'shrinks'} by a factor of about {factor}"
    )


def _remedy(initial: Reading) -> str | None:
    if initial["regime"] == "dead":
        return "Use wider layers, a small positive bias, or an activation that never goes flat, such as leaky ReLU."
    growth = _top(initial) * initial["depth"]
    if initial["regime"] == "chaotic" and growth > _EXTREME_GROWTH / 2:
        return f"Try smaller initial weights: a chaotic start tends to go with worse test accuracy. {_RESCALE}"
    if initial["regime"] == "ordered" and growth < -_EXTREME_GROWTH:
        return f"If training is slow, try larger initial weights: the network all but forgets its input. {_RESCALE}"
    return None


def _dead_inputs(reading: Reading) -> Iterator[Finding]:
    dead = reading.get("dead_fraction", 0)
    if 0 < dead < 1:
        yield Finding(
            "final_dead_fraction",
            f"For {percent(dead)} of the probe's inputs the signal dies on the way; the exponent describes the rest.",
            dead,
        )


def _strongest_layer(record: Record, reading: Reading) -> Iterator[Finding]:
    growth = as_array(reading.get("layer_growth", []))
    names = record.context.get("layer_names") or ()
    if reading["regime"] == "chaotic" and len(names) == len(growth) > 1 and np.isfinite(growth).all():
        name = names[growth.argmax()]
        factor = number(math.exp(growth.max()), 2)
        yield Finding("most_expanding_layer", f"Layer {name} amplifies most, by a factor of {factor}.", name)
