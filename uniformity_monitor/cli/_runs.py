"""Loads finished or running runs from JSONL logs or from MLflow."""

import os
import re
import sqlite3
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from uniformity_monitor._record.log import RUN_NAME, read_log
from uniformity_monitor._record.record import Record
from uniformity_monitor._sinks.mlflow import REPORTS_FOLDER
from uniformity_monitor._sinks.tags import logged_status
from uniformity_monitor.cli._console import BadInput, listing, note
from uniformity_monitor.cli._matrix import LOADED_LIMIT
from uniformity_monitor.cli._names import from_paths
from uniformity_monitor.rules._history import History, Track
from uniformity_monitor.rules._verdict import RunVerdict, VerdictInputs, has_a_fit, verdict_inputs

_RUN_ID = re.compile(r"[0-9a-f]{32}")

# By default MLflow retries a server that is down for four minutes.
_MLFLOW_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


@dataclass(frozen=True)
class LoggedRun:
    """A run's log, the argument that named it, and a short name for tables and legends."""

    source: str
    name: str
    log: Record

    @cached_property
    def fitted(self) -> bool:
        return has_a_fit(self.log.history)

    @cached_property
    def histories(self) -> dict[str, History]:
        """Each layer's reports as the rules judge them."""
        log = self.log
        return {
            key: Track(own, log.baseline.get(key)).history() for key, own in log.history.items()
        }

    @cached_property
    def verdict_inputs(self) -> VerdictInputs:
        return verdict_inputs(self.log.alerts, self.histories)

    @cached_property
    def verdict(self) -> RunVerdict:
        return self.verdict_inputs.verdict(self.log.stop_reason, ran_to_end=self.log.ran_to_end)

    def require_layer(self, layer: str) -> None:
        if layer not in self.log.history:
            layers = listing([repr(name) for name in self.log.history])
            raise BadInput(f"{self.source} has no layer {layer!r}. It has {layers}.")


def load_runs(sources: Sequence[str], tracking_uri: str | None) -> list[LoggedRun]:
    """Load each run once, and give the runs distinct names."""
    sources = list(dict.fromkeys(sources))
    paths = [source for source in sources if Path(source).is_file()]
    for source in sources:
        if source not in paths and not _RUN_ID.fullmatch(source):
            raise BadInput(
                f"{source} is neither a file nor an MLflow run id, which has 32 hexadecimal "
                "digits. Give the .jsonl file that a monitor wrote."
            )
    names = dict(zip(paths, from_paths(paths), strict=True))
    runs = [
        _from_file(source, names[source]) if source in names else _from_mlflow(source, tracking_uri)
        for source in sources
    ]
    uses = Counter(run.name for run in runs)
    return [
        run if uses[run.name] == 1 else replace(run, name=f"{run.name} ({run.source})")
        for run in runs
    ]


def _from_file(path: str, name: str) -> LoggedRun:
    log = _read(Path(path), path)
    given = dict(log.hyperparameters)
    own = given.pop(RUN_NAME, name[:8])
    return LoggedRun(
        path, own if _RUN_ID.fullmatch(name) else name, replace(log, hyperparameters=given)
    )


def _read(path: Path, source: str) -> Record:
    if path.stat().st_size > LOADED_LIMIT:
        raise BadInput(f"{source} is too large for a log: the limit is 1 GiB.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            log = read_log(path, source)
        except ValueError as error:
            raise BadInput(str(error)) from error
    for warning in caught:
        note(str(warning.message))
    return log


def _from_mlflow(run_id: str, tracking_uri: str | None) -> LoggedRun:
    if not tracking_uri:
        raise BadInput(
            f"{run_id} is not a file. If it is an MLflow run id, name its store with "
            "--tracking-uri or MLFLOW_TRACKING_URI."
        )
    _require_store(tracking_uri, run_id)
    for name, value in _MLFLOW_DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        from mlflow import MlflowClient
    except ImportError as error:
        raise BadInput(
            "Reading a run id needs MLflow. Install uniformity-monitor[mlflow]."
        ) from error

    with tempfile.TemporaryDirectory() as scratch:
        try:
            client = MlflowClient(tracking_uri)
            stored = client.get_run(run_id)
            parts = []
            if client.list_artifacts(run_id, REPORTS_FOLDER):
                folder = client.download_artifacts(run_id, REPORTS_FOLDER, scratch)
                parts = sorted(Path(folder).glob("*.jsonl"))
        except Exception as error:  # Each store and artifact backend has its own exceptions.
            raise BadInput(
                f"MLflow could not give the run {run_id}: {_first_cause(error)}. "
                "Check the id and --tracking-uri."
            ) from error
        if not parts:
            raise BadInput(
                f"The MLflow run {run_id} has no artifacts under {REPORTS_FOLDER}. Either no "
                "monitor logged to it, or its artifacts are not reachable from here."
            )
        joined = Path(scratch, "joined.jsonl")
        joined.write_bytes(b"\n".join(part.read_bytes() for part in parts))
        log = replace(_read(joined, run_id), hyperparameters=dict(stored.data.params))
    run = LoggedRun(run_id, stored.info.run_name or run_id, log)
    if (status := logged_status(stored.data.tags)) not in (None, run.verdict.status):
        note(
            f"{run.name} is tagged {status}, and its stored checks say {run.verdict.status}. Some "
            "never reached MLflow, so give the run's own .jsonl file instead."
        )
    return run


def _first_cause(error: BaseException) -> str:
    """Return the innermost error's message, such as "Connection refused"."""
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return str(error).split("\n")[0][:300].rstrip(".")


def _require_store(uri: str, run_id: str) -> None:
    """Raise if a local store does not exist, since MLflow would otherwise create it."""
    parsed = urlparse(uri)
    if parsed.scheme.partition("+")[0] == "sqlite":
        found = _is_mlflow_database(Path(uri.partition(":///")[2].partition("?")[0]))
    elif parsed.scheme == "file" or len(parsed.scheme) < 2:  # One letter is a Windows drive.
        folder = Path(url2pathname(parsed.path) if parsed.scheme == "file" else uri)
        found = any(folder.glob(f"*/{run_id}"))
    else:
        return
    if not found:
        raise BadInput(
            f"There is no MLflow store with this run at {uri}. Check --tracking-uri: it should "
            "look like sqlite:///mlflow.db or http://127.0.0.1:5000."
        )


def _is_mlflow_database(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            database.execute("SELECT run_uuid FROM runs LIMIT 1")
    except sqlite3.Error:
        return False
    return True
