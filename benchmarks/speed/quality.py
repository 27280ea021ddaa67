"""What retrieval, kNN and the parts add to a report, and their speed beside other libraries'."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.speed.metrics import SHAPES
from benchmarks.speed.tools import gaussian, ratio, seconds, table
from uniformity_monitor import analyze, functional
from uniformity_monitor._measure.analysis import (
    _to_host,
    parts_on_the_device,
    summarise,
    with_parts,
)
from uniformity_monitor._measure.device import measure
from uniformity_monitor._measure.statistics import Statistics


def added(device: torch.device) -> None:
    def rows() -> Iterator[list[str]]:
        for n, d in [(2048, 384), *SHAPES]:
            z, z2, labels = _views_and_labels(n, d, device)
            reports = partial(analyze, z, labels=labels), partial(analyze, z, z2, labels=labels)
            yield [f"{n:,}×{d:,}", *(f"{ratio(r, partial(analyze, z)):.2f}×" for r in reports)]

    table("Relative to a plain report", "N×d | With labels | With labels and two views", rows())


def parts(device: torch.device) -> None:
    """Their own work, beside a report's other work. Per-row quality is part of the latter."""

    def rows() -> Iterator[list[str]]:
        for n, d in [(2048, 384), *SHAPES]:
            z, z2, labels = _views_and_labels(n, d, device)
            plain, full, groups = Statistics(), Statistics(), torch.arange(n, device=device) % 200
            plain.add(z)
            full.add(z, labels, groups=groups)
            full.add_pairs(z, z2, groups=groups)
            yield [f"{n:,}×{d:,}", *(f"{_share_of_parts(each):.0%}" for each in (plain, full))]

    table(
        "What the parts add", "N×d | A plain report | With labels, two views and 200 groups", rows()
    )


def _share_of_parts(statistics: Statistics) -> float:
    report, others = summarise(statistics), _to_host(measure(statistics).values)

    def own() -> None:
        members, values = parts_on_the_device(statistics)
        with_parts(report, members, others | _to_host(values), {})

    share = ratio(own, partial(summarise, statistics), budget=3)
    return share / (1 - share)


def searchers(device: torch.device) -> None:
    def rows() -> Iterator[list[str]]:
        for n, d in [(2048, 384), (10_000, 128), (10_000, 512)]:
            z, z2, labels = _views_and_labels(n, d, device)
            a, b = z.cpu(), z2.cpu()
            tasks = {
                "Retrieval": [
                    partial(functional.view_retrieval, z, z2),
                    *(partial(search, a, b, 1) for search in (_faiss, _scikit_learn)),
                    _translation(a, b),
                ],
                "kNN": [
                    partial(functional.knn_accuracy, z, labels),
                    *(partial(search, a, a, 6) for search in (_faiss, _scikit_learn)),
                ],
            }
            for task, works in tasks.items():
                times = [seconds(work) for work in works]
                cells = [*(f"{1e3 * time:.0f} ms" for time in times), ""][:4]
                yield [f"{task}, {n:,}×{d}", *cells, f"**{min(times[1:]) / times[0]:.1f}×**"]

    header = "Task | Ours | faiss | scikit-learn | `TranslationEvaluator` | Fastest other / ours"
    table("Beside other searches", header, rows())


def _views_and_labels(n: int, d: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    z = gaussian(n, d, device)
    return z, z + 3 * gaussian(n, d, device, seed=1), torch.arange(n, device=device) % 10


def _faiss(queries: Tensor, others: Tensor, k: int) -> None:
    import faiss

    index = faiss.IndexFlatIP(others.shape[1])
    index.add(normalize(others).numpy())
    index.search(normalize(queries).numpy(), k)


def _scikit_learn(queries: Tensor, others: Tensor, k: int) -> None:
    from sklearn.neighbors import NearestNeighbors

    # Its fast path is Euclidean, which ranks unit rows as the cosine does.
    index = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(normalize(others).numpy())
    index.kneighbors(normalize(queries).numpy())


def _translation(first: Tensor, second: Tensor) -> Callable[[], object]:
    """The evaluator, on a model whose texts are the numbers of ready rows."""
    from unittest.mock import Mock

    from sentence_transformers.evaluation import TranslationEvaluator

    rows, count = torch.cat([first, second]), len(first)
    texts = [str(index) for index in range(2 * count)]
    model = Mock(encode=lambda given, **_: list(rows[int(given[0]) : int(given[-1]) + 1]))
    return partial(TranslationEvaluator(texts[:count], texts[count:], write_csv=False), model)
