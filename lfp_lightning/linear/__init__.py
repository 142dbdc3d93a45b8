"""A network as a linear model in its weights: the choice of kernel, the model itself, and its solvers."""
