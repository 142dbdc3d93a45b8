"""``watch()``: the diagnostics in a training loop of your own."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lfp_lightning.callbacks.diagnostic import Diagnostic
from lfp_lightning.callbacks.keeper import keeper_of, take_names
from lfp_lightning.callbacks.recommended import HeldOutSpectrum, recommended
from lfp_lightning.core.calling import device_of
from lfp_lightning.core.errors import NotApplicableError, UsageError, is_out_of_memory
from lfp_lightning.core.randomness import borrowed_randomness
from lfp_lightning.observing.rehearsal import rehearsal
from lfp_lightning.observing.replaying import run_step
from lfp_lightning.record import Record
from lfp_lightning.watching.closing import INTERRUPTED, Closing, new_report_path
from lfp_lightning.watching.conditions import guarded
from lfp_lightning.watching.plain_data import as_loader, holds_tensors, of_batches
from lfp_lightning.watching.plain_loop import PlainLoop
from lfp_lightning.watching.schedule import require_count
from lfp_lightning.watching.wandb_run import STEP_KEY, WandbRun
from lfp_lightning.watching.watch import Watch, has_lazy_layers

if TYPE_CHECKING:
    from wandb.sdk.wandb_run import Run

_DRAWS = 64  # of a loss that draws its own points: the most that a probe is made of


class Watching:
    """A plain loop's watch, as :func:`watch` returns it.

    Attributes:
        diagnostics: Those of ``diagnostics()``, in its order, and then the plugins.
        report_path: Where the report was written, once it is, on rank 0.
    """

    def __init__(self, loop: PlainLoop, diagnostics: Sequence[Diagnostic], report_path: Path | None, batch: object):
        self.diagnostics, self._loop, self._batch = list(diagnostics), loop, batch
        self.report_path: Path | None = None
        self._shows_its_loss = False
        self._watch: Watch | None = Watch(loop, Closing(report_path, on_written=self._note_report))
        take_names(keepers := [keeper_of(one) for one in self.diagnostics])
        for keeper, diagnostic in zip(keepers, self.diagnostics, strict=True):
            if not isinstance(diagnostic, HeldOutSpectrum) or loop.has("val"):
                keeper.join(self._watch, resume=False)
        try:
            self._advance(self._watch)
        except BaseException:
            self._release()
            raise

    def _note_report(self, path: Path) -> None:
        self.report_path = path

    @property
    def records(self) -> list[Record]:
        """Each diagnostic's record: the spectrum, the held-out spectrum, the forecast, the exponents, the plugins."""
        return [diagnostic.record for diagnostic in self.diagnostics]

    def step(self, loss: Tensor | float | None = None) -> None:
        """Count an optimizer step, and read the network if that is due. Call it after the scheduler's step, if any.

        Args:
            loss: The step's own, as the function given to :func:`watch` would have it. Without it nothing checks that
                this function is what the loop trains on.
        """
        loop = self._loop
        if loss is not None and self._watch is not None:
            self._shows_its_loss = True
            self._watch.review.referee.hear(loss)
        loop.step += 1
        if loop.step >= self._next_step and self._watch is not None:
            self._advance(self._watch)

    def _advance(self, watch: Watch) -> None:
        step, length = self._loop.step, self._loop.steps_an_epoch
        watch.epoch = step // length
        watch.review.referee.after_step()
        watch.review.note_the_mode()
        watch.begin(self._batch)
        watch.after_step(ends_epoch=step > 0 == step % length)
        if self._shows_its_loss and watch.review.is_due("train"):
            watch.review.before_unseen_step()
        self._next_step = watch.next_step(length)

    def close(self) -> None:
        """Take the last readings, print the verdict and write the report. Leaving the ``with`` block does this."""
        try:
            if (watch := self._watch) is not None:
                watch.epoch = self._loop.step // self._loop.steps_an_epoch
                watch.end_training()
                watch.finish()
        finally:
            self._release()

    def _release(self) -> None:
        if (watch := self._watch) is not None:
            self._watch = self._batch = None
            watch.release()
            for diagnostic in self.diagnostics:
                keeper_of(diagnostic).leave()

    def __enter__(self) -> "Watching":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._watch is not None and issubclass(kind, KeyboardInterrupt):
            self._watch.conclude(INTERRUPTED)
        self._release()


def watch(
    net: nn.Module,
    *,
    loss: Callable[..., object],
    train: object = None,
    val: object = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    report_path: str | Path | None = None,
    max_steps: int | None = None,
    scheduler: object = None,
    batch_size: int | None = None,
    plugins: Iterable[Diagnostic] = (),
    wandb_run: "Run | None" = None,
    budget: float | None = 0.05,
    **options: Any,
) -> Watching:
    """The diagnostics of ``diagnostics()``, for a loop of your own. Call ``step()`` after each optimizer step.

    Leaving the ``with`` block prints the verdict and writes the report. With no step, that is of the model as it is.

    Args:
        net: The network, with all the weights that are trained. Put several in an ``nn.ModuleList``.
        loss: ``batch -> loss``, as in your loop. It is called again in readings, and whatever it changes is put back.
        train: A loader, a dataset, a list of batches, or tensors such as ``(x, y)``, whose rows then come to ``loss``
            in that form. None for a loss that has its own points.
        val: Held-out data, likewise.
        optimizer: The loop's, or several. The forecast and the advice need it.
        report_path: The HTML file to write. By default a new one in the working directory.
        max_steps: The planned length of the run, for the forecast.
        scheduler: The optimizer's, stepped with each step or each epoch.
        batch_size: The rows of your own batches, if you cut those from tensors or a dataset. By default all of them.
        plugins: Further diagnostics.
        wandb_run: An open run that gets the numbers, the figures and the report.
        budget: As in ``diagnostics()``.
        **options: Likewise.

    Returns:
        A :class:`Watching`, which has taken the first readings.

    Raises:
        UsageError: If an argument is wrong, or ``loss`` fails on a batch of ``train``.
    """
    if not isinstance(net, nn.Module):
        raise UsageError(f"watch() takes the network first, as an nn.Module, not a {type(net).__name__}.")
    for name, count in (("max_steps", max_steps), ("batch_size", batch_size)):
        if count is not None:
            require_count(name, count)
    given: Sequence[Any] = (
        [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    )
    if not all(hasattr(one, "param_groups") for one in given):
        raise UsageError("optimizer must be the loop's optimizer itself, or a list of them.")
    plugins = list(plugins)
    if not all(isinstance(plugin, Diagnostic) for plugin in plugins):
        raise UsageError("plugins must be instances of Diagnostic, such as [Sharpness()].")
    diagnostics = [*recommended(budget, options), *plugins]
    loaders = {"train": as_loader("train", train, batch_size), "val": as_loader("val", val, batch_size)}
    loaders["train"] = loaders["train"] if train is not None or val is not None else of_batches([None])
    # Fabric's wrapper of an optimizer is of a class that Fabric makes up.
    loop = PlainLoop(net, loss, loaders, [getattr(one, "optimizer", one) for one in given], scheduler, max_steps)
    batch = _try_the_loss(loop)
    if (loader := loaders["train"]) is not None and train is not None:
        if holds_tensors(loader) and batch_size is None:
            loop.batches_per_update *= len(loader.dataset) / (loader.batch_size or 1)  # type: ignore[arg-type]
        elif batch is not None:
            loop.steps_an_epoch = max(1, len(loader))
    elif val is None and not has_lazy_layers(loop.model) and _loss_at(loop, None, 0) != _loss_at(loop, None, 1):
        loaders["train"] = of_batches([None] * _DRAWS)
    if wandb_run is not None and loop.speaks:
        loop.wandb = [WandbRun(wandb_run)]
        take_names([keeper_of(one) for one in diagnostics])
        for diagnostic in diagnostics:
            wandb_run.define_metric(f"{diagnostic.name}/*", step_metric=STEP_KEY)
    return Watching(loop, diagnostics, Path(report_path) if report_path else new_report_path(None), batch)


def _loss_at(loop: PlainLoop, batch: object, seed: int) -> float:
    model = loop.model
    with (
        guarded(loop),
        rehearsal(model, hooks=False) as snapshot,
        borrowed_randomness(seed, device_of(model), snapshot.generators),
        torch.enable_grad(),
    ):
        found = run_step(model, batch)
    if not isinstance(found, Tensor) or found.numel() != 1 or not found.requires_grad:
        raise UsageError("loss must return the tensor on which your loop calls backward(), with no item() or detach().")
    return float(found.detach())


def _try_the_loss(loop: PlainLoop) -> object:
    """Call it once, so that a mistake shows before training, and return the batch."""
    batch = None
    try:
        batch = loop.first_batch()
        if not has_lazy_layers(loop.model):
            _loss_at(loop, batch, 0)
    except UsageError:
        raise
    except Exception as error:
        if isinstance(error, NotApplicableError) or is_out_of_memory(error):
            return batch  # The diagnostics will say so, and the loop goes on.
        raise UsageError(
            f"loss failed on a batch of the data given to watch() ({type(error).__name__}: {error}). It must take "
            "a batch as train= serves it, or some of the rows of tensors. If it has its own points, leave out train=."
        ) from error
    return batch
