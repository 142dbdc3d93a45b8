import pytest
import torch
import torch.nn.functional as F

from lfp_lightning.measure.spectra.readout import infer_readout

LOGITS = torch.randn(4, 3, 5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", [lambda z: z, lambda z: z.log_softmax(1), lambda z: z.softmax(1)])
@pytest.mark.parametrize("logits", [LOGITS[:, :, 0, 0], LOGITS[..., 0], LOGITS], ids=["rows", "sequences", "images"])
def test_probabilities_and_one_hot_labels_give_torchs_cross_entropy(logits, form):
    labels = torch.randint(3, logits[:, 0].shape, generator=torch.Generator().manual_seed(1))
    readout = infer_readout(form(logits), labels)
    entropy = -(readout.target.flatten(1) * readout.values(form(logits)).log()).sum()
    assert (readout.task, entropy) == (
        "classification",
        pytest.approx(F.cross_entropy(logits, labels, reduction="sum")),
    )


def test_classes_may_come_last_and_labels_in_a_column():
    assert infer_readout(LOGITS[..., 0], torch.full((4, 3), 4)).target[..., 4].all()
    assert infer_readout(LOGITS[:, :, 0, 0], torch.full((4, 1), 2)).target[:, 2].all()


@pytest.mark.parametrize(
    ("y", "asked", "link"),
    [
        ([0, 1], None, "sigmoid"),
        ([0, 1], "identity", "identity"),
        ([0.0, 1], None, "identity"),
        ([2, 7], "sigmoid", "identity"),
    ],
)
def test_one_output(y, asked, link):
    assert infer_readout(torch.zeros(2, 1), torch.tensor(y), lambda: asked).link == link


@pytest.mark.parametrize(
    ("output", "y", "message"),
    [
        (torch.zeros(2, 3), torch.tensor([0, 3]), "Cannot compare"),
        (torch.zeros(2, 3), torch.tensor([0.5, 1]), "Cannot compare"),
        (torch.zeros(2, 3), torch.tensor([0, -100]), "-100"),
        (torch.zeros(1).expand(2048, 100_000), None, "1.6 GB"),
    ],
)
def test_bad_input(output, y, message):
    with pytest.raises(ValueError, match=message):
        infer_readout(output, y)
