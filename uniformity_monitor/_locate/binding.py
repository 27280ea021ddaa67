"""Match each tensor that a route starts from with a part of a held-out batch.

If the step's batch is known, a tensor's position in that batch decides. Otherwise names, shapes and
dtypes decide.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._data.views import is_mask
from uniformity_monitor._embed.route_steps import Entry
from uniformity_monitor._locate.layers import tower_words
from uniformity_monitor._locate.python_numbers import counterpart, number_keys, with_numbers_at
from uniformity_monitor._locate.trace import Trace, Value, inputs_of
from uniformity_monitor._torch import roles
from uniformity_monitor._torch.comparison import is_index, look_alike
from uniformity_monitor._torch.containers import (
    is_graph,
    is_input,
    is_number,
    is_texts,
    last_key,
    map_parts,
    map_tensors,
    named_inputs,
    named_numbers,
)


@dataclass(frozen=True)
class BatchViews:
    """A batch as it was loaded, and the views that its layout or the user's `views=` give."""

    raw: Any
    views: list[Any]


@dataclass(frozen=True)
class StartValues:
    """The recorded values that a route may start from."""

    data: Mapping[Value, Any]
    """The contents of each value during the step."""
    needed: Sequence[Value]
    """The values whose contents reach the layers. The others are only passed along."""
    second_pass: Sequence[Value] = ()
    """The inputs that training gave the same layer in another call."""
    on_host: frozenset[Value] = frozenset()
    """The values that training left on the CPU, although the model is on another device."""


@dataclass(frozen=True)
class Binding:
    entries: Mapping[Value, Entry]
    held_out: Any
    """The held-out view that the entries are in."""
    given_views: list[Any]
    """The views of the step's own batch, if it can be read as the held-out batch is."""
    rebuilt_view: Any
    """The held-out view, with the step's tensors in place of its own."""
    layout: list[ViewPath] | None = None
    is_doubtful: bool = False
    second_view: Any = None
    """The held-out view that a check would pair with the first."""


def bind_to_view(
    starts: StartValues, trace: Trace, step: BatchViews | None, held: BatchViews
) -> Iterator[Binding]:
    """Yield a binding to the first held-out view, which stands for each of training's views."""
    if not held.views:
        return
    view, views = held.views[0], step.views if step else []
    parts = named_inputs(view)
    known = {id(part): key for each in views for key, part in named_inputs(each).items()}
    is_a_selection = any(id(data) in known for data in starts.data.values())
    keys: dict[Value, str] = {}

    def options_for(value: Value) -> dict[str, Any]:
        data, key = starts.data[value], known.get(id(starts.data[value]))
        if key in parts and _fits(parts[key], data, is_known=True):
            return {key: parts[key]}
        if same_name := [k for k in parts if k and last_key(k) in names_of(value, trace)]:
            # Two towers each have an `input_ids` of their own.
            free = [k for k in same_name if k not in keys.values()] or same_name
            return {k: parts[k] for k in free if _fits(parts[k], data, is_known=True)}
        options = {k: part for k, part in parts.items() if _fits(part, data)}
        if value.is_float and value.ndim > 1 and len(parts) == 1:
            return options
        is_elsewhere = value.in_batch and is_a_selection and key is None
        may_guess = value in starts.needed and not is_elsewhere
        is_free = (k for k in options if k not in keys.values() or len(parts) == 1)
        return {k: options[k] for k in is_free if may_guess}

    order = list(dict.fromkeys([*starts.needed, *starts.data]))
    is_doubtful = False
    # A tie is left until the clear matches have taken their entries, which may settle it.
    for may_tie in (False, True):
        for value in (each for each in order if each not in keys):
            if options := options_for(value):
                key, is_tied = _best_match(value, starts.data[value], options, trace)
                keys |= {value: key} if may_tie or not is_tied else {}
                is_doubtful |= may_tie and is_tied and value in starts.needed
    keys = {value: keys[value] for value in order if value in keys}
    given = [
        each
        for each in views
        if named_inputs(each).keys() >= {keys.get(v) for v in starts.needed} - {None}
    ]
    numbers = number_keys(starts.data, view, next(iter(given), None))
    yield _binding(keys | numbers, starts, held.views, given, None, is_doubtful=is_doubtful)


def bind_to_entries(
    starts: StartValues, trace: Trace, step: BatchViews | None, held: BatchViews
) -> Iterator[Binding]:
    """Yield bindings to a new view, made of whichever entries of the batch the route needs."""
    parts, places, is_doubtful = named_inputs(held.raw), dict[Value, str](), False
    for value in starts.needed:
        data = starts.data[value]
        if value.in_batch and value.key in parts and _fits(parts[value.key], data, is_known=True):
            places[value] = value.key
        elif options := {
            k: p for k, p in parts.items() if k not in places.values() and _fits(p, data)
        }:
            places[value], is_tied = _best_match(value, data, options, trace)
            is_doubtful |= is_tied
    if not places:
        return
    second = _second_view(places, starts.second_pass, parts)
    numbers = number_keys(starts.needed, held.raw, step and step.raw)
    second += [counterpart(key, second[0], held.raw) for key in numbers.values()] if second else []
    places |= numbers
    names = _gathered_names(places, trace)
    first = _place(names, list(places.values()))
    keys = {
        v: f"[{name!r}]" if len(places) > 1 else "" for v, name in zip(places, names, strict=True)
    }
    for layout in [[first, _place(names, second)], [first]] if second else [[first]]:
        given = []
        if step and all(value.in_batch and value.key == key for value, key in places.items()):
            with suppress(KeyError):
                given = [place.read(step.raw) for place in layout]
        views = [place.read(held.raw) for place in layout]
        yield _binding(keys, starts, views, given, layout, is_doubtful=is_doubtful)


def input_entries(binding: Binding) -> dict[Value, Entry]:
    """Return where the view has each input, even if the route starts after the step's own work."""
    found = {
        inputs[0]: Entry(entry.key)
        for value, entry in binding.entries.items()
        if len(inputs := inputs_of(value)) == 1
    }
    return found | {value: entry for value, entry in binding.entries.items() if value.is_input}


def _binding(
    keys: Mapping[Value, str],
    starts: StartValues,
    views: list[Any],
    given: list[Any],
    layout: list[ViewPath] | None,
    *,
    is_doubtful: bool,
) -> Binding:
    view, second = views[0], next(iter(views[1:]), None)
    parts = named_inputs(view) | named_numbers(view)
    numbers = {value: key for value, key in keys.items() if is_number(parts[key])}
    entries = {value: _entry(key, parts[key], starts.data[value]) for value, key in keys.items()}
    for value in entries.keys() & starts.on_host:
        part = parts[keys[value]]
        entries[value] = replace(entries[value], host_form=(part.dtype, part.ndim))
    # Go in reverse, so that each entry keeps its first value.
    own = {
        id(parts[key]): _shaped_like(parts[key], starts.data[value])
        for value, key in reversed(list(keys.items()))
    }

    def rebuilt(part: Any) -> Any:
        return own[id(part)] if id(part) in own else map_tensors(lambda t: own.get(id(t), t), part)

    rebuilt_view = with_numbers_at(map_parts(rebuilt, view, is_input), numbers)
    return Binding(entries, view, given, rebuilt_view, layout, is_doubtful, second)


def _fits(part: Any, data: Any, *, is_known: bool = False) -> bool:
    """Return whether the part could be passed in place of `data`."""
    if not (isinstance(part, Tensor) and isinstance(data, Tensor)):
        return (is_texts(part) and is_texts(data)) or (is_graph(part) and is_graph(data))
    if part.is_nested or data.is_nested:
        return part.is_nested == data.is_nested
    if is_known and part.ndim == data.ndim:
        return True
    if is_index(part.dtype) != is_index(data.dtype) or is_mask(part) != is_mask(data):
        return False
    if _has_frames_of(part, data):
        return True
    if part.ndim != data.ndim:
        return min(part.ndim, data.ndim) > 0 and math.prod(part.shape[1:]) == math.prod(
            data.shape[1:]
        )
    # Texts and crops may differ in length, but vectors and channels may not.
    ends, own_ends = (
        {each.shape[1], each.shape[-1]} if each.ndim > 1 else {0} for each in (part, data)
    )
    return is_index(data.dtype) or bool(ends & own_ends)


def _has_frames_of(part: Any, data: Any) -> bool:
    """Return whether `data` could be such a part after a plain loop has flattened its frames."""
    are_dense = all(isinstance(each, Tensor) and not each.is_nested for each in (part, data))
    if not are_dense or data.ndim < 2 or is_index(data.dtype) or part.shape[2:] != data.shape[1:]:
        return False
    return bool(part.shape[1] > 1 and len(data) > len(part) and len(data) % part.shape[1] == 0)


def _shaped_like(part: Any, data: Any) -> Any:
    return data.unflatten(0, (-1, part.shape[1])) if _has_frames_of(part, data) else data


def _entry(key: str, part: Any, data: Any) -> Entry:
    if not isinstance(data, Tensor) or data.is_nested:
        return Entry(key)
    is_turned = part.shape[1:] != data.shape[1:] and sorted(part.shape[1:]) == sorted(
        data.shape[1:]
    )
    shape = tuple(data.shape[1:]) if is_turned or part.ndim != data.ndim else None
    return Entry(key, None if part.dtype == data.dtype else data.dtype, shape)


def _best_match(
    value: Value, data: Any, options: Mapping[str, Any], trace: Trace
) -> tuple[str, bool]:
    """Return the key of the first best-matching option, and whether another is as good."""
    names = names_of(value, trace)
    users = [call.path for call in trace.calls_taking(value)]
    words = tower_words(" ".join([*names, *users])) | roles.words(" ".join(names))

    def score(key: str) -> tuple[bool, int, bool, bool, bool]:
        part = options[key]
        is_same_type = getattr(part, "dtype", None) == getattr(data, "dtype", None)
        is_same_shape = _trailing(part) == _trailing(data)
        shared = words & (tower_words(key) | roles.words(key))
        return (
            last_key(key) in names,
            len(shared),
            is_same_type,
            is_same_shape,
            look_alike(part, data),
        )

    best = max(options, key=score)
    return best, sum(score(key) == score(best) for key in options) > 1


def _trailing(part: Any) -> tuple[int, ...] | None:
    is_dense = isinstance(part, Tensor) and not part.is_nested
    return tuple(part.shape[1:]) if is_dense else None


def names_of(value: Value, trace: Trace) -> list[str]:
    """Return the value's key in the batch, and the names of the parameters that took it."""
    calls = trace.calls_taking(value)
    given_as = [name for call in calls for name, each in call.inputs.items() if each is value]
    own = [value.key] if value.is_input else []
    return [name for name in map(last_key, [*own, *given_as]) if name.isidentifier()]


def _gathered_names(places: Mapping[Value, str], trace: Trace) -> list[str]:
    names: list[str] = []
    for value, key in places.items():
        options = [last_key(key), *names_of(value, trace), f"entry_{len(names)}"]
        names.append(next(name for name in options if name.isidentifier() and name not in names))
    return names


def _place(names: list[str], keys: list[str]) -> ViewPath:
    if len(keys) == 1:
        return ViewPath((keys[0],))
    return ViewPath(gathered=tuple(zip(names, keys, strict=True)))


def _second_view(
    first: Mapping[Value, str], others: Sequence[Value], parts: Mapping[str, Any]
) -> list[str]:
    """Return the batch keys that training passed in another call in place of `first`, if any."""
    left, keys = [each for each in others if each.in_batch and each.key in parts], []
    for value in first:
        alike = [each for each in left if (each.dtype, each.ndim) == (value.dtype, value.ndim)]
        if not alike:
            return []
        left.remove(alike[0])
        keys.append(alike[0].key)
    return [] if keys == list(first.values()) else keys
