"""Every call that worked with a release still binds. The descriptions in stored/ are never regenerated."""

import json

import pytest

from tests.released_api import RELEASES, describe, documented, exported, unheld


def breaks(released, now):
    """How a call with the `released` parameters could fail, or mean something else, with those of `now`."""
    current = {name: (position, kind, default) for position, (name, kind, default) in enumerate(now)}
    for position, (name, kind, default) in enumerate(released):
        if name not in current:
            yield f"lost {name}"
            continue
        new_position, new_kind, new_default = current.pop(name)
        if kind != "KEYWORD_ONLY" and (new_position, new_kind) != (position, kind):
            yield f"moved {name}"
        if default is not None and new_default != default:
            yield f"changed the default of {name}"
    # A result's private fields are no argument that a user passes.
    yield from (f"needs {name}" for name, (*_, default) in current.items() if default is None and name[0] != "_")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_released_names_and_signatures_are_kept(release):
    now, released = describe(), json.loads(release.read_text(encoding="utf-8"))
    assert released
    assert [name for name in released if name not in now] == []
    public = {name: [p for p in found if p[0][0] != "_"] for name, found in released.items() if found is not None}
    assert [f"{name} {fault}" for name, found in public.items() for fault in breaks(found, now[name] or [])] == []


def test_every_public_name_is_held_by_a_stored_description():
    assert list(unheld()) == [], (
        "These names are public, and nothing holds later releases to them. Make them private, or add them with "
        f"`python -m tests.released_api tests/stored/api-{len(RELEASES) + 1}.json`."
    )


def test_public_names_are_found_wherever_they_are_published():
    assert {"observe", "callbacks.diagnostics", "record.Record", "experiments.EXPERIMENTS"} <= set(exported())
    assert {"observe", "callbacks.LearningForecast", "record.ForecastReading", "report.describe"} <= set(documented())


def test_each_kind_of_break_is_noticed():
    released = [["x", "POSITIONAL_OR_KEYWORD", None], ["k", "KEYWORD_ONLY", "1"], ["seed", "KEYWORD_ONLY", "0"]]
    now = [["y", "POSITIONAL_OR_KEYWORD", None], ["x", "POSITIONAL_OR_KEYWORD", None], ["k", "KEYWORD_ONLY", "2"]]
    assert list(breaks(released, now)) == ["moved x", "changed the default of k", "lost seed", "needs y"]
