"""Which cures to try on a run: the diagnosis's first, and then a short general list."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lfp_lightning.cures.cure import Cure
from lfp_lightning.cures.restarts import (
    HoldRate,
    Repair,
    ScaleRate,
    ScaleWeights,
    SetWeightDecay,
    WeighTerm,
    ZeroGradients,
)
from lfp_lightning.cures.standardise import Standardise, Statistics
from lfp_lightning.cures.survey import Survey
from lfp_lightning.finding import Finding

Cures = tuple[Cure, ...]

# The mistakes in code that can be mended from outside the module.
_REPAIRS = {
    "output_range": ["no last activation", "sigmoid output"],
    "double_activation": ["no last activation"],
    "loss_shapes": ["squeezed output"],
    "too_much_dropout": ["less dropout"],
    "bad_initialisation": ["default initialisation"],
    "no_gradient": ["SiLU activations"],
}
_OFF_SCALE = 3.0
_LESSER_SHARE = 0.1


def candidates(survey: Survey, causes: Sequence[Finding]) -> tuple[list[Cures], list[Cures]]:
    """The diagnosis's cures, first all together if there are several, and the general ones."""
    advised = list({cure.name: cure for cause in causes for cure in advised_by(survey, cause)}.values())
    together = tuple({type(cure): cure for cure in advised[::-1]}.values())[::-1]
    first = [together] * (len(together) > 1) + [(cure,) for cure in advised]
    names, diagnoses = {cure.name for cure in advised}, {cause.diagnosis for cause in causes}
    return first, [(cure,) for cure in _general(survey, diagnoses) if cure.name not in names]


def advised_by(survey: Survey, cause: Finding) -> Iterator[Cure]:
    """The cures that make a cause's change, if any can."""
    change, layers = cause.change, survey.layers
    if change is None:
        return
    advised = change.advised if isinstance(change.advised, float | int) else None
    if change.kind == "rate" and (factor := change.factor or (advised and survey.rate and advised / survey.rate)):
        yield ScaleRate(factor)
    elif change.kind == "scale" and change.factor and layers.first:
        yield ScaleWeights(layers.first, change.factor)
    elif change.kind == "weight_decay" and survey.weight_decay:
        yield SetWeightDecay(change.factor or 0.0)
    elif change.kind == "standardise":
        yield from _standardising(survey, change.part or "both")
    elif change.kind == "term_weight" and change.part in survey.shares and change.factor:
        yield WeighTerm(str(change.part), change.factor)
    elif change.kind == "schedule":
        yield HoldRate(advised)
    elif cause.diagnosis == "stale_gradients":
        yield ZeroGradients()
    elif change.kind == "code":
        hows = (how for how in _REPAIRS.get(cause.diagnosis or "", ()) if how in layers.repairs)
        yield from (Repair(how, layers.repairs[how]) for how in hows)  # type: ignore[arg-type]


def _general(survey: Survey, diagnoses: set[str | None]) -> Iterator[Cure]:
    """The cures that suit any run like this one. The likeliest come first, since only a few are tried."""
    yield from _standardising(survey, "")
    yield from (ScaleRate(10), ScaleRate(0.1))
    if len(survey.shares) > 1 and survey.shares[lesser := min(survey.shares, key=survey.shares.__getitem__)] < 0.5:
        yield WeighTerm(lesser, 100 if survey.shares[lesser] < _LESSER_SHARE else 10)
    if survey.weight_decay:
        yield SetWeightDecay()
    if survey.weight_decay is not None and "overfitting" in diagnoses:
        yield SetWeightDecay(added=float(f"{min(1.0, 3 / (survey.rate * survey.steps or 1)):.1g}"))
    if survey.gain is not None and not 0.8 < survey.gain[1] < 1.25:
        yield ScaleWeights(*survey.gain, "every layer")
    if survey.layers.first:
        yield from (ScaleWeights(survey.layers.first, 5), ScaleWeights(survey.layers.first, 0.2))


def _standardising(survey: Survey, named: str) -> Iterator[Cure]:
    """The cure for the parts of the data that the diagnosis has ``named``, and for any that are far from standard."""
    parts = {"inputs": survey.layers.inputs, "targets": survey.layers.targets}
    chosen = [found if named in (part, "both") or _is_off_scale(found) else {} for part, found in parts.items()]
    if any(chosen):
        yield Standardise(*chosen)


def _is_off_scale(statistics: Statistics) -> bool:
    columns = [column for means, deviations in statistics.values() for column in zip(means, deviations, strict=True)]
    return any(not 1 / _OFF_SCALE < spread < _OFF_SCALE or abs(mean) > _OFF_SCALE * spread for mean, spread in columns)


def _fit_together(cures: Cures) -> bool:
    """Whether these can be combined. Another module, or an edited one, need not have the layers that ours name."""
    changes_module = any(type(cure) is not Repair and (cure.build or cure.edit) for cure in cures)
    return not (changes_module and any(isinstance(cure, ScaleWeights | Standardise | Repair) for cure in cures))


def offspring(ahead: Sequence[Cures]) -> list[Cures]:
    """What to try next, given the cures that are ahead of the run, the best first."""
    if not ahead:
        return [(ScaleRate(3),)]
    leader, *others = ahead
    kinds, last = {*map(type, leader)}, leader[-1]
    pairs = (leader + other for other in others if kinds.isdisjoint(map(type, other)))
    found = [pair for pair in pairs if _fit_together(pair)][:1]
    if isinstance(last, ScaleRate | ScaleWeights) and getattr(last, "what", "") != "every layer":
        found.append((*leader[:-1], replace(last, factor=last.factor * (3 if last.factor > 1 else 1 / 3))))
    if ScaleRate not in kinds:
        found.append((*leader, ScaleRate(3)))
    return found[:2]
