"""Read from the step's own embeddings whether the loss compares different views of a sample."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.trace import Value, ancestors, inputs_of
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._wiring.comparison import Comparison
from uniformity_monitor._wiring.fault import Fault
from uniformity_monitor._wiring.pairings import Pairing, RowTable, numbered
from uniformity_monitor._wiring.preferences import Scores

_ROWS, _FEATURES = 8, 64
_EQUAL = 1e-3
"""Two tensors are equal if they differ by this share of the differences between their rows."""
_PLAIN = operations.COPIES | operations.RESHAPES
_MOST_ROWS = 512
_STANDARD_ERRORS = 4


def same_view(scores: Scores) -> Fault | None:
    """Return a fault if the loss is already as low as it gets while the views are unrelated."""
    made_up, pairing = scores.made_up, scores.pairing
    # An adversarial view starts from the clean one, and is found by the input's gradient.
    if made_up.is_random or any(each.has_gradient for each in made_up.comparison.data):
        return None
    views = np.arange(pairing.columns.max() + 1)
    for first, second in _equal_columns(made_up.table, pairing):
        views[views == views[second]] = views[first]
    if len(set(views)) == len(views):
        return None
    unrelated = made_up.loss(numbered(views[pairing.columns], pairing.groups), scores.scale)
    if not scores.is_no_worse(unrelated, scores.paired):
        return None
    return Fault(
        "pairs",
        "the branches that the loss compares got the same view of each sample, with no "
        "augmentation or dropout between them, so nothing draws different views together",
        "Give each branch its own augmented view. If dropout makes the views, call model.train().",
    )


def never_compared(comparison: Comparison) -> Fault | None:
    """Return a fault if the step embeds two inputs alike, and compares each only with itself."""
    sides = ((*m.student.embeddings, *m.target.embeddings) for m in comparison.meetings)
    if any(len({v for each in own for v in inputs_of(each)}) != 1 for own in sides):
        return None
    last = comparison.embeddings[0]
    key, nodes = last.node and last.node.weight_id, comparison.graph.trace.nodes
    made = (node.outputs[0] for node in nodes if key and node.weight_id == key)
    inputs = {
        v
        for each in made
        if each.has_gradient and each.shape == last.shape
        for v in inputs_of(each)
    }
    if len(inputs) < 2 or len({each.shape for each in inputs}) > 1:
        return None
    return Fault(
        "loss",
        "the step embeds two views of each sample, but the loss compares each embedding only with "
        "one of the same view",
        "Compare the first view's embedding with the second's.",
    )


def wrong_partners(scores: Scores) -> Fault | None:
    """Return a fault if rows that the loss does not pair are alike, and those that it pairs not.

    Hard negatives are alike too, so the other pairing must also be the more usual one.
    """
    table, own = scores.made_up.table, scores.pairing
    named = [each for each in table.pairings if each.rows]
    if own not in named:
        return None
    is_one_input = table.columns.max() < own.columns.max()
    for other in named if is_one_input else named[: named.index(own)]:
        (ours, _), (theirs, error) = _closeness(table, own), _closeness(table, other)
        # In a batch that is sorted by class, each row is like both of its neighbours.
        beside = replace(other, groups=(np.arange(len(other.groups)) + 1) // 2)
        usual = max(ours, _closeness(table, beside)[0]) if is_one_input else ours
        if theirs - 1 / 2 > _STANDARD_ERRORS * max(error, usual - 1 / 2):
            return Fault(
                "loss",
                f"the loss draws {own.rows} together, but in the first batch these partners are "
                f"nearer than {ours:.0%} of the other samples, where 50% is chance. For "
                f"{other.rows} that share is {theirs:.0%}",
                "Check that the loss's targets, labels and margin match the batch's order.",
            )
    return None


def _closeness(table: RowTable, pairing: Pairing) -> tuple[float, float]:
    """Return the share of rows that are further than a row's partner, and its standard error."""
    kept, groups = table.comparison.graph.trace.kept, table.split(pairing.groups)
    first = table.comparison.embeddings[0].node
    alike = [v for v in groups if v.node and first and v.node.weight_id == first.weight_id]
    if any(each not in kept or each.shape[1:] != alike[0].shape[1:] for each in alike):
        return 1 / 2, 1
    rows = torch.cat([kept[each].float() for each in alike])
    own = torch.from_numpy(np.concatenate([groups[each] for each in alike])).to(rows.device)
    rows = F.normalize(rows - rows.mean(0))
    similarity = (rows[:_MOST_ROWS] @ rows.T).cpu()
    is_partner = (own[:_MOST_ROWS, None] == own).cpu().triu(1)
    ranks = similarity.argsort().argsort()[is_partner] / (len(rows) - 2)
    # A uniform rank has a variance of 1/12.
    return (float(ranks.mean()), (12 * len(ranks)) ** -0.5) if len(ranks) else (1 / 2, 1)


def _equal_columns(table: RowTable, pairing: Pairing) -> Iterator[tuple[int, int]]:
    """Yield the columns of which one's embeddings are also computed on the way to the other's."""
    kept = table.comparison.graph.trace.kept
    columns, groups = table.split(pairing.columns), table.split(pairing.groups)
    samples: list[tuple[int, bool, Tensor]] = []
    for embedding in columns:
        before = ancestors([embedding], _within_one_view)
        alike = [v for v in before if v in kept and v.shape == embedding.shape]
        for column in np.unique(columns[embedding]).tolist():
            own = np.flatnonzero(columns[embedding] == column)
            own = own[np.argsort(groups[embedding][own], kind="stable")][:_ROWS].tolist()
            samples += [(column, v is embedding, kept[v][own, :_FEATURES]) for v in alike[-3:]]
    samples = [(column, is_last, rows.float().cpu()) for column, is_last, rows in samples]
    for (first, is_last, a), (second, is_also_last, b) in combinations(samples, 2):
        is_comparable = first != second and (is_last or is_also_last) and a.shape == b.shape
        # Rows that are all the same, as a zero-initialised layer gives, say nothing of the input.
        if is_comparable and (a - b).norm() < _EQUAL * (a - a[0]).norm():
            yield first, second
    # A teacher in eval mode gives other embeddings for the same input.
    given = [(int(own[0]), _plain_input(v, table)) for v, own in columns.items() if not np.ptp(own)]
    for (first, x), (second, y) in combinations(given, 2):
        if x is not None and y is not None and torch.equal(x, y):
            yield first, second


def _within_one_view(value: Value) -> list[Value]:
    """Views that are joined and taken apart again would each seem to come from all of them."""
    return [] if value.node and value.node.name in operations.JOINS | {"stack"} else value.parents


def _plain_input(embedding: Value, table: RowTable) -> Tensor | None:
    """Return the embedding's only input, if nothing augments or masks it on the way."""
    trace, inputs = table.comparison.graph.trace, inputs_of(embedding)
    if len(inputs) != 1 or trace.first_python_draw < embedding.number:
        return None
    for value in ancestors([embedding]):
        node, is_data = value.node, value.from_samples and not value.is_encoded
        selects = node and node.name in operations.ROW_SELECTIONS and value.is_encoded
        if node and (operations.draws_numbers(node) or selects):
            return None
        if node and is_data and node.name not in _PLAIN:
            return None
    given = inputs[0].contents
    return given if isinstance(given, Tensor) and is_ordinary(given) else None
