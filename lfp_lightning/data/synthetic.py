"""Points sampled from a known function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.base import Frequencies, SupervisedData, require_positive
from lfp_lightning.data.loader import Batch


class SyntheticData(SupervisedData):
    """Points of a known function on a cube: y = Σₖ aₖ sin(ξₖ·x), XOR, or any other.

    By default it is sin x + sin 5x at 48 points of [−π, π].

    Args:
        target: ``"sines"``; ``"xor"``, which is −sign(x₁x₂); or a function from ``(n, in_features)`` to ``(n,)`` or
            ``(n, outputs)``. A function that returns integers gives class labels.
        frequencies: The ξₖ in radians per input unit, as numbers in one dimension and as vectors in more; by default 1
            and 5. With a function as the target, they declare its known frequencies.
        amplitudes: The aₖ; by default all 1.
        in_features: The dimension of x; by default that of the frequencies, or 2 for XOR.
        n_train: The number of training points; by default 48, or for XOR the four points (±0.5, ±0.5).
        n_test: The number of held-out points, which serve for validation too. A grid takes the nearest size it can.
        bounds: The ends of the cube's sides; by default (−π, π), or (−1, 1) for XOR.
        sampling: ``"grid"`` takes the midpoints of equal cells and ``"uniform"`` random points. By default a grid in
            one dimension and for XOR's four points.
        noise: The standard deviation of Gaussian noise on the training targets.
        **kwargs: ``batch_size``, ``repeats`` and ``seed``, as in :class:`SupervisedData`.

    Example:
        >>> x, y = SyntheticData("xor").points()
        >>> x[0].tolist(), y.flatten().tolist()
        ([-0.5, -0.5], [-1.0, 1.0, 1.0, -1.0])
    """

    def __init__(
        self,
        target: Literal["sines", "xor"] | Callable = "sines",
        *,
        frequencies: Frequencies | None = None,
        amplitudes: Sequence[float] | None = None,
        in_features: int | None = None,
        n_train: int | None = None,
        n_test: int = 256,
        bounds: tuple[float, float] | None = None,
        sampling: Literal["grid", "uniform"] | None = None,
        noise: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(in_features=in_features, n_train=n_train, n_test=n_test)
        if target not in ("sines", "xor") and not callable(target):
            raise UsageError(f"target must be 'sines', 'xor' or a function of x, not {target!r}.")
        if sampling not in (None, "grid", "uniform"):
            raise UsageError(f"sampling must be 'grid' or 'uniform', not {sampling!r}.")
        if amplitudes is not None and target != "sines":
            raise UsageError("amplitudes belong to target='sines'. Leave them out.")
        xor = target == "xor"
        self.target = target
        self.frequencies = (1.0, 5.0) if frequencies is None and target == "sines" else frequencies
        self.amplitudes = amplitudes
        self.input_shape = (self._dimension(in_features),)
        self.n_train = n_train or (4 if xor else 48)
        self.n_test = n_test
        self.bounds = bounds or ((-1.0, 1.0) if xor else (-math.pi, math.pi))
        self.sampling = sampling or ("grid" if self.in_features == 1 or (xor and self.n_train == 4) else "uniform")
        self.noise = noise
        if not self.bounds[0] < self.bounds[1]:
            raise UsageError(f"bounds must be (low, high) with low < high, not {self.bounds}.")

        y = torch.cat([self.points(split)[1] for split in ("train", "test")])
        if y.is_floating_point():
            self.out_features = y.shape[1]
        else:
            self.task, self.out_features = "classification", max(int(y.max()) + 1, 2)

    def load(self) -> dict[str, Batch]:
        generator = torch.Generator().manual_seed(self.seed)
        x, x_test = (self._sample(size, generator) for size in (self.n_train, self.n_test))
        if len(x) != self.n_train:
            raise UsageError(
                f"{self.n_train} points do not fill a grid in {self.in_features} dimensions. "
                f"Pass n_train={len(x)}, or sampling='uniform'."
            )
        y = self._evaluate(x)
        if self.noise:
            if not y.is_floating_point():
                raise UsageError("noise cannot be added to class labels. Leave it out, or return floats from target.")
            y = y + self.noise * torch.randn(y.shape, generator=generator)
        return {"train": (x, y), "test": (x_test, self._evaluate(x_test))}

    def _dimension(self, in_features: int | None) -> int:
        """The input dimension, on which the target, its frequencies and ``in_features`` must agree."""
        if self.target == "xor":
            if in_features not in (None, 2) or self.frequencies is not None:
                raise UsageError("XOR has two inputs and no frequencies to declare. Leave out both arguments.")
            return 2
        if self.frequencies is None:
            return in_features or 1
        sizes = {torch.as_tensor(frequency).numel() for frequency in self.frequencies}
        if len(sizes) != 1 or in_features not in (None, *sizes):
            raise UsageError(
                f"frequencies must hold at least one frequency, each a vector with one entry per input, such as "
                f"[[1, 0], [3, 4]] for in_features=2. They are {self.frequencies}, with in_features={in_features}."
            )
        if self.amplitudes is not None and len(self.amplitudes) != len(self.frequencies):
            raise UsageError(
                f"There are {len(self.amplitudes)} amplitudes for {len(self.frequencies)} frequencies. Give one each."
            )
        return sizes.pop()

    def _sample(self, size: int, generator: torch.Generator) -> Tensor:
        dimension = self.in_features
        if self.sampling == "grid":
            cells = round(size ** (1 / dimension))
            midpoints = (torch.arange(cells, dtype=torch.float64) + 0.5) / cells
            unit = torch.cartesian_prod(*[midpoints] * dimension).reshape(-1, dimension)
        else:
            unit = torch.rand(size, dimension, generator=generator, dtype=torch.float64)
        low, high = self.bounds
        return (low + (high - low) * unit).to(torch.get_default_dtype())

    def _evaluate(self, x: Tensor) -> Tensor:
        if self.target == "xor":
            return torch.where(x.prod(1, keepdim=True) < 0, 1.0, -1.0)
        if self.target == "sines":
            frequencies = torch.as_tensor(self.frequencies, dtype=torch.float64).reshape(-1, self.in_features)
            weights = torch.as_tensor(1.0 if self.amplitudes is None else self.amplitudes, dtype=torch.float64)
            return (weights * torch.sin(x.double() @ frequencies.T)).sum(1, keepdim=True).to(x.dtype)

        y = torch.as_tensor(self.target(x)).detach()
        if y.ndim not in (1, 2) or len(y) != len(x):
            raise UsageError(
                f"target turned inputs of shape {tuple(x.shape)} into shape {tuple(y.shape)}. "
                f"It must return ({len(x)},) or ({len(x)}, outputs)."
            )
        y = y.reshape(len(x), -1)
        if not y.is_floating_point():
            if y.shape[1] > 1 or y.min() < 0:
                raise UsageError(
                    "Integer targets are class labels: one per point, from 0 up. Return floats to regress."
                )
            return y[:, 0].long()
        if not y.isfinite().all():
            point = x[~y.isfinite().all(1)][0].tolist()
            raise UsageError(f"target is not finite at x = {point}. Choose bounds on which it is defined.")
        return y.to(x.dtype)
