"""``config.yaml``: the settings of a run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lfp_lightning.core.errors import UsageError
from lfp_lightning.core.files import write_text
from lfp_lightning.runs.directory import CONFIG

CONFIG_FORMAT = 1


def write_config(directory: Path, config: Mapping[str, object]) -> dict[str, object]:
    """Store the settings as plain data, with any other object as its text, and return them in that form."""
    plain = json.loads(json.dumps({"format_version": CONFIG_FORMAT, **config}, default=str))
    write_text(directory / CONFIG, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True))
    return plain


def read_config(path: Path) -> dict[str, Any]:
    """The settings in a run's ``config.yaml`` or in a preset."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is damaged, or is not valid YAML ({error}). Mend it.") from error
    if not isinstance(config, dict):
        raise UsageError(f"{path} is damaged: it holds no settings. Mend it, or name a preset.")
    return config
