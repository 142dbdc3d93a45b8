"""The one owner of a watched run: when its diagnostics start, when they read, and how it ends."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain

from torch import nn

from lfp_lightning.core.errors import NotApplicableError
from lfp_lightning.record import Reading
from lfp_lightning.watching.budget import Budget
from lfp_lightning.watching.closing import Closing
from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.examining.examiner import Examiner
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.member import Member, Occasion, Progress
from lfp_lightning.watching.plugin import Plugin
from lfp_lightning.watching.reader import Reader
from lfp_lightning.watching.review import Review
from lfp_lightning.watching.roster import Roster
from lfp_lightning.watching.schedule import Schedule
from lfp_lightning.watching.starter import Starter

_REPLACED = "The weights were replaced after the last step, as weight averaging does. The last reading is of those that"


class Watch:
    """A run's diagnostics, with their shared probes, one budget and the closing report.

    The loop's adapter tells it of the run's events. Optimizer steps are all that ranks are sure to have in common, so
    only those lead to readings, and whatever else a choice rests on is rank 0's.

    Args:
        loop: The run.
        closing: What to do with the records at the end.
        epoch: The epochs completed so far.

    Attributes:
        epoch: Likewise; the adapter keeps it up.
        members: The diagnostics, in the order in which they joined.
        review: The checks of their replays against the run, which the adapter also feeds.
        reader: What their readings share.
    """

    def __init__(self, loop: Loop, closing: Closing, epoch: int = 0) -> None:
        self.loop, self._closing, self.epoch = loop, closing, epoch
        self._budget = Budget(loop, reports=closing.path is not None)
        self.reader = Reader(loop, self._budget)
        self._starter = Starter(self.reader)
        self.members: list[Member] = []
        self.review = Review(loop, self.members, self._budget)
        self._examiner = Examiner(loop, self.members, self._budget)
        self._begun, self._previous_step, self._owes_an_epoch = False, loop.step, False
        self._roster = Roster(loop, self.members, self._budget)

    # Starting

    def join(self, diagnostic: Plugin, schedule: Schedule, resumed: Progress | None) -> Member:
        """Add a diagnostic before the run begins."""
        member = Member(
            diagnostic, schedule, resumed, self.loop, self.reader.data_for(diagnostic.options), self._budget
        )
        self.members.append(member)
        self._budget.limit(diagnostic.options.budget)
        if resumed and resumed["stopped"]:
            member.failures.stand_down(diagnostic.record.context.get("stood_down", "It had failed before the resume"))
        if resumed:
            self.reader.publisher.inform_monitors(member, diagnostic.record.history[-1])
        return member

    def begin(self, batch: object) -> None:
        """Set up and take the first readings. ``batch`` is a training batch.

        A reading would initialise lazy layers otherwise than training does, so with those this waits for a later call.
        """
        if self._begun or has_lazy_layers(self.loop.model):
            return
        self._begun, self._previous_step = True, self.loop.step
        self.review.note_the_mode()
        for member in self.members:
            member.data.first_batch, member.failures.epochs = batch, self.epoch
            member.occasion = Occasion(self.loop.step, self.epoch)
        # oneDNN compiles a kernel at its first use, and after memory has run out once it may compile no more.
        self.reader.leave_room(self.members)
        self._roster.agree()
        self._starter.start(self._roster.active())
        self._examiner.at_the_start(self._starter.waiting)
        self.reader.leave_room(self.members)
        self._roster.agree()

    def read_once(self, member: Member, probe: object) -> Reading:
        """One reading outside any run. It is not published, and any error is raised."""
        if has_lazy_layers(self.loop.model):
            raise NotApplicableError("A reading would initialise the model's lazy layers. Pass it one batch first.")
        member.occasion = Occasion(self.loop.step, self.epoch)
        with guarded(self.loop):
            member.set_up(probe)
        return self.reader.measure(member) or {}

    # The run's events

    def before_batch(self, batch: object, batch_idx: int) -> None:
        """For a loop that shows its training batches."""
        for data in self.reader.data.values() if self._starter.waiting or not self._begun else ():
            data.serve("train", batch)
        self.begin(batch)
        for member in self.members:
            if member.stepper is not None:
                member.stepper.before_batch(batch, batch_idx)

    def before_held_out_batch(self, batch: object) -> None:
        for data in self.reader.data.values() if self._starter.waiting or not self.loop.trains else ():
            data.serve("val", batch, every=not self._begun)

    def after_validation(self) -> None:
        self.review.settle("val")
        if self.loop.ranks.size == 1:
            self.after_step(wanted={member.name for member in self._starter.waiting if member.source == "val"})

    def next_step(self, steps_an_epoch: int) -> float:
        """The first later step of which :meth:`after_step` needs to hear; ∞ if there is none."""
        step, active = self.loop.step, self._roster.active()
        periods = [steps_an_epoch * epochs for one in active if (epochs := one.schedule.every_n_epochs)]
        steps = [one.schedule.next_after(step) for one in active] + [step - step % one + one for one in periods]
        return min(steps, default=math.inf) if self._begun else step + 1

    def will_read(self, *, ends_epoch: bool) -> bool:
        """Whether the step under way has had the first reading, or is sure to end with one that a verdict rests on."""
        step, epoch = self.loop.step, self.epoch + 1 if ends_epoch else None
        judged = [member for member in self.members if member.observation]
        if any(not member.resumed and member.first_step == step for member in judged):
            return True
        return any(one.schedule.due(step, step + 1, epoch) and one.needs_a_reading(step + 1) for one in judged)

    def after_step(self, *, ends_epoch: bool = False, is_last: bool = False, wanted: Collection[str] = ()) -> None:
        """Take the readings that are due, and those of the diagnostics that are ``wanted`` by name."""
        ranks, active = self.loop.ranks, self._roster.active()
        if ranks.size > 1 and self.loop.step == self._previous_step:
            self._owes_an_epoch |= ends_epoch
            return
        if ranks.size > 1 and any(one.schedule.every_n_epochs or self.loop.monitored(one.name) for one in active):
            own = ends_epoch or self._owes_an_epoch, self.epoch, wanted
            (ends_epoch, epoch, wanted), self._owes_an_epoch = ranks.agreed(own), False
        else:
            epoch = self.epoch
        self._take_due(epoch, ends_epoch, is_last, wanted)

    def between_steps(self, *, ends_epoch: bool = False, wanted: Collection[str] = ()) -> None:
        """The same for an event that not every rank may have now. A monitor's own collective makes sure of that."""
        if self.loop.ranks.size > 1 and wanted:
            self._take_due(self.loop.ranks.agreed(self.epoch) if ends_epoch else self.epoch, ends_epoch, False, wanted)
        else:
            self.after_step(ends_epoch=ends_epoch, wanted=wanted)

    def _take_due(self, epoch: int, ends_epoch: bool, is_last: bool, wanted: Collection[str]) -> None:
        step, previous, self._previous_step = self.loop.step, self._previous_step, self.loop.step
        occasion, due = Occasion(step, epoch, ends_epoch, is_last), {}
        for member in self._roster.active() if self._begun else ():
            member.failures.epochs = epoch
            if self.loop.ranks.size == 1:
                self.reader.check_steps(member)
            is_due = member.schedule.due(previous, step, epoch if ends_epoch else None)
            if not (member.has_yet_to_read(occasion) or member in self._starter.waiting):
                continue
            if member.name in wanted or (is_due and member.needs_a_reading(step)):
                due[member] = occasion
            elif is_last:
                due[member], member.closing_step = occasion, step
            elif (
                is_due
                and member not in self._starter.waiting
                and self._budget.grants(member.diagnostic.fewest_readings)
            ):
                due[member] = replace(occasion, is_extra=True)
        if due:
            self._read(due)

    def _read(self, due: Mapping[Member, Occasion]) -> None:
        self.review.settle("train")
        self._roster.agree()
        if any(member in self._starter.waiting for member in due):
            self._starter.start_again()
            self._examiner.at_the_start(self._starter.waiting)
        self.review.follow_the_mode()
        self._examiner.after_step()
        with self.reader.at_one_step():
            for member in filter(due.__contains__, self._roster.active()):
                self.reader.check_steps(member)
                if member not in self._starter.waiting and not member.failures.stood_down:
                    self.reader.take(member, due[member])
        if any(occasion.is_last for occasion in due.values()):
            self._examiner.at_the_end()
        else:
            self.reader.leave_room(self.members)

    # Ending

    def end_training(self) -> None:
        """Take the last readings."""
        self._roster.agree()
        self._starter.start_again(last_chance=True)
        for member in self._roster.active():
            self.reader.check_steps(member)
        self._examiner.at_the_start(self._starter.waiting)
        self._take_due(self.epoch, False, True, ())
        self._examiner.at_the_end()

    def finish(self) -> None:
        """Close the run, after whatever else happens at its end, which may put averaged weights in place."""
        with self.loop.ranks.alone():  # Only some ranks may have done that.
            self._finish()

    def _finish(self) -> None:
        step, again = self.loop.step, {}
        for member in self._roster.active() if self.reader.weights_were_replaced() else ():
            diagnostic, history = member.diagnostic, member.diagnostic.record.history
            if history and history[-1]["step"] == step and diagnostic.follows_steps:
                diagnostic.note(f"{_REPLACED} training reached, and not of those that were returned.")
            elif history and history[-1]["step"] == step:
                diagnostic.note(f"{_REPLACED} were returned.")
                again[member] = replace(member.occasion, is_last=True)
                history.pop()
        if again:
            self._read(again)
        for member in self.members if self._begun else ():
            if step in (extra := member.diagnostic.record.context.get("extra_steps", [])):
                extra.remove(step)  # The last step is read whatever the clock says.
            self.reader.publisher.last_figures(member)
        self.conclude(None)

    def conclude(self, unfinished: str | None) -> None:
        """Give the verdict and the report of what was read. No other rank is needed."""
        if self.loop.speaks:
            self.reader.publisher.withdraw_stale(self.members)
            records = [member.diagnostic.record for member in self.members]
            self._closing.conclude(type(self.loop.model).__name__, records, self.loop.wandb, unfinished)

    def release(self) -> None:
        """Take everything of ours out of the run."""
        self._examiner.release()
        for member in self.members:
            member.stop_following(is_over=True)
        for run in self.loop.wandb:
            run.close()


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))
