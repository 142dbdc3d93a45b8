"""Taking the readings of one step, on probes that are replayed once for all of them."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from lfp_lightning.core.calling import device_of
from lfp_lightning.core.sharding import whole
from lfp_lightning.record import Cause, Reading
from lfp_lightning.watching.budget import Budget
from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.member import Member, Occasion
from lfp_lightning.watching.memory import MOST_PIECES, free, is_limited, try_a_step
from lfp_lightning.watching.options import Options
from lfp_lightning.watching.publisher import Publisher
from lfp_lightning.watching.ranks import cause_of
from lfp_lightning.watching.run_data import RunData

T = TypeVar("T")
_NO_ROOM = "A training step would not fit in memory beside the probes. Pass a smaller probe_size"
_COSTLY, _NOTICEABLE_SECONDS = 0.25, 1.0


class Reader:
    """What all the readings of a run share: its data, its budget and its loggers.

    Attributes:
        data: One for each way in which the diagnostics' arguments pair inputs and targets; as a rule, one.
    """

    def __init__(self, loop: Loop, budget: Budget) -> None:
        self.loop, self.budget, self.publisher = loop, budget, Publisher(loop)
        self.data: dict[tuple[int, ...], RunData] = {}
        self._sums: Tensor | None = None
        self._sums_read: Tensor | None = None

    def data_for(self, options: Options) -> RunData:
        key = (id(options.unpack), id(options.forward), id(options.target))
        return self.data.setdefault(key, RunData(self.loop, options))

    @contextmanager
    def at_one_step(self) -> Iterator[None]:
        """A block in which the weights stand still, so that what is seen on a probe can be shared."""
        try:
            yield
        finally:
            self.forget()
            for run in self.loop.wandb:
                run.flush()

    def forget(self) -> None:
        """Let go of what was seen. After a failure too, since one rank may hold what another has lost."""
        self._sums = None
        for data in self.data.values():
            data.forget()

    def take(self, member: Member, occasion: Occasion) -> None:
        """Read, record and publish. A failure is recorded."""
        record, spent = member.diagnostic.record, self.budget.spent
        reading, failed, member.occasion = None, len(record.failures), occasion
        member.last_needed = member.last_needed if occasion.is_extra else occasion.step
        with member.failures.forgiven("A reading failed"):
            reading = self.in_pieces_that_fit(member, partial(self.measure, member))
        if member.failures.stood_down:
            member.stop_following()
        if reading is not None:
            record.history.append(reading)
            self._sums_read = self._sums
            if occasion.is_extra and member.diagnostic.informs_verdict:
                record.context.setdefault("extra_steps", []).append(occasion.step)
        if len(record.failures) > failed:
            self.forget()
        if self.loop.ranks.agreed(reading is not None or len(record.failures) > failed):
            self.publisher.reading(member, reading)
        member.seconds += self.budget.spent - spent
        self._mention_cost(member)

    def in_pieces_that_fit(self, member: Member, work: Callable[[], T]) -> T:
        """``work()``, and if memory runs out, again on half as many rows at a time. Later readings keep to those."""
        while True:
            try:
                return work()
            except Exception as error:
                if cause_of(error) is not Cause.OUT_OF_MEMORY or member.pieces == MOST_PIECES:
                    raise
                self.forget()
                free(error)
            member.pieces *= 2

    def leave_room(self, members: Sequence[Member]) -> None:
        """Where memory is limited, give up all that is kept if the next training step would not fit beside it."""
        loop = self.loop
        if (
            not (members and loop.trains)
            or loop.ranks.sharded
            or not loop.ranks.agreed(is_limited(device_of(loop.model)))
        ):
            return
        data, optimizers = members[0].data, loop.optimizers
        if not all(member.failures.stood_down for member in members):
            try:
                with self.budget.spending(None), guarded(loop), loop.precision(), loop.autocast():
                    has_stepped = any(getattr(optimizer, "state", None) for optimizer in optimizers)
                    try_a_step(loop.model, data.first_batch, data.running, has_stepped=has_stepped)
                return
            except Exception as error:
                if cause_of(error) is not Cause.OUT_OF_MEMORY:
                    return
                free(error)
        for member in members:
            member.let_go(_NO_ROOM)
        free(None)

    def measure(self, member: Member, weights: Mapping[str, Tensor] | None = None) -> Reading | None:
        """The diagnostic's reading of the present ``weights``, or of those that are given."""
        budgeted = member.name if member.diagnostic.options.budget else None
        with self.budget.spending(budgeted), guarded(self.loop, weights):
            self._sums = self._weight_sums() if self._sums is None else self._sums
            # A finite sum settles it in one pass, and with no copy of a weight's size.
            for name, weight in () if self._sums.isfinite().all() else self.loop.model.named_parameters():
                if not whole(weight).isfinite().all():
                    raise FloatingPointError(
                        f"the weights hold NaN or infinity, first in {name}. Training has diverged"
                    )
            return member.read()

    def weights_were_replaced(self) -> bool:
        """Whether they are others than at the last reading."""
        return self._sums_read is not None and not torch.equal(self._sums_read, self._weight_sums())

    @torch.no_grad()
    def _weight_sums(self) -> Tensor:
        sums = [whole(weight.sum()).real.float() for weight in self.loop.model.parameters()]
        return torch.stack(sums).cpu() if sums else torch.empty(0)

    def check_steps(self, member: Member) -> None:
        """End the readings of a diagnostic whose per-step work has failed on any rank."""
        stepper = member.stepper
        if stepper is None or (stepper.error is None and self.loop.ranks.size == 1):
            return
        with member.failures.forgiven("Following the steps failed", for_good=True), self.loop.ranks.together():
            if stepper.error is not None:
                raise stepper.error
        if member.failures.stood_down:
            member.stop_following()
            self.publisher.inform_monitors(member, None)

    def _mention_cost(self, member: Member) -> None:
        """Warn once of a diagnostic with no budget that takes much of the whole planned run."""
        if member.diagnostic.options.budget or member.schedule.by_name or not self.loop.speaks:
            return
        if member.seconds > _NOTICEABLE_SECONDS and member.seconds > _COSTLY * self.budget.whole_run():
            warnings.warn(
                f"{member.name}: readings take over {_COSTLY:.0%} of this run's time, {member.seconds:.0f} s so far. "
                "Pass budget=0.05 to read only as often as 5% allows.",
                stacklevel=1,
            )
            member.seconds = -math.inf
