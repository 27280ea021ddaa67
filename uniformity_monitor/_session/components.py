"""The objects that the stages of a Session share."""

from dataclasses import dataclass

from uniformity_monitor._core.console import Console
from uniformity_monitor._diagnose.diagnoser import Diagnoser
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._session.checkpointer import Checkpointer
from uniformity_monitor._session.keeper import RecordKeeper
from uniformity_monitor._session.limits import Limits
from uniformity_monitor._session.planner import Planner
from uniformity_monitor._session.recoverer import Recoverer
from uniformity_monitor._session.retracer import Retracer
from uniformity_monitor._session.run_logger import RunLogger
from uniformity_monitor._session.wiring import WiringChecks


@dataclass(frozen=True)
class Components:
    runner: Runner
    console: Console
    keeper: RecordKeeper
    planner: Planner
    retracer: Retracer
    wiring: WiringChecks
    diagnoser: Diagnoser
    logger: RunLogger
    checkpointer: Checkpointer
    limits: Limits
    recoverer: Recoverer | None
    """None without `recover=`."""
