"""Where a run's own forecast enters its diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass

from lfp_lightning.record import Record


@dataclass(frozen=True)
class Outlook:
    """What a forecast expects of the bands that are still open on the training data.

    Attributes:
        more_steps: The further steps after which they should be learned, or None if they are stuck: not expected
            to be learned as far as the forecast looks.
    """

    more_steps: int | None


def outlook(records: Sequence[Record]) -> Outlook | None:
    """The outlook in a record's ``context["outlook"]``. With none, the diagnosis extrapolates the error itself."""
    return next((Outlook(**record.context["outlook"]) for record in records if record.context.get("outlook")), None)
