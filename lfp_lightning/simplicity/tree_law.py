"""The exact distribution of the function that a random AND/OR tree computes, and the bounds of Theorem 1.

A function's complexity L is the number of internal nodes of its smallest tree, which has L + 1 leaves.
"""

import math

import numpy as np
from scipy.special import gammaln

from lfp_lightning.core.errors import UsageError
from lfp_lightning.simplicity.bits import all_inputs, truth_table

_MOST_VARIABLES = 4


def function_distribution(n_variables: int, size: int) -> np.ndarray:
    """The exact distribution of the function that a random tree computes.

    Pₘ = Σᵢ (Cᵢ Cₘ₋₁₋ᵢ / Cₘ) Pᵢ ∗ Pₘ₋₁₋ᵢ, where C is Catalan and ∗ averages the AND and OR of independent draws.

    Args:
        n_variables: n.
        size: m.

    Returns:
        The probability of each truth table under trees of m = ``size`` internal nodes, to an absolute 10⁻¹³.

    Example:
        >>> float(function_distribution(2, 3)[0b0110].round(12)) == 1 / 640
        True
    """
    if size < 0:
        raise UsageError(f"size must not be negative, and is {size}.")
    law = _literals(n_variables) / (2 * n_variables)
    sizes = np.arange(size + 1)
    log_catalan = gammaln(2 * sizes + 1) - gammaln(sizes + 1) - gammaln(sizes + 2)
    implied = np.empty((size + 1, len(law)))
    for m in range(1, size + 1):
        implied[m - 1] = _superset_sums(law, +1)
        shares = np.exp(log_catalan[:m] + log_catalan[:m][::-1] - log_catalan[m])
        conjunction = _superset_sums(np.einsum("i,if,if->f", shares / shares.sum(), implied[:m], implied[:m][::-1]), -1)
        law = (conjunction + conjunction[::-1]) / 2  # By De Morgan, OR gives f as often as AND gives ¬f.
    return law.clip(min=0)


def complexities(n_variables: int) -> np.ndarray:
    """The complexity L of each truth table: the number of internal nodes of its smallest tree.

    Args:
        n_variables: n.

    Returns:
        Integers of shape ``(2^2ⁿ,)``, indexed by truth table.

    Example:
        >>> complexities(2)[[0b1010, 0b1000, 0b0110]].tolist()
        [0, 1, 3]
    """
    complexity = np.where(_literals(n_variables), 0, -1)
    implied: list[np.ndarray] = []
    while (complexity < 0).any():
        implied.append(_superset_sums((complexity == len(implied)).astype(np.int64), +1))
        reached = _superset_sums((np.stack(implied) * np.stack(implied[::-1])).sum(0), -1) > 0
        complexity[(reached | reached[::-1]) & (complexity < 0)] = len(implied)
    return complexity


def overfitting_bound(n_variables: int, complexity: int, samples: int, epsilon: float) -> float:
    """The bound of Eq. 1 with its constant, min(1, 4 (8n)ᴸ⁺¹ (½ + ε)ˢ).

    For large trees and s independent uniform inputs, it bounds the chance that the naive algorithm's result
    agrees with the target on no more than ½ + ε of all inputs. The paper's exponent is L, but the bound P(f) ≥ ¼ (8n)⁻ᴸ
    behind it holds only when leaves are counted.

    Args:
        n_variables: n.
        complexity: L, of the target.
        samples: s.
        epsilon: ε.

    Example:
        >>> overfitting_bound(784, complexity=50, samples=1000, epsilon=0.1) < 1e-27
        True
    """
    if n_variables < 1 or complexity < 0 or samples < 0:
        raise UsageError("n_variables must be positive, and complexity and samples not negative.")
    return math.exp(min(0.0, math.log(4) + (complexity + 1) * math.log(8 * n_variables) - samples * _rate(epsilon)))


def learnable_complexity(n_variables: int, samples: int, epsilon: float = 0.0) -> int:
    """⌊b s / ln n⌋ with b = −ln(½ + ε): the largest L that Theorem 1 covers, in its limit of many variables.

    Args:
        n_variables: n.
        samples: s.
        epsilon: ε.

    Example:
        >>> learnable_complexity(784, samples=10**6)
        104007
    """
    if n_variables < 2 or samples < 0:
        raise UsageError(f"n_variables must be at least 2 and samples not negative, not {n_variables} and {samples}.")
    return math.floor(_rate(epsilon) * samples / math.log(n_variables))


def _rate(epsilon: float) -> float:
    if not 0 <= epsilon < 0.5:
        raise UsageError(f"epsilon must be at least 0 and below ½, not {epsilon}.")
    return -math.log(0.5 + epsilon)


def _literals(n_variables: int) -> np.ndarray:
    if not 1 <= n_variables <= _MOST_VARIABLES:
        raise UsageError(
            f"The exact law lists all 2^(2^n) functions, which is possible for 1 to {_MOST_VARIABLES} variables and "
            f"not for {n_variables}. Sample with random_trees instead."
        )
    tables = [truth_table(values) for variable in all_inputs(n_variables).T for values in (variable, ~variable)]
    return np.isin(np.arange(2**2**n_variables), tables)


def _superset_sums(values: np.ndarray, sign: int) -> np.ndarray:
    """Σ of values[g] over all g ⊇ f, which turns AND into a product; with sign −1, the inverse."""
    values = values.copy()
    for bit in range(len(values).bit_length() - 1):
        pairs = values.reshape(-1, 2, 2**bit)
        pairs[:, 0] += sign * pairs[:, 1]
    return values
