"""The parity function, whose whole spectrum lies at the highest frequency."""

from typing import Any

import torch

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.base import SupervisedData, require_positive
from lfp_lightning.data.loader import Batch

_MAX_BITS = 20


class ParityData(SupervisedData):
    """The parity y = ∏ⱼ xⱼ on the corners of {−1, 1}^d, split at random into training points and all the others.

    The task is regression on ±1, so a model's accuracy is that of its sign.

    Args:
        in_features: d, at most 20.
        n_train: The number of training points. The rest serve for validation and test.
        **kwargs: ``batch_size``, ``repeats`` and ``seed``, as in :class:`SupervisedData`.

    Example:
        >>> [len(ParityData().points(split)[0]) for split in ("train", "test")]
        [200, 824]
    """

    def __init__(self, in_features: int = 10, *, n_train: int = 200, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(in_features=in_features, n_train=n_train)
        if in_features > _MAX_BITS:
            raise UsageError(
                f"ParityData lists all 2^{in_features} corners, so in_features can be at most {_MAX_BITS}."
            )
        if n_train > 2**in_features:
            raise UsageError(f"{in_features} bits have only {2**in_features} corners. Lower n_train from {n_train}.")
        self.input_shape = (in_features,)
        self.n_train = n_train

    def load(self) -> dict[str, Batch]:
        corners = torch.randperm(2**self.in_features, generator=torch.Generator().manual_seed(self.seed))
        x = 2.0 * ((corners[:, None] >> torch.arange(self.in_features)) & 1) - 1.0
        y = x.prod(1, keepdim=True)
        return {"train": (x[: self.n_train], y[: self.n_train]), "test": (x[self.n_train :], y[self.n_train :])}
