"""Jacobians by the input: the layers of a network, and their Lyapunov exponents."""
