"""The LFP model stepped as an optimizer steps a network."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.theory.kernel import Kernel, as_points, as_targets
from lfp_lightning.theory.products import Product

_MIN_POINTS_TO_SORT = 2**14


class KernelDescent:
    """SGD on the kernel model ``h = h_ini + K(·, X) α``, with the loss ``Σ‖h − y‖² / 2n``.

    The weights of a linearised network are ``θ₀ + Jᵀα``, so learning rates, mini-batches and momentum enter α exactly
    as they enter the weights. A step costs O(n) on a line under the closed-form kernel, and O(batch · n) for a
    mini-batch. Full batches cost O(n²) for the first few hundred steps at most, and O(n) after that. The matrix is
    stored up to 8,192 points, and rebuilt tile by tile beyond.

    Args:
        kernel: K.
        x: The training inputs X, of shape ``(n, d)``.
        residual: ``y − h_ini(X)``, of shape ``(n, outputs)``.

    Example:
        >>> from lfp_lightning.theory.two_layer_kernel import TwoLayerKernel
        >>> x, y = torch.tensor([[-1.0], [1.0]]), torch.tensor([[2.0], [3.0]])
        >>> descent = KernelDescent(TwoLayerKernel(1.0, 1.0, 2.0), x, y)
        >>> for _ in range(100):
        ...     descent.step(descent.gradient(), lr=0.5)
        >>> descent.displacement(x).round(decimals=6).flatten().tolist()
        [2.0, 3.0]
    """

    def __init__(self, kernel: Kernel, x: Tensor, residual: Tensor) -> None:
        self._kernel, self._x = kernel, as_points(x)
        self._residual = as_targets(residual, self._x)
        if kernel.null_degree(self._x.shape[1]) >= 0:
            raise UsageError("No learning rate is stable while γ(0) is infinite. Give the power law a cutoff.")
        self._place: Tensor | None = None
        if self._x.shape[1] == 1 and len(self._x) >= _MIN_POINTS_TO_SORT:
            # Prefix sums then read memory in order, where shuffled points would miss the cache at every step.
            order = self._x[:, 0].argsort(stable=True)
            self._x, self._residual, self._place = self._x[order], self._residual[order], order.argsort()
        self._product = kernel.product(self._x, self._x)
        self._alpha = torch.zeros_like(self._residual)
        self._velocity: Tensor | None = None
        self._queries: list[tuple[Tensor, Product]] = []

    def gradient(self, rows: Tensor | None = None) -> Tensor:
        """``(h − y) / len(rows)`` on the batch's rows and zero elsewhere, ``(n, outputs)``. Repeated rows add up.

        ``rows`` index the points as they were given. The result may be scaled, summed and passed to :meth:`step`, but
        like the state it has an order of its own: many points on a line are kept sorted.
        """
        n = self._x.shape[0]
        if rows is None:
            return self._product(self._alpha).sub_(self._residual).div_(n)
        rows = torch.as_tensor(rows, device=self._x.device)
        rows = rows if self._place is None else self._place[rows]
        output = self._product(self._alpha)[rows] if 3 * len(rows) >= n else self._product.rows(self._alpha, rows)
        return torch.zeros_like(self._alpha).index_add_(0, rows, output - self._residual[rows], alpha=1 / len(rows))

    def step(
        self, gradient: Tensor, lr: float, momentum: float = 0.0, nesterov: bool = False, dampening: float = 0.0
    ) -> None:
        """One update, with the meaning that ``torch.optim.SGD`` gives these arguments."""
        if momentum:
            if self._velocity is None:
                self._velocity = gradient.clone()
            else:
                self._velocity = (momentum * self._velocity).add_(gradient, alpha=1 - dampening)
            gradient = gradient.add(self._velocity, alpha=momentum) if nesterov else self._velocity
        # Not in place, so that a state taken earlier, or made in inference mode, stays valid.
        self._alpha = self._alpha.add(gradient, alpha=-lr)

    def displacement(self, x: Tensor) -> Tensor:
        """``h(x) − h_ini(x)``, of shape ``(m, outputs)``. The two latest sets of points are cheap to ask for again."""
        points = as_points(x).to(self._x.device)
        if torch.equal(points, self._x):
            return self._product(self._alpha)
        query = next((query for query in self._queries if torch.equal(query[0], points)), None)
        if query is None:
            points = points.clone()
            query = (points, self._kernel.product(points, self._x))
        self._queries = [query, *(other for other in self._queries if other is not query)][:2]
        return query[1](self._alpha)

    def state_dict(self) -> dict[str, Tensor]:
        """α and, once momentum has been used, its velocity."""
        return {"alpha": self._alpha} | ({} if self._velocity is None else {"velocity": self._velocity})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if state["alpha"].shape != self._alpha.shape:
            raise NotApplicableError(
                f"The stored prediction is for targets of shape {tuple(state['alpha'].shape)}, but these have shape "
                f"{tuple(self._alpha.shape)}. Resume with the same training set."
            )
        self._alpha = state["alpha"].to(self._residual)
        self._velocity = state["velocity"].to(self._residual) if "velocity" in state else None
