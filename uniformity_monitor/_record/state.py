"""A Record as the monitor's state in a checkpoint."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from uniformity_monitor._core.alert import read_alert
from uniformity_monitor._core.diagnosis import Diagnosis
from uniformity_monitor._core.position import Resume
from uniformity_monitor._core.recovery import Recovery
from uniformity_monitor._core.versions import require_version
from uniformity_monitor._record.fingerprints import Fingerprints
from uniformity_monitor._record.record import Record, stored_ran_to_end
from uniformity_monitor._record.start import Start
from uniformity_monitor._record.training import Training
from uniformity_monitor.report import Report

FORMAT_VERSION = 4


def to_state(record: Record) -> dict[str, Any]:
    """Return only primitives, since anything else makes the checkpoint fail `weights_only`."""
    return {
        "format_version": FORMAT_VERSION,
        "history": {
            layer: [report.to_dict() for report in reports]
            for layer, reports in record.history.items()
        },
        "baseline": {layer: report.to_dict() for layer, report in record.baseline.items()},
        "alerts": [alert.to_dict() for alert in record.alerts],
        "stop_reason": record.stop_reason,
        "reprieved": record.stop_deferred,
        "healthy_checkpoint": record.healthy_checkpoint,
        "rate_limit": record.rate_limit,
        "best_kept": {layer: dict(best) for layer, best in record.best_kept.items()},
        "diagnosis": record.diagnosis and record.diagnosis.to_dict(),
        "training": asdict(record.training),
        "start": record.start.to_dict(),
        "fingerprints": asdict(record.fingerprints),
        "resumes": list(map(asdict, record.resumes)),
        "recoveries": list(map(asdict, record.recoveries)),
    }


def from_state(state: Mapping[str, Any]) -> Record:
    """Read a state of any version. It holds no settings, so the ones given now always win."""
    require_version(state, FORMAT_VERSION, "state")
    diagnosis, training, start = map(state.get, ("diagnosis", "training", "start"))
    return Record(
        history={
            layer: [Report.from_dict(report) for report in reports]
            for layer, reports in state["history"].items()
        },
        alerts=[read_alert(alert) for alert in state["alerts"]],
        stop_reason=state["stop_reason"],
        ran_to_end=stored_ran_to_end(state["stop_reason"]),
        stop_deferred=state["reprieved"],
        healthy_checkpoint=state["healthy_checkpoint"],
        # Version 2 added the baseline.
        baseline={key: Report.from_dict(each) for key, each in state.get("baseline", {}).items()},
        # Version 3 added these.
        best_kept=dict(state.get("best_kept", {})),
        diagnosis=Diagnosis.from_dict(diagnosis) if diagnosis else None,
        training=Training.from_dict(training) if training else Training(),
        start=Start.from_dict(start) if start else Start(),
        resumes=tuple(Resume(**each) for each in state.get("resumes", ())),
        # Before version 4, the optimiser's own state held the scaled learning rates.
        rate_limit=state.get("rate_limit"),
        recoveries=tuple(Recovery(**each) for each in state.get("recoveries", ())),
        fingerprints=Fingerprints(**state.get("fingerprints", {})),
    )
