"""Seeded points and comparisons shared by the tests of the LFP theory."""

import torch


def ball(n, d, seed=0, radius=1.0):
    """Points at all distances from the origin up to ``radius``."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, d, dtype=torch.float64, generator=generator)
    return radius * x / x.norm(dim=1, keepdim=True) * torch.rand(n, 1, dtype=torch.float64, generator=generator) ** 0.5


def relative_error(value, reference):
    return float((value - reference).norm() / reference.norm())
