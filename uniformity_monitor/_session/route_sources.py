"""Take routes from the recorded step, and from the modules' names if that fails."""

import torch

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.errors import SetupError, UnreachedError, UnsettledError
from uniformity_monitor._locate.likeness import are_close
from uniformity_monitor._locate.step_routes import StepRoutes
from uniformity_monitor._locate.tape import Tape
from uniformity_monitor._session.collector import Collector


def find_best_routes(collector: Collector, tape: Tape | None, faults: Faults) -> None:
    """Raise if a layer is left that can be neither run nor overheard. Call on every rank."""
    with collector.suggesting_remedies(tape):
        if not (tape and _follow_the_step(collector, tape, faults)):
            collector.find_routes()
        collector.require_routes()


def guess_routes(collector: Collector) -> None:
    """Take routes from names while a step is awaited. Call on every rank.

    Raises:
        SetupError: No step could change the outcome.
    """
    settings, model = collector.settings, collector.embedder.model
    is_all_given = settings.forward and None not in settings.layers.values()
    may_wait = any(parameter.requires_grad for parameter in model.parameters()) and not is_all_given
    with collector.suggesting_remedies(None):
        try:
            collector.find_routes()
        except Exception as error:
            if isinstance(error, SetupError) or not may_wait:
                raise
            # A guess may well give the model what it cannot take, such as a batch's actions.
            message = f"A route from names raised {type(error).__name__}: {error} Set forward=."
            collector.embedder.reached, collector.unreached = {}, UnreachedError(message)
        if collector.unreached and not (
            may_wait and isinstance(collector.unreached, UnsettledError)
        ):
            raise collector.unreached


def routes_still_give(collector: Collector, rows: dict[str, torch.Tensor]) -> bool:
    """Whether the routes give the same sample rows as earlier ones did. Call on every rank."""
    now = collector.sample_rows()
    own = bool(rows) and now.keys() == rows.keys()
    own = own and all(are_close(now[name], rows[name]) for name in rows)
    return collector.runtime.peers.all_of(own)


def _follow_the_step(collector: Collector, tape: Tape, faults: Faults) -> bool:
    """Whether that worked. A model that runs only under autocast is run under it."""
    embedder = collector.embedder
    low_precision = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in tape.dtypes]
    failure: Exception | None = None
    for dtype in [None, *low_precision[:1]]:
        embedder.autocast = dtype
        try:
            collector.learn(tape)
            collector.find_routes()
            failure = None
        except SetupError:
            raise
        except Exception as error:
            embedder.reached, failure = {}, error
        is_reached = collector.runtime.peers.all_of(bool(embedder.reached))
        if is_reached:
            return True
    embedder.autocast = None
    if failure:
        faults.report("Studying the first step", failure)
        collector.trust.step_routes = StepRoutes()
    return failure is None
