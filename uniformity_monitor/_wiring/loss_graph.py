"""The part of a traced step that is its loss: the embeddings that it takes, and its terms."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.features import axis_after, feature_path, output_feature_axis
from uniformity_monitor._locate.replay import Dataflow, Replay
from uniformity_monitor._locate.row_origins import RowOrigins
from uniformity_monitor._locate.trace import Node, Trace, Value, ancestors

Embeddings = frozenset[Value]

_TRAINERS = frozenset({"lightning", "pytorch_lightning", "accelerate", "transformers", "deepspeed"})


@dataclass(frozen=True, eq=False)
class LossGraph:
    """The loss begins after the last weight matrix or pooling, so it includes any normalisation."""

    runner: Runner
    trace: Trace

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow(self.trace)

    @cached_property
    def origins(self) -> RowOrigins:
        return RowOrigins(self.trace)

    @cached_property
    def losses(self) -> list[Value]:
        return [self._unscaled(loss) for loss in self.trace.losses]

    @cached_property
    def embeddings(self) -> Embeddings:
        reached = ancestors(
            self.losses, lambda v: () if self._is_an_embedding(v) else self.flow.operands(v)
        )
        return frozenset(filter(self._is_an_embedding, reached))

    @cached_property
    def sources(self) -> dict[Value, Embeddings]:
        """Each value of the loss, in order, with the embeddings that it is computed from."""
        found: dict[Value, Embeddings] = {}
        for value in self.flow.between(self.embeddings, self.losses):
            if value in self.embeddings:
                found[value] = frozenset([value])
            else:
                found[value] = union(found.get(each, ()) for each in self.flow.operands(value))
        return found

    @cached_property
    def nodes(self) -> list[Node]:
        """The operations of the loss that the embeddings pass through."""
        made = (v for v, own in self.sources.items() if own and v not in self.embeddings)
        return list(dict.fromkeys(value.node for value in made if value.node))

    @cached_property
    def scalars(self) -> set[Value]:
        """The trained values that only add up or weigh the loss's terms."""
        found: set[Value] = set()
        for value in self.sources:
            operands = self.operands_from_embeddings(value)
            if (
                value.has_gradient
                and operands
                and all(each.size == 1 or each in found for each in operands)
            ):
                found.add(value)
        return found

    @cached_property
    def terms(self) -> list[Value]:
        """The scalars that the loss is put together from."""
        reached = ancestors(
            self.losses, lambda v: self.operands_from_embeddings(v) if v in self.scalars else ()
        )
        return [value for value in reached if value not in self.scalars]

    def operands_from_embeddings(self, value: Value) -> list[Value]:
        return [each for each in self.operands(value) if self.sources.get(each)]

    def operands(self, value: Value) -> list[Value]:
        return [] if value in self.embeddings else self.flow.operands(value)

    def _is_an_embedding(self, value: Value) -> bool:
        if value.node is None or not (value.is_encoded and value.is_float):
            return False
        if value.node.weight_shape is not None:
            return True
        wider = (each for each in value.parents if each.is_encoded and each.ndim > 2)
        # Rows that are pooled already may be stacked, and taken apart again.
        is_dense = (
            all(v.ndim > 2 for v in feature_path(each)) and not _sums_the_features(value, each)
            for each in wider
        )
        is_pooled = value.ndim == 2 and any(is_dense)
        return is_pooled and value not in self.origins.compared

    def _unscaled(self, loss: Value) -> Value:
        """Return the user's own loss, without a Trainer's division or a GradScaler's factor."""
        while (node := loss.node) and node.name in operations.COPIES | {"mul", "div", "truediv"}:
            trained = [each for each in node.inputs if each.has_gradient]
            factors = [each for each in node.inputs if not each.has_gradient]
            if len(trained) != 1 or any(each.from_samples or each.size > 1 for each in factors):
                break
            if factors:
                replay = Replay(self.runner, self.flow, (), factors)
                is_foreign = node.name == "mul" and replay.total(replay.run({})) > 1
            else:
                is_foreign = not _TRAINERS.isdisjoint(PurePath(node.line[0]).parts)
            if not (is_foreign or node.name in operations.COPIES):
                break
            loss = trained[0]
        return loss


def _sums_the_features(value: Value, operand: Value) -> bool:
    """Return whether the value is a loss for each token or view, and not a pooled embedding."""
    if value.node is None or value.node.name != "sum" or feature_path(operand)[0].ndim != 3:
        return False
    first = feature_path(operand)[0]
    is_last = output_feature_axis(first) == 2 and operand.shape == first.shape
    return is_last and axis_after(value, operand, 2) is None


def union(groups: Iterable[Iterable[Value]]) -> Embeddings:
    return frozenset[Value]().union(*groups)
