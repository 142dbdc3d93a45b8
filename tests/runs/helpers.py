"""Small Trainers and diagnostics for the tests of models, data and runs."""

from pytorch_lightning import Trainer

from lfp_lightning.callbacks.diagnostic import Diagnostic


def quiet_trainer(*, devices=1, **options):
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = "auto" if devices == 1 else "ddp_fork"
    return Trainer(
        accelerator="cpu", devices=devices, strategy=strategy, enable_model_summary=False, **{**defaults, **options}
    )


class OutputSize(Diagnostic):
    """The root mean square of the output."""

    default_name = "size"

    def measure(self, model, probe):
        return {"rms": float(model(probe.x).square().mean().sqrt())}
