import pytest
import torch
import torch.nn.functional as F

from lfp_lightning.observing.term import Term, commonest_classes, join, term_from_shapes

LOGITS = torch.randn(4, 3, 5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("form", [lambda z: z, lambda z: z.log_softmax(1), lambda z: z.softmax(1)])
@pytest.mark.parametrize("logits", [LOGITS[:, :, 0, 0], LOGITS[..., 0], LOGITS], ids=["rows", "sequences", "images"])
def test_probabilities_and_one_hot_labels_give_torchs_cross_entropy(logits, form):
    labels = torch.randint(3, logits[:, 0].shape, generator=torch.Generator().manual_seed(1))
    term = term_from_shapes("", form(logits), labels, None)
    values, target = term.values()
    assert term.task == "classification"
    assert -(target * values.log()).sum() == pytest.approx(F.cross_entropy(logits, labels, reduction="sum"))


def test_classes_may_come_last_and_labels_in_a_column():
    assert term_from_shapes("", LOGITS[..., 0], torch.full((4, 3), 4), None).values()[1][..., 4].all()
    assert term_from_shapes("", LOGITS[:, :, 0, 0], torch.full((4, 1), 2), None).values()[1][:, 2].all()


@pytest.mark.parametrize("y", [[0, 3], [0.5, 1]])
def test_targets_that_are_neither_values_nor_labels(y):
    with pytest.raises(ValueError, match="Cannot compare"):
        term_from_shapes("", torch.zeros(2, 3), torch.tensor(y), None)


def test_outputs_too_large_to_compare_are_declined():
    huge = torch.zeros(1).expand(2048, 100_000)
    with pytest.raises(ValueError, match="probe_size"):
        Term("", huge, huge).values()


def test_what_does_not_count_adds_neither_error_nor_signal():
    short, long = Term("", torch.ones(1, 2), torch.tensor([[2.0, 4]])), Term("", torch.zeros(2, 3), torch.ones(2, 3))
    unread = Term("", torch.ones(1, 3), torch.full((1, 3), torch.nan), torch.zeros(1, 3, dtype=torch.bool))
    values, target = join([short, unread, long]).values()
    assert (values - target).tolist() == [[-1, -3, 0], [-1, -1, -1], [-1, -1, -1]]
    assert target[:, 2].tolist() == [1, 1, 1]


def test_rare_classes_are_read_together():
    logits, labels = torch.randn(5, 9, dtype=torch.float64), torch.tensor([7, 2, 7, 4, 2])
    values, target = Term("", logits, labels, link="softmax", class_axis=1).with_classes(torch.tensor([2, 7])).values()
    kept = logits.softmax(1)[:, [2, 7]]
    torch.testing.assert_close(values, torch.cat([kept, 1 - kept.sum(1, keepdim=True)], 1))
    assert target.argmax(1).tolist() == [1, 0, 1, 2, 0]
    assert commonest_classes(torch.cat([torch.arange(5000), torch.tensor([4999])]))[-1] == 4999
