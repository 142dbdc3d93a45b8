"""Jacobians by the weights: the neural tangent kernel (NTK), and the linearised network."""
