"""Read an offline Weights & Biases run back from its files."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

import wandb
from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7


@dataclass
class Stored:
    folder: Path
    rows: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    alerts: list = field(default_factory=list)
    axes: dict = field(default_factory=dict)


def finished_run():
    folder = Path(wandb.run.dir)
    wandb.finish()
    wandb.teardown()
    stored = Stored(folder)
    for record in _records(next(folder.parent.glob("*.wandb")).read_bytes()):
        kind = record.WhichOneof("record_type")
        if kind == "history":
            stored.rows.append(_values(record.history.item))
        elif kind == "summary":
            stored.summary |= _values(record.summary.update)
            for item in record.summary.remove:
                stored.summary.pop(item.key, None)
        elif kind == "alert":
            stored.alerts.append(record.alert)
        elif kind == "metric":
            stored.axes[record.metric.name] = record.metric.step_metric
    return stored


def _values(items):
    return {item.key or ":".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """LevelDB's log format: a record is cut into parts, which never cross a block's end."""
    place, parts = _HEADER, b""
    while place + _HEADER <= len(data):
        if _BLOCK - place % _BLOCK < _HEADER:
            place += _BLOCK - place % _BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        parts += data[place + _HEADER : place + _HEADER + length]
        place += _HEADER + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
