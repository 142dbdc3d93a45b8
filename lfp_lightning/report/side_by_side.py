"""The table that compares runs: the settings in which they differ, and what came of them."""

from collections.abc import Iterator, Sequence
from typing import Any

from lfp_lightning.report.run import Run
from lfp_lightning.report.views import summary
from lfp_lightning.report.wording import number

_ABSENT = "–"

Rows = dict[str, list[str]]


def tables(runs: Sequence[Run]) -> dict[str, Rows]:
    values = [{**run.metrics, **summary(run.records)} for run in runs]
    results = [{key: v if isinstance(v, str) else number(v) for key, v in run.items()} for run in values]
    return {"Settings that differ": _differing_settings(runs), "Results": _rows(results)}


def _differing_settings(runs: Sequence[Run]) -> Rows:
    """Empty unless every run has a configuration."""
    import yaml

    if any(run.config is None for run in runs):
        return {}
    try:
        # This loader leaves every value as it was typed.
        settings = [dict(_flat(yaml.load(run.config or "", yaml.BaseLoader))) for run in runs]
    except yaml.YAMLError as error:
        raise ValueError(f"A run's config.yaml is damaged. Mend or remove it. {error}") from error
    return {key: row for key, row in _rows(settings).items() if len(set(row)) > 1 and key != "run_dir"}


def _rows(runs: Sequence[dict[str, str]]) -> Rows:
    return {key: [run.get(key, _ABSENT) for run in runs] for key in sorted({key for run in runs for key in run})}


def _flat(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Settings under the names that override them on the command line."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(item, path if key in ("init_args", "class_path", "dict_kwargs") else (*path, key))
    else:
        yield ".".join(path), str(value).replace("'", "")
