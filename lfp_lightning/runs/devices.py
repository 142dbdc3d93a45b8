"""Which devices a run takes when the user does not say, and how they are named."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import MPSAccelerator
from pytorch_lightning.plugins.environments import SLURMEnvironment


def default_devices(options: Mapping[str, Any]) -> int | str:
    """One device, where Lightning would take every GPU, unless a strategy, more nodes or a launcher ask for several."""
    launched = "WORLD_SIZE" in os.environ or (SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1)
    asked = options.get("strategy", "auto") != "auto" or options.get("num_nodes", 1) > 1
    return "auto" if launched or asked else 1


def with_default_devices(options: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer's options, with the CPU in place of a Mac's GPU where that cannot do what they ask."""
    options = {"devices": default_devices(options), **options}
    beyond_mps = (
        str(options.get("precision")).startswith("64")
        or torch.get_default_dtype() == torch.float64
        or options.get("strategy", "auto") != "auto"
        or options["devices"] not in (1, "1", -1, "-1", "auto", [0])
    )
    if beyond_mps and options.get("accelerator", "auto") == "auto" and MPSAccelerator.is_available():
        options["accelerator"] = "cpu"
    return options


def describe_devices(trainer: Trainer) -> str:
    """Such as "cuda:0: NVIDIA H100", or "cpu, in 2 processes"."""
    # `root_device` depends on a rank, which the processes do not have yet.
    devices = getattr(trainer.strategy, "parallel_devices", None) or [trainer.strategy.root_device]
    text = ", ".join(dict.fromkeys(map(str, devices)))
    processes = len(devices) * trainer.num_nodes
    if processes > 1:
        return f"{text}, in {processes} processes" + (f" on {trainer.num_nodes} nodes" if trainer.num_nodes > 1 else "")
    if devices[0].type != "cuda":
        return text
    if (count := torch.cuda.device_count()) > 1:
        text += f", one of {count} GPUs (devices=-1 takes all)"
    # Asking for the name starts CUDA, after which no worker can be forked.
    return text if trainer.strategy.launcher else f"{text}: {torch.cuda.get_device_name(devices[0])}"
