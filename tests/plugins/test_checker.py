import pytest
import torch

from callbacks.sharpness import Sharpness
from lfp_lightning.callbacks import Diagnostic
from lfp_lightning.testing import check_plugin


class Perturbs(Diagnostic):
    def measure(self, model, probe):
        return {}

    def after_step(self, model, optimizer):
        next(model.parameters()).mul_(1.001)


class Forgets(Diagnostic):
    steps = 0

    def after_step(self, model, optimizer):
        self.steps += 1

    def measure(self, model, probe):
        return {"steps": self.steps}


class Remembers(Forgets):
    def get_state(self):
        return {"steps": self.steps}

    def set_state(self, state):
        self.steps = state["steps"]


class CentresEachShare(Diagnostic):
    def measure(self, model, probe):
        return {"spread": self.map_rows(lambda rows, offset: rows - rows.mean(0), probe.x).norm()}


class UsesAHook(Diagnostic):
    def measure(self, model, probe):
        return {}

    def on_before_backward(self, *_):
        torch.rand(1)


@pytest.mark.parametrize("plugin", [Sharpness, Remembers])
def test_sound_plugins_pass_and_the_callers_generator_is_untouched(plugin):
    before = torch.get_rng_state()
    check_plugin(plugin)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (Perturbs, "changes training"),
        (UsesAHook, "changes training"),
        (Forgets, "first in 'steps' at step 6"),
        (CentresEachShare, "two ranks.*'spread'"),
    ],
)
def test_each_fault_is_named(plugin, message):
    with pytest.raises(AssertionError, match=message):
        check_plugin(plugin)
