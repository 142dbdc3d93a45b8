"""Reading an offline wandb run back. The format is private to wandb, so only tests use this."""

import json
import struct

import wandb
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, 7
WHOLE, LAST = 1, 4


def records(path):
    wandb.teardown()  # Older releases write the end of the file only when their service stops.
    data, position, pending = path.read_bytes(), FILE_HEADER, b""
    while position + CHUNK_HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < CHUNK_HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        position += CHUNK_HEADER + length
        pending += data[position - length : position]
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def as_dict(items):
    """Nested keys are joined with dots."""
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


def read_run(folder):
    """The rows of the history, the summary, and the folder of the run's files."""
    (path,) = folder.glob("**/offline-run-*/run-*.wandb")
    rows, summary = [], {}
    for record in records(path):
        if record.HasField("history"):
            rows.append(as_dict(record.history.item))
        if record.HasField("summary"):
            summary |= as_dict(record.summary.update)
    return rows, summary, path.parent / "files"


def read_config(folder):
    """The configuration, with every later update applied."""
    (path,) = folder.glob("**/offline-run-*/run-*.wandb")
    config = {}
    for record in records(path):
        config |= as_dict([*record.run.config.update, *record.config.update])
    return config
