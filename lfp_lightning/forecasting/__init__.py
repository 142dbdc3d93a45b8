"""The mathematics of forecasting a run: the kernel's flow from the present step, its corrections, and their scores."""
