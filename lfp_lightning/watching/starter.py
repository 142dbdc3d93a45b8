"""Setting a run's diagnostics up, and their first readings, which test the whole configuration."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain

from torch import Tensor

from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.reader import Reader
from lfp_lightning.watching.stepper import Stepper


class Starter:
    """Starts each diagnostic at once, or again when a stream has served the batches of its probe.

    Attributes:
        waiting: Those that are to start again. Their first reading will be of the weights at the start.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._loop = reader, reader.loop
        self._members: Sequence[Member] = ()
        self._first_weights: Mapping[str, Tensor] = {}
        self.waiting: list[Member] = []

    def start(self, members: Sequence[Member]) -> None:
        """Start these, in this order."""
        self._members, model = members, self._loop.model
        self._share_served()
        with self._reader.at_one_step():
            for member in members:
                error = self._try_to_start(member, None)
                can_wait = self._loop.trains and member.resumed is None and not member.diagnostic.follows_steps
                is_mistake = error and member.data.served.get(member.source) and member.failures.stops_the_start(error)
                if can_wait and member.data.is_waiting(member.source) and not is_mistake:
                    self.waiting.append(member)
                else:
                    self._started(member, error, late=False)
        if self.waiting:
            trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
            named = chain(trained, model.named_buffers())
            self._first_weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in named}

    def start_again(self, *, last_chance: bool = False) -> None:
        """Start those that wait, on all that their stream has served by now."""
        if self.waiting:
            self._share_served()
        with self._reader.at_one_step():
            for member in [one for one in self.waiting if last_chance or one.data.served[one.source]]:
                self.waiting.remove(member)
                member.diagnostic.record.history.clear()
                member.diagnostic.record.context.clear()  # type: ignore[attr-defined]
                self._started(member, self._try_to_start(member, self._first_weights), late=True)
        self._first_weights = self._first_weights if self.waiting else {}

    def _share_served(self) -> None:
        for data in self._reader.data.values():
            data.share_served()

    def _try_to_start(self, member: Member, weights: Mapping[str, Tensor] | None) -> Exception | None:
        history = member.diagnostic.record.history
        try:
            self._reader.in_pieces_that_fit(member, partial(self._start, member, weights))
        except Exception as error:
            history[:] = history if member.resumed else []
            self._reader.forget()
            return error
        return None

    def _start(self, member: Member, weights: Mapping[str, Tensor] | None) -> None:
        diagnostic, loop = member.diagnostic, self._loop
        loop.check(reads_sharded_models=diagnostic.reads_sharded_models, needs_batches=diagnostic.needs_batches)
        with self._reader.budget.spending(None), guarded(loop, weights):
            member.set_up(diagnostic.options.probe)
            if diagnostic.informs_verdict and diagnostic.options.budget and loop.trains:
                self._fix_steps(member)
        if member.resumed is None:
            diagnostic.record.history[:] = filter(None, [self._reader.measure(member, weights)])
            with loop.ranks.together():
                member.plain_state()  # a state that cannot be stored is better found now than at the first checkpoint

    def _fix_steps(self, latest: Member) -> None:
        """Choose the steps on which the verdict rests, from the counted cost of all its probes so far."""
        members = [one for one in self._members if one.diagnostic.informs_verdict and one.diagnostic.options.budget]
        batches = {id(one.sight): latest.data.batches_in(one.sight.probe) for one in members if one.sight}
        steps = self._loop.ranks.from_first(self._reader.budget.fixed_steps(latest.data.work, sum(batches.values())))
        for member in members:
            member.fixed_steps = steps

    def _started(self, member: Member, error: Exception | None, *, late: bool) -> None:
        history = member.diagnostic.record.history
        if error is not None:
            member.failures.record(error, "It could not start", for_good=True, at_start=not late)
            self._reader.publisher.inform_monitors(member, None)
            return
        if member.diagnostic.follows_steps:
            member.stepper = Stepper(member.diagnostic, self._loop)
        if member.resumed is None:
            self._reader.publisher.reading(member, history[-1], at_start=not late)
        elif len(history) > 1 and history[-1]["step"] == member.resumed["closing_step"]:
            history.pop()  # the uninterrupted run would not have read there
