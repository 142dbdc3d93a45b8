"""With no arguments, a reading is of what the user's own step compares; what cannot be read does not stop the run."""

import queue
import warnings
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

import lfp_lightning
from lfp_lightning.callbacks import Diagnostic, FrequencySpectrum, LFPPrediction, LyapunovExponents
from lfp_lightning.testing.subject import Subject, subject_data
from tests.callbacks.harness import BUILT_IN, Validated, assert_same_weights, assert_unnoticed, column, fit, steps_of

X, Y = subject_data(48).tensors
LABELS = (Y > 0).float()


class Error(Diagnostic):
    def measure(self, model, probe):
        values, target = self.terms(model, probe)[0].values()
        return {"error": (values - target).norm(), "rows": len(target)}


class Plain(Subject):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))


def batches(x=X, y=Y, size=16):
    return partial(DataLoader, TensorDataset(x, y), size, shuffle=True)


def test_a_network_that_draws_noise_for_its_batch_has_the_exponents_of_its_mean():
    class Sampling(Plain):
        def forward(self, x):
            return self.net(x) + torch.randn(len(x), 1)

    noisy, plain = LyapunovExponents(strict=True), LyapunovExponents(strict=True)
    fit([noisy], Sampling, batches(), max_steps=1)
    fit([plain], Plain, batches(), max_steps=1)
    growth = [one.history[0]["exponents"] * one.history[0]["depth"] for one in (noisy, plain)]
    torch.testing.assert_close(*growth)


class Scaling(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 4.0  # which does not exist until the module's own hook has run

    def training_step(self, batch, batch_idx):
        return (self(batch[0] / self.scale) - (batch[1] - 20) / 2).square().mean()


@pytest.mark.parametrize("size", [4, 48], ids=["called", "replayed"])
def test_a_step_that_scales_reads_as_one_on_scaled_data(size):
    scaled, plain = ([Error(), *(make() for make in BUILT_IN)] for _ in range(2))
    model = fit(scaled, Scaling, batches(4 * X, 2 * Y + 20, size))
    fit(plain, Plain, batches(size=size))
    assert scaled[0].history[-1]["error"] == pytest.approx((model(X) - Y).norm().item(), rel=1e-4)
    for diagnostic, other, key in zip(scaled[1:], plain[1:], ("high_error", "gap", "layer_growth"), strict=True):
        torch.testing.assert_close(column(diagnostic, key), column(other, key), rtol=1e-3, atol=1e-4)


class Masked(Plain):
    def forward(self, values, mask=None):
        weights = torch.ones(values.shape[:2]) if mask is None else mask
        return (self.net(values)[..., 0] * weights).sum(1, keepdim=True)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch["values"], mask=batch["mask"]), batch["y"])


def test_masks_and_variable_lengths():
    rows = [X[: 1 + index % 5] + index / 9 for index in range(24)]

    def collate(some):
        values = nn.utils.rnn.pad_sequence(some, batch_first=True)
        return {"mask": values.any(2).float(), "values": values, "y": torch.stack([row.mean(0)[:1] for row in some])}

    diagnostics = [Error(strict=True), *(make(strict=True) for make in BUILT_IN)]
    run = partial(fit, module=Masked, train=partial(DataLoader, rows, 3, collate_fn=collate))
    assert_unnoticed(run, diagnostics, [0, 8, 16])
    model = run()
    expected = torch.stack([model.net(row).sum() - row.mean(0)[0] for row in rows]).norm()
    assert diagnostics[0].history[-1]["error"] == pytest.approx(expected.item(), rel=1e-5)


class ByHand(Plain):
    def training_step(self, batch, batch_idx):
        return (1 - (2 * batch[1] - 1) * self(batch[0])).relu().mean()


class Declared(Plain):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        lfp_lightning.observe(logits, batch[1], inputs=batch[0], link="sigmoid")
        return (1 - (2 * batch[1] - 1) * logits).relu().mean()


def stands_down(diagnostic, cause, **settings):
    """It warns once and records why, and the run is as it is unwatched."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_weights(fit([diagnostic], **settings), fit(**settings))
    (message,) = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert cause in message and cause in diagnostic.context["stood_down"] and len(diagnostic.failures) == 1


@pytest.mark.parametrize("options", [{}, {"probe": (X, LABELS)}])
def test_a_hinge_is_declined_and_the_remedy_works(options):
    stands_down(FrequencySpectrum(**options), "lfp_lightning.observe(", module=ByHand, train=batches(y=LABELS))
    model = fit([error := Error(**options)], Declared, batches(y=LABELS))
    assert error.history[-1]["error"] == pytest.approx((model(X).sigmoid() - LABELS).norm().item(), rel=1e-5)


def test_the_others_still_read_it_and_strict_raises_before_the_first_step():
    run = partial(fit, module=ByHand, train=batches(y=LABELS))
    assert_unnoticed(run, [LFPPrediction(strict=True), LyapunovExponents(strict=True)], [0, 3, 6])
    with pytest.raises(ValueError, match="observe"):
        run([FrequencySpectrum(strict=True)])


def test_standing_down_does_not_trip_a_monitor():
    with pytest.warns(RuntimeWarning, match="stands down"):
        model = fit([FrequencySpectrum(), EarlyStopping("spectrum/low_error")], ByHand, batches(y=LABELS))
    assert model.global_step == 6


def test_a_class_too_rare_for_the_probe_and_the_remedy():
    x = torch.randn(20_000, 2, generator=torch.Generator().manual_seed(0))
    y = (torch.arange(20_000) < 3).float()[:, None]
    settings = {"module": Declared, "train": batches(x, y, 512), "max_steps": 2}
    stands_down(FrequencySpectrum(probe_size=50), "with the rare classes", **settings)
    assert_unnoticed(partial(fit, **settings), [FrequencySpectrum(probe=(x[:50], y[:50]))], [0, 2])


class Graphs:
    def __init__(self, graphs):
        self.x, self.y = torch.cat(graphs), torch.stack([nodes.mean(0)[:1] for nodes in graphs])
        self.batch = torch.cat([torch.full((len(nodes),), index) for index, nodes in enumerate(graphs)])


class OnGraphs(Plain):
    def forward(self, graphs):
        return torch.zeros_like(graphs.y).index_add(0, graphs.batch, self.net(graphs.x))

    def training_step(self, graphs, batch_idx):
        return F.mse_loss(self(graphs), graphs.y)


class DeclaredGraphs(OnGraphs):
    def training_step(self, graphs, batch_idx):
        sums = torch.zeros(len(graphs.y), 2).index_add(0, graphs.batch, graphs.x)
        lfp_lightning.observe(prediction := self(graphs), graphs.y, inputs=sums)
        return F.mse_loss(prediction, graphs.y)


def test_graphs():
    train = partial(DataLoader, [X[index : index + 2 + index % 3] for index in range(24)], 8, collate_fn=Graphs)
    stands_down(FrequencySpectrum(), "inputs=vectors", module=OnGraphs, train=train)
    stands_down(LyapunovExponents(), "batch of graphs", module=OnGraphs, train=train)
    diagnostics = [FrequencySpectrum(strict=True), LFPPrediction(strict=True)]
    assert_unnoticed(partial(fit, module=DeclaredGraphs, train=train), diagnostics, [0, 3, 6])


class Force(Plain):
    def __init__(self, guarded):
        super().__init__()
        self.guarded = guarded

    def forward(self, x):
        with torch.set_grad_enabled(self.guarded or torch.is_grad_enabled()):
            energy = self.net(x.requires_grad_()).sum()
            return -torch.autograd.grad(energy, x, create_graph=self.guarded or self.training)[0][:, :1]


@pytest.mark.parametrize("options", [{}, {"probe": (X, Y)}])
def test_a_forward_that_differentiates_itself_needs_no_guards(options):
    bare, guarded = ([Error(**options), *(make(strict=True, **options) for make in BUILT_IN)] for _ in range(2))
    model = fit(bare, partial(Force, False), batches())
    fit(guarded, partial(Force, True), batches())
    assert bare[0].history[-1]["error"] == pytest.approx((model(X.clone()) - Y).norm().item(), rel=1e-5)
    for one, other, key in zip(bare[1:], guarded[1:], ("low_error", "gap", "exponents"), strict=True):
        torch.testing.assert_close(column(one, key), column(other, key))


def test_a_whole_image_as_one_item_reads_as_its_pixels_do():
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 50)] * 2)
    picture = (5 * grid).sin().prod(1, keepdim=True)
    whole, pixels = ([make(strict=True) for make in BUILT_IN] for _ in range(2))
    fit(whole, Plain, partial(DataLoader, [(grid.view(50, 50, 2), picture.view(50, 50, 1))]))
    fit(pixels, Plain, partial(DataLoader, TensorDataset(grid, picture), 2500))
    assert (whole[0].context["basis"], whole[0].context["probe_size"], whole[2].context["probe_size"]) == (
        "fft",
        2500,
        32,
    )
    for one, other, key in zip(whole, pixels, ("error", "kernel_drift", "exponents"), strict=True):
        torch.testing.assert_close(
            one.history[-1][key], other.history[-1][key], rtol=0.1 if key == "kernel_drift" else 1e-3, atol=1e-5
        )


class Queued(IterableDataset):
    def __init__(self):
        self.rows = queue.Queue()
        for row in zip(X, Y, strict=True):
            self.rows.put(row)

    def __iter__(self):
        while not self.rows.empty():
            yield self.rows.get()


class QueuedByIndex(Dataset):
    __init__ = Queued.__init__

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.rows.get_nowait()


class InWorkers(IterableDataset):
    def __iter__(self):
        return zip(X[get_worker_info().id :], Y, strict=False)


class ByIndexInWorkers(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index + get_worker_info().id)


STREAMS = {
    "a queue": lambda: DataLoader(Queued(), 8),
    "a queue behind indices": lambda: DataLoader(QueuedByIndex(), 8),
    "a stream for workers": lambda: DataLoader(InWorkers(), 8, num_workers=1),
    "indices for workers": lambda: DataLoader(ByIndexInWorkers(X, Y), 8, num_workers=1),
}


@pytest.mark.filterwarnings("ignore:Your `IterableDataset` has")
@pytest.mark.parametrize("train", STREAMS.values(), ids=STREAMS)
def test_a_stream_is_never_read_and_its_first_reading_is_of_the_initial_weights(train):
    streamed, indexed = Error(strict=True), Error()
    run = partial(fit, train=train, max_epochs=1)
    assert_unnoticed(run, [streamed, *(make(strict=True) for make in BUILT_IN)], [0, 6])
    fit([indexed], train=partial(DataLoader, TensorDataset(X, Y), 8), max_epochs=1)
    assert column(streamed, "rows") == [48, 48]
    assert streamed.history[0]["error"] == pytest.approx(indexed.history[0]["error"])


def test_a_held_out_stream_is_read_once_it_has_been_served():
    class Held(IterableDataset):
        def __iter__(self):
            return zip(X[:20], Y[:20], strict=True)

    streamed, given = Error(split="val", strict=True), Error(probe=(X[:20], Y[:20]))
    fit([streamed, given], Validated, val=partial(DataLoader, Held(), 8))
    assert steps_of(streamed) == [0, 3, 6]
    assert column(streamed, "error") == pytest.approx(column(given, "error"))


class Drifting(Plain):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1] * (1 + self.global_step))


@pytest.mark.parametrize("size", [8, 48], ids=["called", "replayed"])
def test_targets_that_change_during_training_are_read_as_they_are_then(size):
    spectrum, given = FrequencySpectrum(strict=True), FrequencySpectrum()
    with pytest.warns(UserWarning, match="change during training"):
        model = fit([spectrum], Drifting, batches(size=size))
    expected = given.read(model, (X, Y * (1 + model.global_step)))
    assert spectrum.history[-1]["high_error"] == pytest.approx(expected["high_error"], rel=1e-5)


class Averaging(pl.Callback):
    def on_train_end(self, trainer, pl_module):
        pl_module.net[-1].weight.data.mul_(-3)


def test_the_last_reading_is_of_the_weights_that_are_returned():
    error, prediction = Error(), LFPPrediction()
    with pytest.warns(UserWarning, match="weights were replaced"):
        model = fit([error, prediction, Averaging()], Plain, batches())
    assert steps_of(error) == [0, 3, 6] and prediction.history[-1]["gap"] < 0.1
    assert error.history[-1]["error"] == pytest.approx((model(X) - Y).norm().item(), rel=1e-5)


def test_lazy_layers_are_read_once_training_has_initialised_them():
    class Lazy(Subject):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(1))

    assert_unnoticed(partial(fit, module=Lazy), [make(strict=True) for make in BUILT_IN], [1, 3, 6])


@pytest.mark.parametrize("options", [{}, {"probe": (X, torch.arange(48) * 1000)}])
def test_a_head_of_many_classes_is_read_on_those_that_occur(options):
    class Wide(Plain):
        def __init__(self):
            super().__init__()
            self.net[2] = nn.Linear(8, 50_000)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    labels = torch.arange(48) * 1000
    model = fit([error := Error(strict=True, **options)], Wide, batches(y=labels), max_steps=1)
    kept = model(X).softmax(1)[:, labels]
    expected = torch.cat([kept - torch.eye(48), 1 - kept.sum(1, keepdim=True)], 1).norm()
    assert error.history[-1]["error"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_plugin_gives_findings_and_advice():
    from lfp_lightning.report import Finding, findings

    class Advising(Error):
        def findings(self):
            yield Finding("rows", f"It saw {self.history[-1]['rows']} rows.", 1, advice="Look at them.")

    fit([plugin := Advising()], Plain, batches())
    found = {finding.key: finding for finding in findings([plugin.record])}["advising/rows"]
    assert (found.text, found.advice) == ("It saw 48 rows.", "Look at them.")
