"""Which of a run's diagnostics still read, as every rank knows it."""

from collections.abc import Sequence

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.watching.budget import Budget
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.ranks import RankError

_MISSING = "Rank {} does not have it. Give every rank the same diagnostics"


class Roster:
    """A diagnostic that stands down on one rank is still scheduled there, until the others have been told."""

    def __init__(self, loop: Loop, members: Sequence[Member], budget: Budget) -> None:
        self._loop, self._members, self._budget = loop, members, budget
        self._out: set[Member] = set()

    def active(self) -> list[Member]:
        """Those that still read, with the largest probes and the training data first, since others build on those."""
        is_alone = self._loop.ranks.size == 1
        active = (one for one in self._members if not (one.failures.stood_down if is_alone else one in self._out))
        return sorted(active, key=lambda m: (-m.diagnostic.default_probe_size, m.diagnostic.options.split == "val"))

    def agree(self) -> None:
        """Have each stand down on every rank, if it has on one or one lacks it. Every rank must ask."""
        if self._loop.ranks.size == 1:
            return
        own = {member.name: member.failures.reason for member in self._members}
        try:
            everyone, ends = zip(*self._loop.ranks.gather((own, self._loop.planned_steps())), strict=True)
            self._budget.agreed_end = ends[0]
        except RankError as error:
            everyone = (dict.fromkeys(own, str(error)),)
        for member in self.active():
            reasons = (theirs.get(member.name, _MISSING.format(rank)) for rank, theirs in enumerate(everyone))
            if reason := next(filter(None, reasons), None):
                self._out.add(member)
                if not member.failures.stood_down:
                    member.failures.record(NotApplicableError(reason), "It stood down on another rank")
                member.stop_following()
