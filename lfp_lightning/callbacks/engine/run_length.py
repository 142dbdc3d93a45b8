"""How long a Trainer is going to train."""

import math

import pytorch_lightning as pl


def planned_steps(trainer: pl.Trainer) -> int | None:
    """The step at which training is to end, or None if nothing says."""
    batches, ends = trainer.num_training_batches, [trainer.max_steps] * (trainer.max_steps >= 0)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and batches < math.inf:
        served = trainer.fit_loop.epoch_loop.batch_progress.total.ready
        # Under manual optimisation a batch takes as many steps as the module makes, and each of them counts.
        manual = not trainer.lightning_module.automatic_optimization and trainer.global_step and served
        an_epoch = batches * trainer.global_step / served if manual else steps_an_epoch(trainer)
        ends.append(round(trainer.max_epochs * an_epoch))
    return max(min(ends), trainer.global_step) if ends else None


def steps_an_epoch(trainer: pl.Trainer) -> int:
    """Under automatic optimisation, and for a loader that has a length."""
    return math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
