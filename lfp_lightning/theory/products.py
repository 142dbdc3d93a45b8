"""Products ``K(x, centres) α`` with a kernel matrix: stored, rebuilt tile by tile, or summed along a line."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import scipy.sparse.linalg
import torch
from torch import Tensor

Block = Callable[[Tensor, Tensor], Tensor]

_TILE = 256  # a tile and its temporaries stay in the processor's cache
_MAX_STORED_ENTRIES = 2**26  # 512 MiB of float64
_MIN_REMEMBERED_ENTRIES = 2**20  # below this a plain product is as quick as a projection
_MAX_BASIS_ENTRIES = 2**24


class Product(ABC):
    """The linear map from ``α (m, outputs)`` to ``K(x, centres) α (n, outputs)``."""

    @abstractmethod
    def __call__(self, alpha: Tensor) -> Tensor: ...

    def rows(self, alpha: Tensor, rows: Tensor) -> Tensor:
        """The given rows of the product."""
        return self(alpha)[rows]


def _tiles(block: Block, x: Tensor, x2: Tensor) -> Iterator[tuple[slice, slice, Tensor, bool]]:
    """The tiles of a kernel matrix: rows, columns, values, and whether each stands for its mirror image too."""
    symmetric = x2 is x
    width = _TILE * max(1, _TILE // len(x))
    for top in range(0, len(x), _TILE):
        for left in range(top if symmetric else 0, len(x2), width):
            rows, columns = slice(top, top + _TILE), slice(left, left + width)
            yield rows, columns, block(x[rows], x2[columns]), symmetric and left != top


def dense_matrix(block: Block, x: Tensor, x2: Tensor) -> Tensor:
    matrix = x.new_empty(len(x), len(x2))
    for rows, columns, tile, mirrored in _tiles(block, x, x2):
        matrix[rows, columns] = tile
        if mirrored:
            matrix[columns, rows] = tile.T
    return matrix


class StoredProduct(Product):
    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def __call__(self, alpha: Tensor) -> Tensor:
        return self._matrix @ alpha

    def rows(self, alpha: Tensor, rows: Tensor) -> Tensor:
        return self._matrix[rows] @ alpha


class TiledProduct(Product):
    """A product that rebuilds the matrix tile by tile: O(n + m) memory, and n·m kernel values each time."""

    def __init__(self, block: Block, x: Tensor, centres: Tensor) -> None:
        self._block, self._x, self._centres = block, x, centres

    def __call__(self, alpha: Tensor) -> Tensor:
        return self._at(self._x, alpha)

    def rows(self, alpha: Tensor, rows: Tensor) -> Tensor:
        return self._at(self._x[rows], alpha)

    def _at(self, x: Tensor, alpha: Tensor) -> Tensor:
        result = alpha.new_zeros(len(x), alpha.shape[1])
        for rows, columns, tile, mirrored in _tiles(self._block, x, self._centres):
            result[rows].addmm_(tile, alpha[columns])
            if mirrored:
                result[columns].addmm_(tile.T, alpha[rows])
        return result


class RememberedProduct(Product):
    """A product that answers from earlier ones wherever ``α`` lies in the span of earlier arguments.

    Full-batch descent never leaves the Krylov space of K and its first residual, and to rounding that space has a few
    hundred dimensions however long the run. So k true products serve every step, each of which then costs O(n·k), as
    in K's eigenbasis, without the O(n³) of finding it. It matters most where K is too large to store, and each true
    product would rebuild it.

    A few random witnesses, kept orthogonal to the basis and stored in front of it, measure a vector's distance from the
    span. One pass thus gives the coordinates and tells whether they suffice. For tensors on the CPU.
    """

    _TOLERANCE = 1e-12
    _WITNESSES = 6  # all six underrate a distance a hundredfold with a probability below 10⁻¹²

    def __init__(self, product: Product, n: int, m: int) -> None:
        self._product = product
        self._capacity = min(min(n, m) // 4, _MAX_BASIS_ENTRIES // max(n, m))
        self._vectors = torch.empty(self._WITNESSES + self._capacity, m, dtype=torch.float64, device="cpu")
        self._images = self._vectors.new_empty(self._capacity, n)
        self._forget()

    @property
    def _witnesses(self) -> Tensor:
        return self._vectors[: self._WITNESSES]

    @property
    def _basis(self) -> Tensor:
        return self._vectors[self._WITNESSES :]

    def _resize(self, size: int) -> None:
        self._size = size
        self._known_vectors, self._known_images = self._vectors[: self._WITNESSES + size], self._images[:size].T

    def _forget(self) -> None:
        self._resize(0)
        draws = np.random.default_rng(0).normal(size=self._witnesses.shape)
        self._witnesses.copy_(torch.from_numpy(draws))

    def __call__(self, alpha: Tensor) -> Tensor:
        if alpha.shape[1] > self._capacity:
            return self._product(alpha)
        projections = torch.mm(self._known_vectors, alpha)
        # On so few values, plain Python costs a fraction of the calls into torch or numpy.
        columns = list(zip(*projections.tolist(), strict=True))
        lengths = [math.hypot(*column) for column in columns]
        if not math.isfinite(sum(lengths)):
            return alpha.new_full((self._images.shape[1], alpha.shape[1]), math.nan)
        distances = (math.hypot(*column[: self._WITNESSES]) for column in columns)
        if any(distance > self._TOLERANCE * length for distance, length in zip(distances, lengths, strict=True)):
            self._extend(alpha)
            projections = torch.mm(self._known_vectors, alpha)
        return torch.mm(self._known_images, projections[self._WITNESSES :])

    def _extend(self, alpha: Tensor) -> None:
        """Take α's columns into the orthonormal basis, with one true product for them all."""
        if self._size + alpha.shape[1] > self._capacity:
            self._forget()
        known = self._size
        for column in alpha.T:
            basis = self._basis[: self._size]
            rest = column - (basis @ column) @ basis
            # Below the tolerance, so that what the witnesses overrate is not examined again at every step.
            if rest.norm() > self._TOLERANCE / 100 * column.norm():
                # A second pass of Gram-Schmidt, since the rest may be little more than the first one's rounding error.
                rest -= (basis @ rest) @ basis
                self._basis[self._size] = rest.div_(rest.norm())
                self._witnesses.addr_(self._witnesses @ rest, rest, alpha=-1)
                self._resize(self._size + 1)
        if self._size > known:
            self._images[known : self._size] = self._product(self._basis[known : self._size].T).T

    def rows(self, alpha: Tensor, rows: Tensor) -> Tensor:
        return self._product.rows(alpha, rows)


def matrix_product(block: Block, x: Tensor, centres: Tensor) -> Product:
    """The quickest product that fits the memory limit."""
    entries = len(x) * len(centres)
    stored = entries <= _MAX_STORED_ENTRIES
    product = StoredProduct(dense_matrix(block, x, centres)) if stored else TiledProduct(block, x, centres)
    # Deciding whether a vector is new would make the host wait for an accelerator at every step.
    if entries >= _MIN_REMEMBERED_ENTRIES and x.device.type == "cpu":
        return RememberedProduct(product, len(x), len(centres))
    return product


class LineProduct(Product):
    """The product on a line with ``K = constant + bilinear·xx′ + linear·|x − x′| + cubic·|x − x′|³``.

    Prefix sums give it in O(n + m). For odd p, ``|x − c|^p = 2 (x − c)₊^p − (x − c)^p``, and each side is a polynomial
    in c. So four running sums of ``α cᵏ`` over the sorted centres give every row. They advance a stretch at a time,
    which stays in the cache.
    """

    _STRETCH = 2**14

    def __init__(
        self, x: Tensor, centres: Tensor, *, constant: float, bilinear: float, linear: float, cubic: float
    ) -> None:
        self._constant, self._bilinear, self._linear, self._cubic = constant, bilinear, linear, cubic
        knots, order = centres[:, 0].sort()
        self._x, x_order = (knots, order) if x is centres else x[:, 0].sort()
        self._rank, order = x_order.argsort().int(), order.int()
        self._sorted_result = torch.empty_like(self._x)
        # The last centre at or below each point. With the centres as the points, the running sums already line up.
        last = torch.arange(len(x), device=x.device) if x is centres else torch.searchsorted(knots, self._x) - 1
        starts = range(0, len(knots), self._STRETCH)
        edges = [*torch.searchsorted(last, last.new_tensor(starts)).tolist(), len(x)]
        self._stretches = [
            (
                order[start : start + self._STRETCH],
                knots[start : start + self._STRETCH],
                slice(low, high),
                slice(None) if x is centres else last[low:high] - start,
            )
            for start, (low, high) in zip(starts, pairwise(edges), strict=True)
        ]

    def __call__(self, alpha: Tensor) -> Tensor:
        columns = [self._column(column) for column in alpha.T]
        return columns[0][:, None] if len(columns) == 1 else torch.stack(columns, dim=1)

    def _column(self, alpha: Tensor) -> Tensor:
        result, totals = self._sorted_result.zero_(), alpha.new_zeros(4)
        for order, knots, points, last in self._stretches:
            sums = alpha.new_empty(4, len(order))
            torch.index_select(alpha, 0, order, out=sums[0])
            for lower, higher in pairwise(sums):
                torch.mul(lower, knots, out=higher)
            sums[:, 0] += totals
            totals = sums.cumsum_(1)[:, -1]
            self._add_powers(result[points], self._x[points], sums[:, last], 2.0)
        for x, part in zip(self._x.split(self._STRETCH), result.split(self._STRETCH), strict=True):
            self._add_powers(part, x, totals, -1.0)
            part.addcmul_(x, totals[1], value=self._bilinear).add_(totals[0], alpha=self._constant)
        return result.index_select(0, self._rank)

    def _add_powers(self, result: Tensor, x: Tensor, sums: Tensor, factor: float) -> None:
        """Add ``factor · Σ α (linear (x − c) + cubic (x − c)³)``, given ``sums[k] = Σ α cᵏ``, by Horner's rule."""
        first = (x * sums[0]).sub_(sums[1])
        result.add_(first, alpha=factor * self._linear)
        third = first.sub_(sums[1], alpha=2).mul_(x).add_(sums[2], alpha=3).mul_(x).sub_(sums[3])
        result.add_(third, alpha=factor * self._cubic)


def largest_eigenvalue(product: Callable[[Tensor], Tensor], size: int, device: torch.device) -> float:
    """The top eigenvalue of a symmetric ``(size, size)`` matrix given as a product, by Lanczos from a fixed start."""
    if size <= 32:
        return float(torch.linalg.eigvalsh(product(torch.eye(size, dtype=torch.float64, device=device)))[-1])

    def multiply(vector: np.ndarray) -> np.ndarray:
        return product(torch.tensor(vector, device=device).reshape(size, 1)).cpu().numpy()

    operator = scipy.sparse.linalg.LinearOperator((size, size), multiply, dtype=np.float64)
    start = np.random.default_rng(0).random(size)
    return float(scipy.sparse.linalg.eigsh(operator, 1, which="LA", v0=start, ncv=10, tol=1e-10)[0][0])
