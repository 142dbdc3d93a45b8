"""Ranks that differ never hang, and end with their unwatched weights. `scripts/uneven_ranks.py` draws a hundred."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from scripts.uneven_ranks import STEPS, Run, outcome

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The ranks are forked.")


@pytest.fixture(scope="module")
def said():
    """The ranks are forked from a new process, since this one's thread pools would not survive that."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        yield lambda run: pool.submit(outcome, run).result()


def test_epochs_are_rank_zeros_where_shards_differ(said):
    found = said(Run((3, 5), odd=1, validation="empty on one rank", action="saves samples", callbacks="each epoch"))
    assert found["spectrum"] == found["lyapunov"] == ([0, 3, 6, STEPS], [])


def test_streams_are_read_on_three_ranks_and_a_diagnostic_that_one_alone_has_stands_down(said):
    found = said(Run((2, 3, 4), streams=True, validation="stream", action="has one more"))
    assert all(found[name][0][-1] == STEPS and not found[name][1] for name in ("spectrum", "held_out", "lyapunov"))
    assert found["odd"][0] == []
    assert "Rank 1 does not have it" in found["odd"][1][0]


def test_a_failure_on_one_rank_costs_one_reading(said):
    failure = "callbacks:FrequencySpectrum.measure", 3, RuntimeError
    steps, errors = said(Run((4, 6), odd=1, accumulation=2, callbacks="each epoch", failure=failure))["spectrum"]
    assert errors == ["rank 1 failed with RuntimeError: planted"]
    assert len(steps) == 4
    assert steps[-1] == STEPS


def test_a_step_that_gathers_is_not_read(said):
    steps, errors = said(Run((2, 2), gathers=True))["spectrum"]
    assert steps == []
    assert "talks to the other ranks" in errors[0]


def test_a_rank_with_no_diagnostics_is_given_up_before_the_run_times_out(said):
    steps, errors = said(Run((2, 2), odd=1, action="has none", timeout=12))["spectrum"]
    assert steps == []
    assert "did not come to a reading within 6 s" in errors[0]
