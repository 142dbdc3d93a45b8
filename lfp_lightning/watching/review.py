"""When the referee is asked about a run's replays, and what its rulings mean for the diagnostics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from torch import nn

from lfp_lightning.observing.modes import Mode
from lfp_lightning.watching.budget import Budget
from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.referee import Referee


class Review:
    """Keeps a Watch's ``members`` to the run: in its mode, and with no readings that its own steps contradict.

    Rank 0 checks its own steps, alone, since the others may validate at other times or not at all.
    """

    def __init__(self, loop: Loop, members: Sequence[Member], budget: Budget) -> None:
        self._loop, self._members, self._budget = loop, members, budget
        self.referee = Referee(loop)
        self._follows_the_mode = False
        # There a real step depends on the other ranks, so one alone cannot repeat it.
        is_joint = loop.ranks.sharded or any(isinstance(one, nn.SyncBatchNorm) for one in loop.model.modules())
        self._checks = loop.trains and (loop.ranks.size == 1 or (loop.ranks.rank == 0 and not is_joint))

    def note_the_mode(self) -> None:
        """Call it where the module is in the mode that it trains in."""
        running = Mode.of(self._loop.model) if self._loop.trains else Mode()
        for member in self._members:
            member.data.running = running

    def _judged(self, split: str) -> list[Member]:
        """Those whose readings replay that split's step. The training step may stand in on held-out data."""
        return [m for m in self._members if m.observation and m.observation.script.evaluates == (split == "val")]

    def is_due(self, split: str) -> bool:
        return self._checks and self.referee.is_due(split) and bool(self._judged(split))

    def before_step(self, batch: object, batch_idx: int) -> None:
        """Open a case on the batch that is about to be trained on."""
        with self._forgiven("train"):
            self.note_the_mode()
            self.referee.before_step(batch, batch_idx)

    def before_unseen_step(self) -> None:
        """Open a case on the next step of a loop that shows only its loss."""
        observations = [member.observation for member in self._judged("train") if member.source != "val"]
        if observations and observations[0] is not None:
            with self._forgiven("train"):
                self.referee.before_unseen_step(observations[0].batches)

    def before_validation_step(self, batch: object, batch_idx: int) -> bool:
        """Open a case on the batch that is about to be validated, if one is due, and say whether it was."""
        if self.is_due("val") and (observation := self._judged("val")[0].observation):
            with self._forgiven("val"):
                self.referee.before_validation_step(observation.script, batch, batch_idx)
                return True
        return False

    def settle(self, split: str) -> None:
        """Have the open case judged, where the host is about to wait in any case."""
        if not self.referee.has_case(split) or not self._judged(split):
            return
        ruling = None
        with self._forgiven(split), guarded(self._loop):
            ruling = self.referee.rule(split)
        self._follows_the_mode |= bool(split == "train" and ruling and ruling.step and ruling.objection is None)
        for member in self._judged(split) if ruling else ():
            if ruling and ruling.objection is not None:
                member.overrule(ruling.objection)
            elif ruling:
                member.diagnostic.record.context["reproduced_until"] = ruling.step

    def follow_the_mode(self) -> None:
        """Once after each step that bore a replay out, keep the probes to the run's mode. Every rank must ask."""
        is_due, self._follows_the_mode = self._loop.ranks.agreed(self._follows_the_mode), False
        if is_due and self._judged("train"):
            with self._forgiven("train", alone=False), guarded(self._loop):
                for data in dict.fromkeys(member.data for member in self._judged("train")):
                    data.follow_the_mode()

    @contextmanager
    def _forgiven(self, split: str, *, alone: bool = True) -> Iterator[None]:
        with (
            self._judged(split)[0].failures.forgiven("Checking a replay failed"),
            self._budget.spending(None),
            self._loop.ranks.alone() if alone else nullcontext(),
        ):
            yield
