"""From batches, or from what the user passed as ``probe``, to a Probe."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lfp_lightning.core.batches import is_stream, join_batches, sample, sample_batches, seeded_rows
from lfp_lightning.core.calling import like_model, overrides
from lfp_lightning.core.errors import NotApplicableError, UsageError
from lfp_lightning.core.structures import map_tensors, plain, tensors_in
from lfp_lightning.core.unpacking import split_batch
from lfp_lightning.observing.observation import Observation
from lfp_lightning.observing.replaying import has_training_step
from lfp_lightning.watching.options import Options
from lfp_lightning.watching.probe import Probe


def user_pairs_points(model: nn.Module, options: Options, batch: object) -> bool:
    """Whether the user's arguments say how a batch becomes ``(x, y)`` and an output, so that no step is observed."""
    if options.unpack is not None or not has_training_step(model):
        return True
    if options.forward is None and options.target is None:
        return False
    try:
        parts = [part for part in split_batch(batch) if part is not None]
    except NotApplicableError:
        return False
    return options.forward is not None or (overrides(model, "forward") and len(parts) == len(tensors_in(batch)))


def observed_probe(observation: Observation, size: int | None, source: str) -> Probe:
    """At most ``size`` of the points that the module's own step makes of some batches."""
    observation = copy.copy(observation)  # Cutting changes it, and another probe may have other points of it.
    x, y = None, None
    with suppress(NotApplicableError):
        x, y = join_batches(observation.batches, None, None)
    if observation.call is None:
        x = torch.empty(observation.rows, 0) if x is None else x
    else:
        # The batch's own labels keep their shape, and serve where the loss could not be read.
        fits = y is not None and len(y) == len(observation.call.x)
        if observation.has_terms and not (fits and _same_values(y, observation.y)):
            y = observation.y
        elif not fits:
            y = None
        x = observation.cut(size)
    rows = seeded_rows(len(y), len(x) if observation.call else size) if y is not None else seeded_rows(len(x), size)
    x = x if observation.call else plain(x)[rows]
    return Probe(x, None if y is None else plain(y)[rows], source, observation=observation)


def _same_values(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None or one.numel() != other.numel():
        return False
    return bool((one.flatten() == other.flatten()).all())


def given_probe(given: Any, model: nn.Module, options: Options, default_size: int, most: int | None = None) -> Probe:
    """What a user passed as ``probe``. Tensors are taken whole unless a size is given; a dataset is sampled."""
    if isinstance(given, Probe):
        return given
    if hasattr(given, "__array__"):
        given = (given,)
    if isinstance(given, list | tuple) and len(given) in (1, 2) and hasattr(given[0], "__array__"):
        arrays = [torch.as_tensor(part) for part in given if part is not None]
        if len({len(array) for array in arrays}) > 1:
            raise UsageError(f"probe has {len(arrays[0])} inputs and {len(arrays[1])} targets. Give as many of each.")
        return Probe(*sample(TensorDataset(*arrays), options.probe_size))
    if not (hasattr(given, "__getitem__") or hasattr(given, "__iter__")) or isinstance(given, str):
        raise UsageError(f"probe must be (x, y), x alone, a dataset or a loader, not a {type(given).__name__}.")
    one_batch = hasattr(given, "keys")
    size = options.probe_size or (None if one_batch else default_size)
    batches = [given] if one_batch else sample_batches(given, size, whole=is_stream(given), most=most)
    if batches and not user_pairs_points(model, options, batches[0]):
        try:
            moved = [map_tensors(lambda tensor: like_model(tensor, model), batch) for batch in batches]
            return observed_probe(Observation(model, moved), size, "given")
        except NotApplicableError:
            # The step may need its Trainer. Calling the model on x alone is safe only if the batch holds nothing more.
            if len(tensors_in(batches[0])) > 2:
                raise
    try:
        return Probe(
            *(join_batches(batches, size, options.unpack) if one_batch else sample(given, size, options.unpack))
        )
    except NotApplicableError as error:
        raise UsageError(str(error)) from error
