"""Find where a loss compares embeddings, and what in the step guards them against collapse."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import output_feature_axis
from uniformity_monitor._locate.loss_uses import UseKind, uses_in
from uniformity_monitor._locate.trace import (
    Node,
    Value,
    ancestors,
    inputs_of,
    trained_by,
    weighted_nodes,
)
from uniformity_monitor._torch._compat import is_ordinary
from uniformity_monitor._wiring.loss_graph import Embeddings, LossGraph, union

_MOST_EMBEDDINGS = 256
"""More reach a loss only as the steps of a recurrent or residual network."""
_COMBINES = operations.JOINS | operations.COPIES | {"stack", "add", "where", "lerp", "setitem"}
_COMPARES = operations.PRODUCTS | operations.DISTANCES
_FROM_PYTHON = frozenset({"tensor", "as_tensor", "new_tensor", "from_numpy", "asarray"})


@dataclass(frozen=True, eq=False)
class Branch:
    """One operand of a comparison."""

    value: Value
    embeddings: Embeddings

    @property
    def is_trained(self) -> bool:
        return self.value.has_gradient and any(each.has_gradient for each in self.embeddings)

    @cached_property
    def weights(self) -> frozenset[int]:
        """The `id` of each weight matrix on the way to it."""
        return frozenset(node.weight_id for node in weighted_nodes(ancestors(self.embeddings)))


@dataclass(frozen=True, eq=False)
class Meeting:
    """An operation that compares two branches. The first of them is trained."""

    node: Node
    student: Branch
    target: Branch


@dataclass(frozen=True, eq=False)
class Comparison:
    """The terms of a loss that compare embeddings with one another."""

    graph: LossGraph

    @cached_property
    def meetings(self) -> list[Meeting]:
        """The first comparison on each path. Later operations only combine their results."""
        if len(self.graph.embeddings) > _MOST_EMBEDDINGS:
            return []
        sources, found, after = self.graph.sources, list[Meeting](), set[Value]()
        by_use = {use.node for use in uses_in(self.graph.trace) if use.kind is UseKind.SIMILARITY}
        for node in self.graph.nodes:
            rows = [v for v in node.inputs if sources.get(v) and v.size > max(v.shape, default=1)]
            branches = [Branch(value, sources[value]) for value in rows]
            if after.isdisjoint(node.inputs):
                is_across = len(rows) > 1 and len(self._passes(branches)) > 1
                compares = is_across or node.name in _COMPARES or node in by_use
            else:
                # A student's similarities may in turn be compared with a teacher's.
                after.update(node.outputs)
                compares = any(not any(v.has_gradient for v in b.embeddings) for b in branches)
            compares &= node.name not in _COMBINES and node.outputs[0].has_gradient
            if compares and any(b.is_trained for b in branches):
                student = max(branches, key=lambda each: (each.is_trained, len(each.weights)))
                others = [each for each in branches if each is not student] or [student]
                found += [Meeting(node, student, each) for each in others]
                after.update(node.outputs)
        return found

    @cached_property
    def embeddings(self) -> list[Value]:
        """The embeddings that the comparing terms take, in the order in which they were made."""
        graph, met = self.graph, {v for each in self.meetings for v in each.node.outputs}
        trained = (term for term in graph.terms if term.has_gradient)
        terms = (t for t in trained if not met.isdisjoint(ancestors([t], graph.operands)))
        return sorted(union(graph.sources[term] for term in terms), key=lambda v: v.number)

    @cached_property
    def other_terms(self) -> list[Value]:
        """The terms that are detached, or that take other tensors, such as a probe's logits."""
        own = set(self.embeddings)
        terms, sources = self.graph.terms, self.graph.sources
        return [term for term in terms if not (term.has_gradient and sources[term] <= own)]

    @cached_property
    def values(self) -> list[Value]:
        """The values of the loss, apart from those that only the other terms need."""
        return self.graph.flow.between({*self.embeddings, *self.other_terms}, self.graph.losses)

    @cached_property
    def nodes(self) -> list[Node]:
        own = set(self.values).difference(self.other_terms)
        return [node for node in self.graph.nodes if not own.isdisjoint(node.outputs)]

    @cached_property
    def constants(self) -> list[tuple[Node, Value]]:
        """Each operand that does not come from the embeddings, with the node that takes it."""
        sources = self.graph.sources
        return [(node, v) for node in self.nodes for v in node.inputs if not sources.get(v)]

    @cached_property
    def labels(self) -> list[Value]:
        """The step's inputs that the comparison reads. The token counts of a mean are not."""
        own = {each for embedding in self.embeddings for each in inputs_of(embedding)}
        found: dict[Value, None] = {}
        for _, value in self.constants:
            inputs = [each for each in self.graph.flow.between((), [value]) if each.is_input]
            if not (value.shape[1:] == (1,) and own.issuperset(inputs)):
                found |= dict.fromkeys(each for each in inputs if not _is_a_fixed_pattern(each))
        return list(found)

    @cached_property
    def has_hidden_targets(self) -> bool:
        """Whether Python code or learned weights may decide which rows belong together."""
        first = self.embeddings[0].number
        from_python = filter(_is_an_irregular_list, self.values)
        learned = (v for node, v in self.constants if v.has_gradient and "norm" not in node.name)
        return (
            any(time > first for time, _ in self.graph.trace.reads)
            or any(each.size > 1 for each in (*from_python, *learned))
            or self.has_untraced_targets
            or len(self.graph.losses) > 1
        )

    @property
    def has_untraced_targets(self) -> bool:
        """Whether it reads rows from before the trace began, as of a teacher outside the model."""
        widths = {each.shape[-1] for each in self.graph.embeddings if each.ndim}
        values = self.graph.flow.between(self.graph.embeddings, self.graph.losses)
        given = (v for v in values if v.node is None and v.weight_name is None)
        rows = (
            v
            for v in given
            if v.is_float
            and v.size > max(v.shape, default=1)
            and v.shape[-1] in widths
            and not v.from_weights
        )
        return self.graph.trace.batch is None and not all(map(_is_a_fixed_pattern, rows))

    @cached_property
    def data(self) -> list[Value]:
        """The step's inputs, and what is made of them before any weight."""
        return [v for v in ancestors(self.embeddings) if v.from_samples and not v.is_encoded]

    @property
    def mixes_samples(self) -> bool:
        """Whether inputs are combined with reordered ones or with each other, as in mixup."""
        nodes = (value.node for value in self.data if value.node)
        blends = (
            [v for v in node.inputs if v.from_samples and v.is_float]
            for node in nodes
            if node.name not in operations.JOINS | {"stack"}
        )
        grids = self.graph.origins.grids
        return any(
            a not in grids or b not in grids or not np.array_equal(grids[a], grids[b])
            for operands in blends
            for a, b in pairwise(operands)
            if a.shape == b.shape
        )

    @cached_property
    def has_another_task(self) -> bool:
        """Whether another term trains the same weights, and so may keep the samples apart."""
        others = union(self.graph.sources[term] for term in self.other_terms if term.has_gradient)
        return not trained_weights(others).isdisjoint(trained_weights(self.embeddings))

    @cached_property
    def widths(self) -> set[int]:
        return {each.shape[feature_axis_of(each)] for each in self.embeddings}

    @cached_property
    def memory(self) -> list[Value]:
        """Stored embeddings that the batch is compared with, such as a queue of negatives."""
        taken = (v for node, v in self.constants if node.name in _COMPARES | operations.JOINS)
        return [
            value
            for value in taken
            if value.is_float and value.size > max(value.shape) and self.widths & set(value.shape)
        ]

    @property
    def has_sampled_negatives(self) -> bool:
        """Whether it compares the batch with trained rows that are drawn at random, as BPR does."""
        drawn = (v for _, v in self.constants if v.is_random and v.has_gradient and v.ndim > 1)
        return any(value.shape[-1] in self.widths for value in drawn)

    @cached_property
    def looks_up_neighbours(self) -> bool:
        """Whether embeddings are replaced by stored ones, which made-up rows are not near."""
        lookups = operations.LOOKUPS | {"gather", "embedding"}
        return any(node.name in lookups and v.is_float for node, v in self.constants)

    @cached_property
    def has_stop_gradient(self) -> bool:
        """Whether a target gets no gradient, and no predictor is compared with one that does."""
        free = (each for each in self.meetings if each.target.is_trained)
        return bool(self.stopped) and not any(map(_predicts, free))

    @property
    def stopped(self) -> list[Meeting]:
        return [each for each in self.meetings if not each.target.is_trained]

    @property
    def has_predictor(self) -> bool:
        """Whether the student has further weights, or a matrix computed from the batch."""
        products = (node for node in self.nodes if node.name in operations.MATRIX_PRODUCTS)
        is_derived = (
            node.inputs[-1].shape == (width, width) == (width, node.outputs[0].shape[-1])
            and not node.inputs[-1].has_gradient
            for node in products
            for width in self.widths
        )
        return any(map(_predicts, self.stopped)) or any(is_derived)

    @property
    def compares_all_rows(self) -> bool:
        """Whether each sample is scored against the others, which are then its negatives."""
        names = operations.PRODUCTS | {"cdist"}
        scores = (each.node.outputs[0] for each in self.meetings if each.node.name in names)
        return any(each.ndim == 2 and self.widths.isdisjoint(each.shape) for each in scores)

    @cached_property
    def centres(self) -> list[Value]:
        """What is subtracted from a target. Before a softmax, BatchNorm does the same."""
        targets = ancestors((each.target.value for each in self.stopped), self.graph.operands)
        nodes = [v.node for v in targets if v.node and v not in self.graph.embeddings]
        shifts = [v for n in nodes if n.name == "sub" for v in n.inputs if v.size in self.widths]
        has_softmax = any(node.name in operations.SOFTMAXES for node in self.nodes)
        norms = [n.outputs[0] for n in nodes if has_softmax and "batch_norm" in n.name]
        return [each for each in shifts if each.shape[-1:] != (1,)] + norms

    @property
    def towers(self) -> tuple[frozenset[int], ...]:
        """The weights of two separate networks that both get gradients, if the loss has them."""
        free = (each for each in self.meetings if each.target.is_trained)
        pairs = ((each.student.weights, each.target.weights) for each in free)
        return next(((a - b, b - a) for a, b in pairs if a - b and b - a), ())

    @property
    def is_on_unit_rows(self) -> bool:
        """Whether each embedding is normalised. Barlow Twins may normalise each dimension."""
        norms = (node for node in self.nodes if node.name == "normalize")
        is_by_row = any(operations.argument(node, "dim", 2, 1) in (1, -1) for node in norms)
        return is_by_row or any("cosine" in node.name for node in self.nodes)

    def _passes(self, branches: Iterable[Branch]) -> set[Node]:
        return {self.first_layers[each] for branch in branches for each in branch.embeddings}

    @cached_property
    def first_layers(self) -> dict[Value, Node]:
        """For each embedding, the first weights of the forward pass that made it."""
        return {each: next(weighted_nodes(ancestors([each]))) for each in self.graph.embeddings}


def feature_axis_of(embedding: Value) -> int:
    return output_feature_axis(embedding) if embedding.ndim > 2 else embedding.ndim - 1


def trained_weights(embeddings: Iterable[Value]) -> set[int]:
    """Return the `id` of each weight matrix that a gradient reaches through these embeddings."""
    reached = trained_by(each for each in embeddings if each.has_gradient)
    return {node.weight_id for node in weighted_nodes(reached) if node.is_trained}


def _predicts(meeting: Meeting) -> bool:
    return len(meeting.student.weights) > len(meeting.target.weights)


def _is_an_irregular_list(value: Value) -> bool:
    """Return whether the value was made in Python, of other than equal or consecutive numbers."""
    if value.node is None or value.node.name not in _FROM_PYTHON:
        return False
    given = value.node.arguments[0][-1]
    is_flat = isinstance(given, list | range) and value.ndim == 1
    return not (is_flat and (len(set(given)) == 1 or list(given) == list(range(len(given)))))


def _is_a_fixed_pattern(value: Value) -> bool:
    """Return whether a tensor that a plain loop has made ahead is an order or a diagonal mask."""
    given = value.contents
    if value.in_batch or not (isinstance(given, Tensor) and is_ordinary(given)):
        return False
    if given.ndim == 1 and not value.is_float:
        return sorted(given.tolist()) == list(range(len(given)))
    if given.ndim != 2 or given.shape[0] != given.shape[1]:
        return False
    return torch.equal(given, given.roll((1, 1), (0, 1)))
