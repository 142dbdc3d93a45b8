import re

from tests.scripts.tutorial import run_tutorial


def test_the_siren_is_called_too_rough_and_the_advised_scale_does_better(capsys):
    printed = run_tutorial("photograph", capsys, "--size", 32, "--steps", 100, "--omega", 60)
    assert "Diagnosis: The network fits its training points with detail that is not there" in printed
    before, after = map(float, re.findall(r"([\d.]+) dB at ω₀", printed))
    assert after > before + 3
