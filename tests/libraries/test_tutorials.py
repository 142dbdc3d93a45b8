"""The tutorials that need other libraries, at a size that takes seconds."""

import re
import string

from tests.scripts.tutorial import run_tutorial


def test_the_pinn_is_called_too_smooth_and_fourier_features_reduce_its_error(capsys):
    printed = run_tutorial("pinn", capsys, "--steps", 300)
    assert "Diagnosis: The network is too smooth" in printed
    before, after = map(float, re.findall(r"([\d.]+)% (?:before|after)", printed.split("Error of the solution")[1]))
    assert after < before / 2


def test_the_forecaster_misses_its_short_period_until_a_stack_sees_every_step(capsys):
    printed = run_tutorial("forecaster", capsys, "--series", 256, "--epochs", 30)  # Nothing is stuck before step 200.
    assert "misses a strong cycle at periods of" in " ".join(printed.split())
    before, after = map(float, re.findall(r"([\d.]+) (?:before|after)", printed.split("Test RMSE")[1]))
    assert after < 0.4 / 2**0.5 < before  # the size of the short cycle


def test_a_hugging_face_model_is_read_on_training_and_held_out_sentences(capsys):
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained("tiny")
    printed = run_tutorial("fine_tuning", capsys, "--model", "tiny", "--examples", 4, "--steps", 15, runs=2)
    assert len(re.findall(r"an accuracy of [\d.]+% on the training data and [\d.]+% held out", printed)) >= 2
