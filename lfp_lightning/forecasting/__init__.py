"""The mathematics of forecasting a run: the kernel's flow from the present step, its corrections, and their scores.

The LFP equation holds a kernel fixed. That of step 0 lasts about ten steps under Adam, so it is taken afresh at each
forecast's step t.

1. ``linearised``: the weights follow dz/dτ = −force − A z, with A = √P Jᵀ H J √P + D. J is the Jacobian of all the
   loss's terms, H the loss's curvature (``gauss_newton``), and P and D the optimizer's diagonal and decay
   (``update_rule``), as a ``real_step`` bears them out. Products are summed over the batches, and no matrix is formed.
2. ``dynamics``: Lanczos runs until the solution at 10t has converged. A cross-entropy, whose curvature fades, is
   integrated in that space. Full-batch SGD on a kernel that stands still takes its own updates, which is exact.
3. ``rates``: τ is the sum of the learning rates to come. A kernel that moves grows, so update u counts (u / t)^1.2
   times, or (u / t)^0.8 under SGD. The motion is measured on a fixed vector.
4. ``course``: one Jacobian-vector product for each of a few directions of the weights gives the prediction on any
   points at every step. ``tracker`` turns that into the training data's errors, and ``held_out`` into the others'.
5. ``corrections``: earlier forecasts set the intervals, and correct the training errors but not the held-out ones,
   which gain nothing by it. Where the kernel has been losing to ``extrapolation``, that takes over.
"""
