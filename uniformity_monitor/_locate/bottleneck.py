"""Find an autoencoder's code: the narrowest tensor that the whole of a sample passes through."""

from collections.abc import Iterable
from itertools import dropwhile, pairwise, takewhile

from uniformity_monitor._locate.features import feature_path
from uniformity_monitor._locate.operations import SUMS, without_noise
from uniformity_monitor._locate.trace import Node, Value, ancestors, inputs_of, weighted_nodes
from uniformity_monitor._torch import roles

_ROUNDINGS = frozenset({"round", "floor", "sign"})
_MAX_MATRICES_IN_CODE = 2
"""A stretch of equal width with more weight matrices is a trunk, whose output is measured."""


def bottleneck(last: Value) -> Value:
    """Return the code, given `last`, the input of the decoder's last weight matrix."""
    values = _of_the_main_input(ancestors([last], _encoded_parents))
    learnt = [each for each in _chokepoints(values) if each.is_float and not _is_only_masked(each)]
    chokepoints = _between_encoder_and_decoder(learnt or [last], values)
    if any(map(_is_only_masked, values)) and (trunk := _first_trunk(learnt)):
        return trunk[-1]
    narrowest = min(each.size for each in chokepoints)
    ties = [each for each in chokepoints if each.size == narrowest]
    discrete = _discrete(values)
    quantised = [each for each in ties if each in discrete and ties[0] not in discrete]
    is_a_trunk = len(_matrices_between(ties[0], ties[-1], values)) > _MAX_MATRICES_IN_CODE
    if is_a_trunk and not quantised:
        return ties[-1]
    first = (quantised or ties)[0]
    later = (each for each in ties if each.number >= first.number)
    return list(takewhile(lambda each: not _matrices_between(first, each, values), later))[-1]


def _encoded_parents(value: Value) -> Iterable[Value]:
    clean = without_noise(value)
    return (each for each in ([clean] if clean else value.parents) if each.is_encoded)


def _of_the_main_input(values: list[Value]) -> list[Value]:
    """Drop the values that only condition the decoder, such as a label's embedding."""
    main = max(inputs_of(values[-1]), key=lambda each: each.size)
    fed = {main}
    for value in ancestors(values[-1:]):
        if not fed.isdisjoint(value.parents):
            fed.add(value)
    return [each for each in values if each in fed] or values


def _chokepoints(values: list[Value]) -> Iterable[Value]:
    """Yield the values that no skip connection bypasses."""
    needed_until = {p: value.number for value in values for p in _encoded_parents(value)}
    farthest = 0
    for value in values:
        if farthest <= value.number:
            yield value
        farthest = max(farthest, needed_until.get(value, 0))


def _is_only_masked(value: Value) -> bool:
    """Return whether random tokens were dropped from the value since the last weight matrix."""
    steps = pairwise(feature_path(value))
    return any(after.size < before.size and without_noise(after) for before, after in steps)


def _first_trunk(chokepoints: list[Value]) -> list[Value]:
    """Return the first run of residual blocks. A masked model's decoder may be narrower."""
    stream = list(dropwhile(lambda each: not _ends_a_block(each), chokepoints))
    return list(
        takewhile(lambda v: v.size == stream[0].size and not any(weighted_nodes([v])), stream)
    )


def _ends_a_block(value: Value) -> bool:
    is_a_sum = value.node is not None and value.node.name in SUMS
    return is_a_sum and sum(parent.is_encoded for parent in value.parents) > 1


def _between_encoder_and_decoder(chokepoints: list[Value], values: list[Value]) -> list[Value]:
    """Keep the values from the named encoder's end to the named decoder's start.

    A decoder may begin by narrowing, and an encoder may be at its narrowest half way.
    """
    calls = {call for node in weighted_nodes(values) for call in node.calls()}
    decoders = [call.start for call in calls if "decoder" in call.words]
    if not decoders:
        return chokepoints
    before = [each for each in chokepoints if each.number < min(decoders)] or chokepoints
    named = [call for call in calls if roles.own_words(call.path) & roles.ENCODER]
    encoders = [call for call in named if call.end < min(decoders)]
    inner = [each for each in before if any(call.made(each) for call in encoders)]
    return before[before.index(inner[-1]) :] if inner else before


def _discrete(values: list[Value]) -> set[Value]:
    found: set[Value] = set()
    for value in values:
        rounds = value.node is not None and value.node.name in _ROUNDINGS
        if rounds or not value.is_float or not found.isdisjoint(value.parents):
            found.add(value)
    return found


def _matrices_between(first: Value, last: Value, values: list[Value]) -> list[Node]:
    return list(
        weighted_nodes(each for each in values if first.number < each.number <= last.number)
    )
