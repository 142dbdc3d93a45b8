"""Findings of LyapunovExponents: ordered or chaotic, before and after training."""

import math
from collections.abc import Iterator

import numpy as np

from lfp_lightning.record import Reading, Record
from lfp_lightning.report.interpret.finding import Finding
from lfp_lightning.report.readings import as_array, having, starts_constant
from lfp_lightning.report.wording import number, percent, when

_RESCALE = "lfp_lightning.measure.rescale_to_exponent scales them to an exponent that you choose."
_REVIVAL = "Lower the learning rate: training killed the signal, as large steps can do to ReLU layers."
_DEEP = 5  # layers
_EXTREME_GROWTH = math.log(100)  # over the whole depth; less than this is no reason to change an initialisation


def findings(record: Record) -> Iterator[Finding]:
    readings = [r for r in having(record, "exponents") if "regime" in r and not math.isnan(r["exponents"][0])]
    if not readings:
        return
    first, last = readings[0], readings[-1]
    if first["step"] == 0:
        if starts_constant(record):
            text, advice = (
                "The output starts constant, so there is no exponent until training begins.",
                None,
            )
        else:
            text, advice = f"At initialisation {_state(first, verdict=first is last)}.", _remedy(first)
        yield Finding("initial_regime", text, first["regime"], advice=advice, details={"initial_top": _top(first)})
    if last["step"] > 0:
        text = f"At step {last['step']:,} {_state(last, verdict=True)}."
        others = [index for index, reading in enumerate(readings) if reading["regime"] != last["regime"]]
        if others and (last["depth"] >= _DEEP or last["regime"] == "dead"):
            text += (
                f" It turned {last['regime']} {when(readings[others[-1]]['step'], readings[others[-1] + 1]['step'])}."
            )
        advice = _REVIVAL if last["regime"] == "dead" and others else None
        yield Finding("final_regime", text, last["regime"], advice=advice, details={"final_top": _top(last)})
    yield from _dead_inputs(last)
    yield from _strongest_layer(record, last)


def _top(reading: Reading) -> float:
    return float(reading["exponents"][0])


def _state(reading: Reading, verdict: bool) -> str:
    """A shallow network's regime is named only in the last word on it, the ``verdict``, and with a warning."""
    depth, regime = reading["depth"], reading["regime"]
    if not math.isfinite(_top(reading)):
        dead = np.flatnonzero(np.isneginf(as_array(reading.get("layer_growth", []))))
        layer = f"gets past layer {dead[0] + 1:,} of {depth:,}" if dead.size and depth > 1 else "reaches the output"
        return f"the network is dead: no small change to the input {layer}"
    error = float(reading["standard_error"][0]) if "standard_error" in reading else math.nan
    exponent = number(_top(reading)) + (f" ± {number(error, 2)}" if 5e-4 <= error < math.inf else "")
    decades = _top(reading) * depth / math.log(10)
    factor = number(10 ** abs(decades), 2) if abs(decades) < 6 else f"1e{abs(decades):.0f}"
    effect = "keeps its size" if factor == "1" else f"{'grows' if decades > 0 else 'shrinks'} about {factor}-fold"
    way = f"over {depth:,} layers" if depth > 1 else "on its way to the output"
    change = f"a small change to the input {effect} {way} (top exponent {exponent})"
    if depth >= _DEEP:
        return f"the network is {regime}: {change}"
    return f"{change}. That counts as {regime}, but with so few layers the label says little" if verdict else change


def _remedy(initial: Reading) -> str | None:
    if initial["regime"] == "dead":
        return "Use wider layers, a small positive bias, or an activation that never goes flat, such as leaky ReLU."
    growth = _top(initial) * initial["depth"] if initial["depth"] >= _DEEP else 0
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
            f"For {percent(dead)} of the inputs read, the signal dies on the way; the exponent describes the rest.",
            dead,
        )


def _strongest_layer(record: Record, reading: Reading) -> Iterator[Finding]:
    growth = as_array(reading.get("layer_growth", []))
    names = record.context.get("layer_names") or ()
    if growth.sum() > _EXTREME_GROWTH / 2 and len(names) == len(growth) > 1 and np.isfinite(growth).all():
        name = names[growth.argmax()]
        factor = number(math.exp(growth.max()), 2)
        yield Finding("most_expanding_layer", f"The layer that amplifies most is {name}, {factor}-fold.", name)
