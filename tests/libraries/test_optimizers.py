"""A linear model's gap is rounding under other people's optimizers, and they are stepped once."""

from functools import partial

import pytest
import schedulefree
from timm.optim import create_optimizer_v2

from tests.callbacks.test_twin_matrix import LOSSES, Linear, assert_is_its_own_twin

TIMM = ["lamb", "adan", "lookahead_adam", "adamp", "lars", "lion", "madgrad", "adabelief", "nadamw", "adopt", "mars"]
CHOSEN = ["squared", "in the network", "annealed in a buffer"]


@pytest.mark.parametrize("loss", CHOSEN)
@pytest.mark.parametrize("name", TIMM)
def test_timm(name, loss):
    assert_is_its_own_twin(partial(Linear, *LOSSES[loss], partial(create_optimizer_v2, opt=name, lr=0.05)))


class SwitchingModes(Linear):
    """As schedulefree asks: the weights are the averaged ones outside training."""

    def on_train_epoch_start(self):
        self.trainer.optimizers[0].train()

    def on_train_epoch_end(self):
        self.trainer.optimizers[0].eval()


@pytest.mark.filterwarnings("ignore:.*weights were replaced")
@pytest.mark.parametrize("loss", CHOSEN)
@pytest.mark.parametrize("name", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_schedulefree(name, loss):
    assert_is_its_own_twin(partial(SwitchingModes, *LOSSES[loss], partial(getattr(schedulefree, name), lr=0.1)))
