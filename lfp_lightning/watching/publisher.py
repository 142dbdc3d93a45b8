"""Sending readings to a run's monitors and, from rank 0, to its loggers."""

import io
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from matplotlib.figure import Figure

from lfp_lightning import report
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.record import Reading
from lfp_lightning.watching.loop import Loop
from lfp_lightning.watching.member import Member
from lfp_lightning.watching.plain import to_plain

# Figures are redrawn once this many times their own cost has passed, and the history has grown by this factor.
_PATIENCE = 100
_GROWTH = 1.25
_FIRST_WAIT_SECONDS = 60
_DPI = 100


class Publisher:
    """Scalars go to every logger at every reading. Figures are slow and large, so they go to wandb now and then."""

    def __init__(self, loop: Loop) -> None:
        self._loop, first_drawing = loop, time.monotonic() + _FIRST_WAIT_SECONDS
        self._logged: dict[str, tuple[int, set[str]]] = {}  # by diagnostic: the last logged step, and its keys
        self._drawn: dict[str, tuple[int, float]] = defaultdict(lambda: (0, first_drawing))  # readings, next time

    def reading(self, member: Member, reading: Reading | None, *, at_start: bool = False) -> None:
        """Publish the latest reading, or that it failed."""
        diagnostic, loop = member.diagnostic, self._loop
        with self._publishing(member, at_start=at_start):
            scalars = self.inform_monitors(member, reading)
            if reading is None:
                return
            diagnostic.record.context.pop("findings", None)
            if findings := [asdict(finding) for finding in diagnostic.findings()]:
                diagnostic.record.context["findings"] = to_plain(findings, "A finding", unwrap_scalars=True)
            if loop.speaks:
                step = loop.logged_step(reading["step"])
                self._withdraw(member, keep=scalars)
                self._logged[member.name] = step, set(scalars)
                if scalars:
                    loop.log(scalars, step)
                    for run in loop.wandb:
                        run.log(scalars, step)
                self._figures(member, last=False)

    def inform_monitors(self, member: Member, reading: Reading | None) -> dict[str, float]:
        """Give the monitors the finite scalars of ``reading``, and return those."""
        history = member.diagnostic.record.history
        latest = member.diagnostic.scalars(history[-1]) if history else {}
        scalars = {f"{member.name}/{key}": float(value) for key, value in latest.items()}
        finite = {key: value for key, value in scalars.items() if reading is not None and math.isfinite(value)}
        self._loop.inform_monitors(finite, set(scalars if history else self._loop.monitored(member.name)) - set(finite))
        return finite

    def last_figures(self, member: Member) -> None:
        with self._publishing(member):
            if self._loop.speaks and member.diagnostic.record.history:
                self._figures(member, last=True)

    def withdraw_stale(self, members: Iterable[Member]) -> None:
        """At the end, clear the values of diagnostics whose last reading failed."""
        for member in members:
            record = member.diagnostic.record
            if record.failures and record.history and record.failures[-1]["step"] > record.history[-1]["step"]:
                self._withdraw(member, keep=())

    def _withdraw(self, member: Member, keep: Iterable[str]) -> None:
        """wandb's summary keeps a key's last value, which would pass for the current one."""
        stale = self._logged.get(member.name, (0, set()))[1].difference(keep)
        for run in self._loop.wandb if stale else ():
            run.summarise(dict.fromkeys(stale))

    def _figures(self, member: Member, *, last: bool) -> None:
        """Draw after the first minute, at the last reading, and in between for about 1% of the run's time."""
        record, started = member.diagnostic.record, time.monotonic()
        readings, (drawn, next_time) = len(record.history), self._drawn[member.name]
        due = readings != drawn and (last or (started >= next_time and readings >= _GROWTH * drawn))
        # A plugin's own figure is tried at the first reading too, so that a mistake in it shows before training.
        if (due or readings == 1) and (figure := member.diagnostic.figure()) is not None:
            record.figure_png = _png(figure)
        if not due:
            return
        step = self._logged.get(member.name, (self._loop.logged_step(record.history[-1]["step"]),))[0]
        for key, figure in report.figures(record).items() if self._loop.wandb else ():
            png = _png(figure)
            for run in self._loop.wandb:
                run.log_image(f"{record.name}/{key}", png, step)
        self._drawn[member.name] = readings, started + _PATIENCE * (time.monotonic() - started)

    @contextmanager
    def _publishing(self, member: Member, *, at_start: bool = False) -> Iterator[None]:
        """Loggers and figures may draw random numbers, or fail on rank 0 alone."""
        with (
            member.failures.forgiven("Logging failed", at_start=at_start),
            self._loop.ranks.together(),
            borrowed_randomness(),
        ):
            yield


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=_DPI)
    if figure.canvas.manager is not None:  # made by pyplot, which would keep it for ever
        from matplotlib import pyplot

        pyplot.close(figure)
    return buffer.getvalue()
