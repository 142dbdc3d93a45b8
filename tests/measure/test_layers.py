import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lfp_lightning.measure.jacobians.lyapunov import lyapunov_exponents
from lfp_lightning.measure.jacobians.recurrent import Unrolled
from tests.measure.lyapunov_references import dense_jacobian, dense_log_singular_values, inputs


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm = nn.Linear(16, 3), nn.BatchNorm2d(4)  # declared out of order on purpose
        self.conv, self.unused = nn.Conv2d(2, 4, 3), nn.Linear(2, 2)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv(x - 0.5)), inplace=True), 2)
        return self.head(F.dropout(x.view(x.size(0), -1), training=self.training))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 9), nn.GELU(), nn.Linear(9, 5)) for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            update = block(x)
            update += x
            x = update
        return x


class OwnWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(6, 5)), nn.Parameter(torch.randn(6, 2))

    def forward(self, x):
        return torch.sin(x @ self.first.T) @ (self.second / 6)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder, self.batch_first = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), batch_first

    def forward(self, x):
        return self.encoder(x) if self.batch_first else self.encoder(x.transpose(0, 1)).transpose(0, 1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Awkward(nn.Module):
    """Two layers, joined in a way that no recording can be cut at or replayed."""

    def __init__(self, join):
        super().__init__()
        self.first, self.second, self.join = nn.Linear(5, 5), nn.Linear(5, 5), join

    def forward(self, x):
        return self.join(x, self.second(torch.tanh(self.first(x))))


def written_into_a_buffer(x, y):
    output = torch.zeros(len(x), 5, dtype=x.dtype)
    output[:, :3] = y[:, :3]
    return output + y


def written_through_a_view(x, y):
    y[:, :2].mul_(3)
    return y


def gated_in_place(x, y):
    with torch.no_grad():
        gate = (2 * y).relu_().sign_()
    return gate * y + x


SUBLAYERS = [f"encoder.layers.{index}{part}" for index in range(2) for part in (".self_attn", "")]


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(
    ("build", "shape", "names"),
    [
        (Functional, (2, 6, 6), ["conv", "head"]),
        (Residual, (5,), ["blocks.0", "blocks.1", "blocks.2"]),
        (OwnWeights, (5,), ["0", "1"]),
        (lambda: Encoder(True), (5, 8), SUBLAYERS),
        (lambda: Encoder(False), (3, 8), SUBLAYERS),  # as many positions as inputs
        (Recurrent, (4, 2), ["lstm", "head"]),
        (lambda: Awkward(torch.add), (5,), ["whole model"]),
        (lambda: Awkward(gated_in_place), (5,), ["whole model"]),
        (lambda: Awkward(written_into_a_buffer), (5,), ["whole model"]),
        (lambda: Awkward(written_through_a_view), (5,), ["whole model"]),
    ],
)
def test_found_layers_compose_to_the_models_jacobian(build, shape, names, k):
    model, x = build(), inputs(3, *shape)
    spectrum = lyapunov_exponents(model, x, k=k)
    assert list(spectrum.layer_names) == names
    assert any("whole Jacobian" in note for note in spectrum.notes) == (len(names) == 1)
    expected = dense_log_singular_values(model, x)[:, :k] / len(names)
    torch.testing.assert_close(spectrum.per_input, expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("listed", [False, True])
def test_any_precision_is_measured_in_at_least_float32(dtype, listed):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4)).to(dtype)
    x = inputs(3, 2, 6).to(dtype)
    spectrum = lyapunov_exponents([model[:3], model[3]] if listed else model, x)
    expected = dense_log_singular_values(model, x)[:, :1] / 2
    torch.testing.assert_close(spectrum.per_input, expected, rtol=0, atol=1e-12 if dtype == torch.float64 else 1e-5)
    assert model[0].weight.dtype == dtype


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.position = nn.Embedding(10, 4), nn.Embedding(3, 4)
        self.hidden, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        mask = (tokens != 0).float()
        return self.rest(self.embedding(tokens), mask)

    def rest(self, embedded, mask):
        return self.head((self.hidden(embedded + self.position(torch.arange(3))).tanh() * mask[..., None]).sum(1))


def test_tokens_are_measured_from_their_embedding_with_their_own_masks():
    model, tokens = Tokens(), torch.tensor([[1, 2, 0], [3, 0, 0], [4, 5, 6]])
    spectrum = lyapunov_exponents(model, tokens)
    assert spectrum.layer_names == ("hidden", "head") and "embedding" in spectrum.notes[0]
    model.double()
    for row, measured in zip(tokens, spectrum.per_input, strict=True):
        jacobian = dense_jacobian(lambda e, row=row: model.rest(e, row[None] != 0), model.embedding(row))
        assert measured.item() == pytest.approx(torch.linalg.svdvals(jacobian)[0].log().item() / 2, abs=1e-5)


def test_a_compiled_submodule_is_measured_and_stays_compiled():
    calls = []

    def backend(graph, _):
        return lambda *arguments: (calls.append(1), graph(*arguments))[1]

    inner, head, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), nn.Linear(4, 2), inputs(2, 3)
    model = nn.Sequential(torch.compile(inner, backend=backend), head)
    spectrum = lyapunov_exponents(model, x)
    assert spectrum.layer_names == ("0.0", "1") and not calls
    expected = dense_log_singular_values(nn.Sequential(inner, head), x)[:, :1] / 2
    torch.testing.assert_close(spectrum.per_input, expected, rtol=0, atol=1e-5)
    model(x)
    assert calls


def test_a_detached_backbone_still_passes_changes_on():
    frozen, x = Awkward(lambda _, y: y.detach()), inputs(3, 5)
    measured = lyapunov_exponents(frozen, x).per_input
    frozen.join = lambda _, y: y
    torch.testing.assert_close(measured, dense_log_singular_values(frozen, x)[:, :1] / 2, rtol=0, atol=1e-5)


def test_noise_from_a_private_generator_is_no_coupling_of_rows():
    generator, x = torch.Generator().manual_seed(0), inputs(3, 5)
    model = Awkward(lambda _, y: y + torch.randn(y.shape, generator=generator))
    spectrum = lyapunov_exponents(model, x)
    assert "one draw" in spectrum.notes[0]
    torch.testing.assert_close(spectrum.per_input, dense_log_singular_values(model, x)[:, :1], rtol=0, atol=1e-5)


def test_batch_statistics_are_refused():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False))
    with pytest.raises(ValueError, match="BatchNorm without running statistics"):
        lyapunov_exponents(model, inputs(4, 3))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_network_unrolled_over_time(kind):
    network, cell = getattr(nn, kind)(2, 3).double(), getattr(nn, f"{kind}Cell")(2, 3).double()
    cell.load_state_dict({key.removesuffix("_l0"): value for key, value in network.state_dict().items()})
    x, size = inputs(2, 3, 2).double(), 6 if kind == "LSTM" else 3

    def last_state(sequence, first):
        if kind == "LSTM":
            return torch.cat(network(sequence, first.chunk(2, dim=1))[1], dim=1)
        return network(sequence, first)[1]

    jacobians = [dense_jacobian(lambda h, s=sequence: last_state(s, h), torch.zeros(size)) for sequence in x]
    expected = torch.linalg.svdvals(torch.stack(jacobians)).log() / 3
    for module in (network, cell):
        torch.testing.assert_close(lyapunov_exponents(Unrolled(module), x, k=None).per_input, expected)
