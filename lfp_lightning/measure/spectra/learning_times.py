"""When each frequency was learned."""

from collections.abc import Sequence

import torch
from torch import Tensor

LearningTime = tuple[int | None, int | None]


def learning_times(steps: Sequence[int], errors: Tensor, threshold: float = 0.1) -> list[LearningTime]:
    """For each column of ``errors`` (readings, K), the two steps between which it first fell to ``threshold``.

    The first is None for a frequency that was there at the first reading, and the second for one not yet learned.

    Args:
        steps: The step of each reading.
        errors: Relative errors, of shape ``(readings, K)``.
        threshold: The error at which a frequency counts as learned.

    Returns:
        K pairs: the last step above the threshold, and the first at or below it.

    >>> learning_times([0, 10, 20], torch.tensor([[1.0, 1.0], [0.05, 0.8], [0.01, 0.5]]))
    [(0, 10), (20, None)]
    """
    times: list[LearningTime] = []
    for reached in (torch.as_tensor(errors) <= threshold).T.tolist():
        first = reached.index(True) if True in reached else len(steps)
        times.append((steps[first - 1] if first else None, steps[first] if first < len(steps) else None))
    return times
