"""The naive algorithm: construct candidates at random until enough of them fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from tqdm.auto import tqdm

from lfp_lightning.core.errors import UsageError

Candidates = TypeVar("Candidates")

_FIRST_BATCH = 1024
_QUIET_SECONDS = 1.0


@dataclass(frozen=True)
class Fits(Generic[Candidates]):
    """The candidates that fit.

    Attributes:
        candidates: In the order in which they were drawn.
        attempts: For each, the draws it took since the one before: independent and geometric (Proposition 3).
        total_attempts: All draws, with those after the last fit if the search gave up.
    """

    candidates: Candidates
    attempts: np.ndarray
    total_attempts: int

    @property
    def acceptance_rate(self) -> float:
        return len(self.attempts) / self.total_attempts


class SearchExhausted(RuntimeError):
    """Raised when a search reaches its cap on attempts. ``found`` holds what it had, with its ``acceptance_rate``."""

    def __init__(self, message: str, found: Any = None) -> None:
        super().__init__(message)
        self.found = found


def search(
    draw: Callable[[int], tuple[Candidates, np.ndarray]],
    join: Callable[[Sequence[Candidates], int], Candidates],
    *,
    count: int,
    max_attempts: int,
    largest_batch: int,
    progress: bool,
    remedy: str,
) -> Fits[Candidates]:
    """Call ``draw(batch)``, which gives the candidates that fit and their places in the batch, until ``count`` have.

    ``join(parts, count)`` gives the first ``count`` candidates of the parts.
    """
    check_budget(count, max_attempts)
    parts: list[Candidates] = []
    places = []
    drawn, found, batch = 0, 0, _FIRST_BATCH
    with progress_bar(count, "fits", progress) as bar:
        while found < count and drawn < max_attempts:
            batch = min(batch, largest_batch, max_attempts - drawn)
            fitting, indices = draw(batch)
            if len(indices) or not parts:
                parts.append(fitting)
                places.append(drawn + indices)
            drawn, found, batch = drawn + batch, found + len(indices), 2 * batch
            bar.set_postfix_str(f"{drawn:,} of at most {max_attempts:,} attempts", refresh=False)
            bar.update(min(found, count) - bar.n)
    attempts = np.diff(np.concatenate(places)[:count], prepend=-1)
    fits = Fits(join(parts, count), attempts, int(attempts.sum()) if found >= count else drawn)
    if found < count:
        rate = f"{found / drawn:.2g}" if found else f"0 (below {min(1, 3 / drawn):.1g}, with 95% confidence)"
        raise SearchExhausted(
            f"Gave up after {drawn:,} attempts with {found:,} of {count:,} fits, an acceptance rate of {rate}. "
            + remedy,
            fits,
        )
    return fits


def check_budget(count: int, max_attempts: int) -> None:
    if count < 1 or max_attempts < 1:
        raise UsageError(f"count and max_attempts must be at least 1, and they are {count} and {max_attempts}.")


def progress_bar(total: int, what: str, shown: bool) -> tqdm:
    """A bar that appears only if the work takes a while, and is refreshed even while nothing is found."""
    return tqdm(
        total=total, desc=what, disable=not shown, delay=_QUIET_SECONDS, leave=False, miniters=0, mininterval=0.5
    )
