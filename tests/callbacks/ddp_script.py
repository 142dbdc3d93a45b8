"""A user's training script, for the launchers that need one."""

import sys

import torch

from lfp_lightning.record import save_records
from lfp_lightning.testing.subject import SeedEachStep
from tests.callbacks.harness import every_diagnostic, fit

if __name__ == "__main__":
    two_nodes = {"strategy": "ddp", "devices": 1, "num_nodes": 2}
    settings = two_nodes if sys.argv[1] == "torchrun" else {"strategy": sys.argv[1], "devices": 2}
    diagnostics = every_diagnostic(strict=True)
    model = fit([SeedEachStep(), *diagnostics], **settings)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        save_records([diagnostic.record for diagnostic in diagnostics], "readings.pt")
        torch.save(model.state_dict(), "weights.pt")
