"""One diagnosis for a run, from its spectra on training and held-out data together."""

from collections.abc import Sequence

from lfp_lightning.diagnosis import generalisation, optimisation, progress
from lfp_lightning.diagnosis.evidence import gather
from lfp_lightning.diagnosis.verdict import verdict
from lfp_lightning.finding import Finding
from lfp_lightning.record import Record

# The first that applies is the diagnosis: a cause comes before what it would cause.
_RULES = (
    optimisation.unstable,
    optimisation.not_learning,
    optimisation.term_imbalance,
    generalisation.too_rough,
    generalisation.overfitting,
    generalisation.healthy,
    progress.too_smooth,
    progress.misses_a_cycle,
    progress.still_learning,
)
_FEWEST_STEPS, _FEWEST_READINGS = 10, 4


def diagnose(records: Sequence[Record]) -> Finding | None:
    """The run's diagnosis, keyed under its training spectrum's name; None if no spectrum was read during training."""
    evidence = gather(records)
    if evidence is None:
        return None
    found = optimisation.diverged(evidence)
    if found is None and not evidence.step:
        return None
    if found is None and (evidence.step < _FEWEST_STEPS or len(evidence.train.error.steps) < _FEWEST_READINGS):
        found = generalisation.healthy(evidence) or verdict(
            None,
            f"The network has {evidence.scores()}, but there are too few readings to say where it is going.",
            f'Train for at least {_FEWEST_STEPS} steps, and read more often, with schedule="log".',
        )
    found = found or next(filter(None, (rule(evidence) for rule in _RULES)), None) or progress.undecided(evidence)
    return found.under(evidence.train.record.name)
