"""The private names of torch, Lightning and wandb that we use for want of a public way. No other file spells one.

We also rely on the names of autograd nodes, ``CheckpointFunction``, and the ``aten`` backward kernels of LayerNorm and
BatchNorm.
"""

import pkgutil
import sys
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch

from lfp_lightning.core.errors import NotApplicableError


class Private:
    """A name that its library may drop. It is looked up only when it is used, so importing us never fails over it.

    Args:
        name: A path of attributes, or ``module:attribute``.
        feature: What stands down without it.
        library: The package that has it; Lightning's is under either of its names.
    """

    def __init__(self, name: str, feature: str, library: str = "torch") -> None:
        self.name, self.feature, self.library, self._get = name, feature, library, attrgetter(name)

    def of(self, owner: object = None) -> Any:
        """The attribute of ``owner``, or with no owner that of the module named. NotApplicableError if it is gone."""
        try:
            return pkgutil.resolve_name(self.name) if owner is None else self._get(owner)
        except (AttributeError, ImportError) as error:
            library = sys.modules.get(self.library) or sys.modules.get("lightning")
            raise NotApplicableError(
                f"{self.library} {getattr(library, '__version__', '')} has no {self.name}, which is needed to "
                f"{self.feature}. Upgrade lfp-lightning, or install an earlier {self.library}."
            ) from error

    def find(self, owner: object) -> Any:
        """The attribute of ``owner``, or None: for a name that only some objects have, or that can be done without."""
        try:
            return self._get(owner)
        except AttributeError:
            return None


_UNDO, _TWIN, _PL = "leave a model as it was", "train the twin", "pytorch_lightning"

PARAMETERS, BUFFERS, SUBMODULES = (Private(name, _UNDO) for name in ("_parameters", "_buffers", "_modules"))
FORWARD_HOOKS = [Private(name, "tell what hooks a module has") for name in ("_forward_pre_hooks", "_forward_hooks")]
BACKWARD_HOOKS = [Private(name, "turn hooks on gradients off") for name in ("_backward_hooks", "_backward_pre_hooks")]
MODULE_STATE = [PARAMETERS, BUFFERS, SUBMODULES, *FORWARD_HOOKS, *BACKWARD_HOOKS]
GRADIENT_HOOKS = [BACKWARD_HOOKS[0], Private("_post_accumulate_grad_hooks", "turn hooks on gradients off")]
GLOBAL_HOOKS = [Private(f"modules.module._global_forward_{kind}", _UNDO) for kind in ("pre_hooks", "hooks")]
FILE_WRITER = Private("_C.PyTorchFileWriter", "keep a replay from overwriting what torch.save wrote")
SCRIPT_STATE = Private("_concrete_type.get_attributes", "put a scripted module back")
IS_VIEW = Private("_is_view", _UNDO)
VERSION = Private("_version", "see that a tensor was written into")
NO_MODES = Private("_C.DisableTorchFunction", "keep our own work out of a recorded step")
TOP_MODE = Private("overrides._get_current_function_mode", "let one guard do the work of two")
DISPATCH_MODE = Private("torch.utils._python_dispatch:TorchDispatchMode", "see each kernel that a step runs")
NODE_OUTPUTS = Private("_input_metadata", "size the graph of a loss")
RECOMPUTE = Private("_checkpoint_without_reentrant_gen", "differentiate through checkpoints")  # two names start so
COMPILED = Private("_orig_mod", "name the layers of a compiled module")
WEIGHT_NORM = Private("_weight_norm", _TWIN)
DECOMPOSITIONS = Private("torch._decomp:decomposition_table", "train the twin of a recurrent network off the CPU")
FOREACH_NORM = Private("_foreach_norm", "see whether something else moved the weights")
STEP_HOOKS = Private("_optimizer_step_post_hooks", "copy an optimizer")
ZERO_DEFAULTS = Private("_optim_defaults", "copy a ZeroRedundancyOptimizer")
TRAINER = Private("_trainer", "copy a module without its Trainer", _PL)
VALIDATION_SOURCE = Private("fit_loop.epoch_loop.val_loop._data_source", "sample the validation data", _PL)
BATCH_PROGRESS = Private("fit_loop.epoch_loop.batch_progress", "count a run's batches", _PL)
SAVE_INTERVAL = Private("_every_n_train_steps", "read before a ModelCheckpoint looks", _PL)
WRAPPED_SAMPLER = Private("dataset._sampler", "sample the data of a custom sampler under DDP", _PL)
FABRIC_LOADER = Private("_dataloader", "sample a loader that Fabric has wrapped", "lightning_fabric")
LOGGER_PREFIX = Private("_prefix", "log to wandb under the logger's prefix", _PL)
WANDB_ARGUMENTS = Private("_wandb_init", "put the trials of cures in the logger's project", _PL)
WANDB_OFFLINE = Private("_offline", "keep the trials of cures offline with the logger", _PL)
WANDB_LOG = Private("_log", "see how the user's own rows are numbered", "wandb")
BATCH_VALUE = Private("_forward_cache", "see the loss that a metric logs", "torchmetrics")
DEFAULT_STORE = Private("torch.distributed.distributed_c10d:_get_default_store", "reach the other ranks")
GROUP_TIMEOUT = Private("_timeout", "give up on a rank before the run does", _PL)
SIGNALS = Private("_signal_connector", "save the weights on an early SIGTERM", _PL)
START_METHOD = Private("_start_method", "pass signals on to spawned ranks", _PL)
RUN_RANK, COLLECT_RANKS = (
    Private(name, "start ranks afresh", _PL) for name in ("_wrapping_function", "_recover_results_in_main_process")
)


def unrecorded() -> AbstractContextManager[None]:
    """A context whose operations no function mode or tensor subclass sees."""
    return NO_MODES.of(torch)()


def trainer_of(model: object) -> Any:
    """The Trainer, of either namespace, that a LightningModule is attached to. None for any other module."""
    return TRAINER.of(model) if hasattr(type(model), "manual_backward") else None


def optimizer_hooks() -> list[str]:
    """The names of the attributes in which an optimizer keeps its hooks."""
    STEP_HOOKS.of(sample := torch.optim.SGD([torch.empty(0)]))
    return [name for name in vars(sample) if name.endswith("_hooks")]


def is_mock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether this is what Lightning puts in the place of an optimizer that the module did not give."""
    return not optimizer.param_groups
