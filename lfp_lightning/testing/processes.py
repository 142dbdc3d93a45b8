"""Ranks on the CPU for tests, on machines where ``ddp_fork`` cannot work.

With an accelerator present, a process that has run one backward pass leaves its forked children unable to
differentiate. ``ddp_spawn`` is no substitute: it cannot send a lambda or a local class, and it seeds its ranks afresh.
"""

import os
import random
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch import multiprocessing

from lfp_lightning.core.internals import COLLECT_RANKS, RUN_RANK


def can_fork() -> bool:
    """Whether a child forked from this process can train, whatever this process has done before."""
    return sys.platform == "linux" and not torch.accelerator.is_available()


def cpu_ddp() -> DDPStrategy:
    """A DDP strategy whose ranks start as copies of this process: by a fork where that works."""
    return DDPStrategy(start_method="fork") if can_fork() else FreshProcessDDP()


def start_fresh(function: Callable[..., object], count: int, *arguments: object) -> multiprocessing.ProcessContext:
    """Call ``function(index, *arguments)`` in new processes that have this one's environment and random state.

    ``function`` goes by value, so it may be a closure. ``arguments`` are for what only multiprocessing can send.
    """
    # A fork server is a clean process that pays for the imports once. macOS's libraries do not survive a fork.
    method = "forkserver" if sys.platform == "linux" else "spawn"
    if method == "forkserver":
        multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    generators = (torch.get_rng_state(), np.random.get_state(), random.getstate())  # noqa: NPY002
    payload = cloudpickle.dumps((function, generators, torch.get_num_threads(), torch.get_default_dtype()))
    return multiprocessing.start_processes(
        _enter, (payload, dict(os.environ), *arguments), count, join=False, start_method=method
    )


def _enter(index: int, payload: bytes, environment: dict[str, str], *arguments: object) -> None:
    os.environ.clear()
    os.environ.update(environment)
    function, generators, threads, dtype = cloudpickle.loads(payload)
    torch.set_num_threads(threads)
    torch.set_default_dtype(dtype)
    torch.set_rng_state(generators[0])
    np.random.set_state(generators[1])  # noqa: NPY002
    random.setstate(generators[2])
    function(index, *arguments)


class FreshProcessDDP(DDPStrategy):
    """``ddp_fork`` without a fork of this process."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "start_method": "spawn"})

    @property
    def launcher(self) -> Any:
        if (launcher := super().launcher) is not None:
            vars(launcher)["launch"] = self._launch
        return launcher

    def _launch(self, function: Callable, *args: object, trainer: pl.Trainer, **kwargs: object) -> object:
        assert self.cluster_environment is not None
        os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
        run, collect = RUN_RANK.of(self.launcher), COLLECT_RANKS.of(self.launcher)
        queue = multiprocessing.get_context("spawn").SimpleQueue()
        ranks = start_fresh(lambda at, out: run(at, trainer, function, args, kwargs, out), trainer.num_devices, queue)
        self.launcher.procs = ranks.processes
        while not ranks.join():
            pass
        collect(output := queue.get(), trainer)
        return output.trainer_results
