"""Find two towers, where the loss compares embeddings that come from different weights."""

from dataclasses import dataclass

from uniformity_monitor._locate.choice import Choice, Reason, embedding_behind
from uniformity_monitor._locate.layers import tower_words
from uniformity_monitor._locate.loss_uses import UseKind
from uniformity_monitor._locate.trace import Trace, Value, ancestors, inputs_of, weighted_nodes


@dataclass(frozen=True)
class Towers:
    embeddings: tuple[Value, Value]
    """The two embeddings, in the order of their inputs. Either tower may be frozen."""
    are_peers: bool
    """Whether neither tower is only the other's teacher, or its output before a predictor."""


def find_towers(choices: list[Choice], trace: Trace) -> Towers | None:
    for choice in choices:
        use = choice.use
        if use.kind is not UseKind.SIMILARITY or use.other is None:
            continue
        own, other = (embedding_behind(v, trace) for v in (use.operand, use.other))
        if original := _trained_original(other, choice.value, choices):
            first, second = sorted((choice.value, original), key=_place)
            return Towers((first, second), are_peers=True)
        first, second = sorted((own, other), key=_place)
        if _weights(first) != _weights(second):
            both_learn = use.operand.has_gradient and use.other.has_gradient
            # An input that only a predictor takes, such as an action, is not a second modality.
            differ = _forms(choice.value) != _forms(other)
            are_peers = _are_apart(first, second) and (both_learn or differ)
            return Towers((first, second), are_peers)
    return None


def _trained_original(copy: Value, own: Value, choices: list[Choice]) -> Value | None:
    """Return the trained tower that `copy` is a momentum copy of, unless that tower is `own`."""
    if copy.has_gradient:
        return None
    compared = dict.fromkeys(each.value for each in choices if each.reason is Reason.COMPARED)
    form = _architecture(copy)
    alike = [each for each in compared if each.has_gradient and _architecture(each) == form]
    # Two towers may be built alike, but a copy is given the inputs of its own.
    alike = [each for each in alike if inputs_of(each) == inputs_of(copy)] or alike
    return next(iter(alike), None) if all(_are_apart(each, own) for each in alike) else None


def _architecture(tower: Value) -> object:
    return _forms(tower), [node.weight_shape for node in weighted_nodes(ancestors([tower]))]


def _are_apart(first: Value, second: Value) -> bool:
    ours, theirs = _weights(first), _weights(second)
    return not (ours <= theirs or theirs <= ours)


def order_towers(names: tuple[str, str], towers: tuple[Value, Value]) -> tuple[Value, Value]:
    """Return the towers in the order of the names, or unchanged if the names do not tell."""
    words = [set(_words_in_order(tower)) for tower in towers]
    own = words[0] - words[1], words[1] - words[0]
    straight, crossed = (
        sum(len(tower_words(name) & each) for name, each in zip(names, order, strict=True))
        for order in (own, own[::-1])
    )
    return towers if straight >= crossed else (towers[1], towers[0])


def suggested_names(towers: tuple[Value, Value]) -> tuple[str, str]:
    """Return a word for each tower that `pair=` would recognise it by."""
    first, second = (_words_in_order(tower) for tower in towers)
    return (
        next((word for word in first if word not in second), "first"),
        next((word for word in second if word not in first), "second"),
    )


def _words_in_order(tower: Value) -> list[str]:
    """Return the words in the names of the tower's modules, outermost first, then of its inputs."""
    values = ancestors([tower])
    calls = [call for node in weighted_nodes(values) for call in node.calls()]
    calls.sort(key=lambda call: call.path.count("."))
    names = [f"{call.path} {call.site[1]}" for call in calls if call.path.count(".") < 3]
    names += [
        each.weight_name or "" for each in values if (each.weight_name or "..").count(".") < 2
    ]
    names += [each.key for each in values if each.is_input]
    words = (word for name in dict.fromkeys(names) for word in sorted(tower_words(name)))
    return [word for word in dict.fromkeys(words) if word not in ("forward", "weight", "bia")]


def _weights(tower: Value) -> set[int]:
    return {node.weight_id for node in weighted_nodes(ancestors([tower]))}


def _forms(tower: Value) -> set[tuple[object, int]]:
    return {(each.dtype, each.ndim) for each in inputs_of(tower)}


def _place(tower: Value) -> int:
    return min((each.number for each in inputs_of(tower)), default=0)
