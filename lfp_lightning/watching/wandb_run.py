"""Logging to the user's wandb run without costing them a row."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from lfp_lightning.core import internals
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.watching.interception import Interception

if TYPE_CHECKING:
    from wandb.sdk.wandb_run import Run

STEP_KEY = "trainer/global_step"


class WandbRun:
    """A wandb run, whose own step we never move past the user's.

    wandb drops a row whose step is behind its own, and each row that is committed moves that on. So ours wait until the
    user's next row shows how they log. If it has no step, as with Lightning's logger, ours become rows of their own.
    If it has one, our latest joins their row, and earlier ones take any steps that the user skipped.

    Args:
        run: It is open.
        prefix: What goes before every key.
    """

    def __init__(self, run: "Run", prefix: str = "") -> None:
        self._run, self._prefix = run, prefix
        self._rows: dict[int, dict[str, object]] = {}
        self._summary: dict[str, object] = {}
        self._is_numbered = self._may_commit = False
        self._taken = -1  # the last of wandb's steps that has a row of ours
        # `wandb.log` goes around `run.log`. Without the name that both call, our rows wait until the end.
        self._log, self._interception = internals.WANDB_LOG.find(run) or run.log, None
        if internals.WANDB_LOG.find(run):
            self._interception = Interception(run, internals.WANDB_LOG.name, self._around_their_row)

    def log(self, values: Mapping[str, object], step: int) -> None:
        """Add to the row of that step on the training loop's axis."""
        prefixed = {self._prefix + key: value for key, value in values.items()}
        self._rows.setdefault(step, {STEP_KEY: step}).update(prefixed)
        self._summary = {key: value for key, value in self._summary.items() if key not in prefixed}

    def log_image(self, key: str, png: bytes, step: int) -> None:
        import wandb

        self.log({key: [wandb.Image(Image.open(io.BytesIO(png)))]}, step)

    def summarise(self, values: Mapping[str, object]) -> None:
        """Set these in the summary. None clears a value."""
        prefixed = {self._prefix + key: value for key, value in values.items()}
        self._run.summary.update(prefixed)
        self._summary |= prefixed  # A row that is still waiting would overwrite them.

    def send_report(self, page: Path) -> None:
        """Show an HTML report under the key ``report``."""
        import wandb

        with page.open(encoding="utf-8") as file:
            self._run.summary[f"{self._prefix}report"] = wandb.Html(file, inject=False)

    def flush(self) -> None:
        """Send the rows that are waiting, if the user's are known not to mind."""
        if self._may_commit:
            self._send(None)

    def close(self) -> None:
        """Send what is left, and leave the run as it was."""
        if self._interception is not None:
            self._interception.remove()
        self._send(self._run.step if self._is_numbered and self._rows else None)

    def _around_their_row(
        self, log: Callable, data: object, step: int | None = None, commit: bool | None = None
    ) -> object:
        is_first = not (self._is_numbered or self._may_commit)
        self._is_numbered |= step is not None
        if step is not None or (is_first and commit is not False):
            self._send(step)
        self._may_commit = not self._is_numbered and commit is not False
        return log(data, step, commit)

    def _send(self, up_to: int | None) -> None:
        """As rows of their own; or on wandb's steps ``up_to`` that one, whose row stays open."""
        if not self._rows:
            return
        rows, self._rows = [row for _, row in sorted(self._rows.items())], {}
        with _forgiven():
            if up_to is None:
                for row in rows:
                    self._log(row)
            else:
                free = up_to - max(self._run.step, self._taken + 1) if len(rows) > 1 else 0
                kept, self._taken = rows[-1 - max(free, 0) :], up_to
                for step, row in enumerate(kept, up_to + 1 - len(kept)):
                    self._log(row, step, False)
            if self._summary:
                self._run.summary.update(self._summary)


@contextmanager
def _forgiven() -> Iterator[None]:
    """Our rows are sent from inside the user's own call, which they must not disturb."""
    try:
        with borrowed_randomness():
            yield
    except Exception as error:
        warnings.warn(f"The diagnostics could not log to wandb ({error}). Training goes on.", RuntimeWarning, 1)
