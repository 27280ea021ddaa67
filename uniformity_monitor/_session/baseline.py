"""Each layer's report from before the first optimiser step."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from uniformity_monitor._core.console import Faults
from uniformity_monitor._core.metric_table import WEIGHT_SPIKE
from uniformity_monitor._data.sources import Source
from uniformity_monitor._embed.intake import Captured
from uniformity_monitor._embed.passes import Hear, run_pass
from uniformity_monitor._measure.weights import weight_spike
from uniformity_monitor._session.held_out import FIRST
from uniformity_monitor._session.keys import Keys
from uniformity_monitor._session.reports import agreed_reports
from uniformity_monitor.report import Report


def measure_baseline(
    keys: Keys,
    source: Source,
    statistics: Mapping[str, Tensor] | None,
    hear: Mapping[str, Hear],
    faults: Faults,
) -> dict[str, Report]:
    """A collective. `statistics` are BatchNorm's, from before the first forward pass moved them.

    `hear` is given each set's batches with their rows.
    """
    embedder = keys.collector.embedder
    is_sharded = embedder.runtime.sharded_root is not None
    spike = embedder.runtime.peers.from_rank_zero(
        lambda: None if is_sharded else weight_spike(embedder.model)
    )
    of_the_weights = {} if spike is None else {WEIGHT_SPIKE: spike}

    def capture() -> Captured:
        first = run_pass(embedder, source, statistics=statistics, hear=hear[FIRST])
        return keys.by_key(
            {FIRST: first, **keys.collector.further.capture(embedder, statistics, hear)}
        )

    reports, _ = agreed_reports(capture, (), keys, faults)
    return {
        key: replace(report, epoch=0, step=0, reference={**report.reference, **of_the_weights})
        for key, report in reports.items()
    }
