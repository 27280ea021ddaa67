"""What the rules of release 0.1 make of a history. They run from this repository's own past."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from uniformity_monitor import Report

_COMMIT = "686b948"
# Those rules stop nothing within one short epoch, so they get a check an epoch, which suits them.
_PROGRAM = """
import dataclasses, json, sys
from uniformity_monitor import Report, rules
reports = enumerate(map(Report.from_json, sys.stdin), 1)
alerts = rules.replay(dataclasses.replace(report, epoch=check) for check, report in reports)
stops = [alert.epoch for alert in alerts if alert.severity == "critical"]
warned = alerts[0].epoch if alerts else None
print(json.dumps({"warned": warned, "stopped": min(stops, default=None)}))
"""


def verdict(history: Sequence[Report]) -> dict[str, int | None]:
    command = ["git", "archive", _COMMIT, "uniformity_monitor"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    lines = "\n".join(report.to_json() for report in history)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        answer = subprocess.check_output(
            [sys.executable, "-c", _PROGRAM], cwd=folder, input=lines, text=True
        )
    return json.loads(answer)
