"""The opening's lines, and that the terminal, the page and a notebook have the same."""

import base64
import dataclasses
import html
import io
import re

import pytest
from PIL import Image

from lfp_lightning.core.errors import UsageError
from lfp_lightning.finding import Change
from lfp_lightning.record import Record
from lfp_lightning.report import Finding, Run, describe, verdict, write_report
from tests.report.records import plugin_record
from tests.report.written_out import overfitting, settling, spectrum


def diagnosed(text="It is too fast.", **fields):
    found = Finding("diagnosis", text, "unstable", **fields)
    return Run("run", [Record("mine", context={"findings": [dataclasses.asdict(found)]})])


@pytest.mark.parametrize(
    ("certainty", "end"), [("proved", " This is proved."), ("suspected", " This is a suspicion."), (None, "")]
)
def test_the_first_line_says_how_sure_it_is(certainty, end):
    assert verdict(diagnosed(certainty=certainty)).lines["Diagnosis"] == f"It is too fast.{end}"


@pytest.mark.parametrize(
    ("advice", "change", "line"),
    [
        ("Go on.", Change("steps", "max_steps", 2000, 6000), "Change max_steps from 2,000 to 6,000. Go on."),
        ("Lower lr from 1 to 0.1.", Change("rate", "lr", 1.0, 0.1), "Lower lr from 1 to 0.1."),
        (None, Change("rate", "hparams.lr", 3e-5, 1e-3), "Change hparams.lr from 3e-05 to 0.001."),
        (None, Change("weight_decay", "decay", 0.5, 0.0), "Change decay from 0.5 to 0."),
        (None, Change("scale", "omega", factor=30), "Multiply omega by 30."),
        (None, Change("code", "the activation", "relu", "tanh"), "Change the activation from relu to tanh."),
        (
            "Go on. Try max_steps=2.",
            Change("steps", "max_steps", 2, 6),
            "Change max_steps from 2 to 6. Go on. Try max_steps=2.",
        ),
        (None, None, "The readings point to no change."),
    ],
)
def test_the_second_line_names_the_setting_and_both_its_values_once(advice, change, line):
    assert verdict(diagnosed(advice=advice, change=change)).lines["What to change"] == line


def test_the_rivals_of_a_suspicion_stand_in_the_first_line_and_not_among_the_changes():
    lines = verdict([spectrum(settling(0.1)), spectrum(settling(0.9), "val")]).lines
    assert lines["Diagnosis"].endswith(
        "suspicion: the cause may instead be noisy targets or held-out data of another kind."
    )
    assert lines["What to change"].startswith("Check the labels")
    assert "suspicion" not in lines["What to change"] and "will not help. To test it" in lines["What to change"]


def test_the_last_line_says_what_was_not_read_or_checked_and_is_absent_if_all_was():
    training, held_out = spectrum(settling(0.05)), spectrum(settling(0.06), "val")
    assert verdict([training]).lines["Caveats"] == (
        "No held-out data was read. No reading was checked against the real step's loss."
    )
    training.context["reproduced_until"] = 1000
    assert list(verdict([training, held_out]).lines) == ["Diagnosis", "What to change", "Forecast"]
    broken = plugin_record([0])
    broken.failures = [{"step": 5, "epoch": 0, "error": "KeyError: 'x'"}]
    assert verdict(Run("run", [training, held_out, broken], unfinished="It was killed.")).lines["Caveats"] == (
        "It was killed. The report shows the readings saved so far. "
        "1 of mine's readings failed, the first at step 5 (KeyError: 'x')."
    )


def test_the_terminal_the_page_and_a_notebook_have_the_same_lines():
    found = verdict(run := Run("run", overfitting()))
    assert found.finding.diagnosis == "overfitting" and "max_steps from 1,000 to 60." in found.lines["What to change"]
    assert describe(run).split()[: len(str(found).split())] == str(found).split()
    page = html.unescape(write_report(run, "report.html").read_text(encoding="utf-8"))
    assert dict(re.findall("<dt>(.*?)</dt><dd.*?>(.*?)</dd>", page)) == found.lines
    cell = html.unescape(found._repr_html_())
    assert dict(re.findall("<b>(.*?):</b> (.*?)</p>", cell)) == found.lines
    (chart,) = re.findall('base64,(.*?)" alt="The error over training"', cell)
    assert Image.open(io.BytesIO(base64.b64decode(chart))).size == (640, 400)


def test_a_notebook_shows_markup_and_dollars_as_text():
    assert "&lt;i&gt;<span>$</span>x<span>$</span></p>" in verdict(diagnosed("<i>$x$"))._repr_html_()


@pytest.mark.parametrize("given", [[], [Record("unread")], "runs/demo", None])
def test_a_verdict_without_readings_says_what_to_give(given):
    with pytest.raises(UsageError, match=r"trainer\.callbacks after fit"):
        verdict(given)


@pytest.mark.parametrize(("outlook", "doubts"), [("helps", False), ("no_gain", True), ("harms", True)])
def test_the_third_line_says_where_it_contradicts_the_advice_to_train_on(outlook, doubts):
    found = [Finding("diagnosis", "It is still learning.", "still_learning"), Finding("going_on", "So so.", outlook)]
    lines = verdict(
        [Record("mine", history=[{"step": 0}], context={"findings": [*map(dataclasses.asdict, found)]})]
    ).lines
    assert lines["Forecast"] == "So so." + " That does not bear out the advice to train on." * doubts
