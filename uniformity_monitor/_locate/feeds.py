"""List the ways to feed a route from a view, the likeliest first, and what each can verify.

A route starts at the step's inputs, so that it includes the step's preprocessing. If that is an
augmentation, or `views=` has done it already, the route starts at the first network instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from torch import Tensor

from uniformity_monitor._core.devices import is_on_host_only
from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._embed.route_steps import Entry
from uniformity_monitor._embed.traced import ExpectedInput
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.binding import (
    BatchViews,
    Binding,
    StartValues,
    bind_to_entries,
    bind_to_view,
)
from uniformity_monitor._locate.other_passes import second_pass
from uniformity_monitor._locate.python_numbers import number_keys
from uniformity_monitor._locate.reference import Reference, entry_values
from uniformity_monitor._locate.slicing import TraceSlice
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Trace, Value, ancestors
from uniformity_monitor._locate.trials import Trials
from uniformity_monitor._torch import comparison
from uniformity_monitor._torch.containers import named_numbers

_OTHER_VIEWS = "views= gives other values than the step gives the model"


@dataclass(frozen=True)
class Batches:
    held_out: BatchViews
    step: BatchViews | None
    """The step's batch. It is None in a plain loop, where only the model's arguments are seen."""
    has_users_views: bool
    may_gather: bool
    """Whether a different view may be built. The user's functions expect the view as it is."""
    layout: list[ViewPath] | None = None
    """Where the held-out views were read from, which an earlier plan may have decided."""


@dataclass(frozen=True)
class Feed:
    binding: Binding
    starts: StartValues
    views: list[Any]
    """The step's samples, on which a route is verified."""
    verified: bool | None = True
    """The best verdict that a match on these samples can give."""
    doubt: str = ""


@dataclass(frozen=True)
class Feeds:
    trials: Trials
    targets: Sequence[Target]
    reference: Reference
    batches: Batches
    has_towers: bool
    """Whether entries that look like two views may be the inputs of two towers."""

    def __iter__(self) -> Iterator[Feed]:
        """Iterate over the feeds, exchanging data between ranks at each. Call on every rank."""
        # A random number that Python code draws shows in no node.
        trace_slice = self.reference.run.trace_slice
        first_call = min((call.start for call in trace_slice.calls), default=0)
        is_drawn_in_python = self.trials.agree(
            self.trials.trace.first_python_draw <= first_call and _computes_on_inputs(trace_slice)
        )
        ways = [self._from_the_inputs(), self._from_the_networks(is_drawn_in_python)]
        return chain.from_iterable(ways[::-1] if is_drawn_in_python else ways)

    def _from_the_inputs(self) -> Iterator[Feed]:
        starts = self._starts({})
        for binding in self._bindings(starts):
            yield Feed(binding, starts, binding.given_views or [binding.rebuilt_view])

    def _from_the_networks(self, is_drawn_in_python: bool) -> Iterator[Feed]:
        entries = entry_values(self.trials, self.reference)
        starts = self._starts(entries)
        is_random = is_drawn_in_python or any(value.is_random for value in entries)
        is_fixed = False
        for binding in self._bindings(starts) if entries else ():
            # This is a property of the step, but only some bindings can reveal it.
            is_fixed = is_fixed or _is_fixed(entries, binding)
            if binding.given_views and self.batches.has_users_views:
                yield Feed(binding, starts, binding.given_views)
            feed = Feed(binding, starts, [binding.rebuilt_view])
            gaps = [self._gap(value, data, binding) for value, data in entries.items()]
            only_augments = self.trials.agree(is_random and not is_fixed)
            if doubt := next(filter(None, gaps), ""):
                yield replace(feed, verified=False, doubt=doubt)
            elif only_augments:
                yield feed
            elif self.batches.has_users_views:
                yield replace(feed, verified=None, doubt=_OTHER_VIEWS)

    def _bindings(self, starts: StartValues) -> Iterator[Binding]:
        batches = self.batches
        given = starts, self.trials.trace, batches.step, batches.held_out
        own = bind_to_entries(*given) if batches.may_gather else iter(())
        usual = bind_to_view(*given)
        is_misread = self.has_towers and len(batches.held_out.views) > 1
        in_raw = number_keys(starts.needed, batches.held_out.raw, batches.step and batches.step.raw)
        is_misread |= bool(in_raw) and not any(map(named_numbers, batches.held_out.views))
        return chain(own, usual) if is_misread else chain(usual, own)

    def _starts(self, entries: dict[Value, Any]) -> StartValues:
        trace, options = self.trials.trace, self.reference.run.options
        once = replace(options, given=entries, keeps_rows=False)
        trace_slice = TraceSlice(trace, self.targets, once)
        whole = self.reference.run.trace_slice
        passed = [v for v in whole.values if v.is_input]
        used = [
            v
            for v in passed
            if v in trace_slice.needed or (v in trace_slice.read and v in trace_slice.values)
        ]
        data = {
            **entries,
            **{value: value.contents for value in [*passed, *_inputs_in(trace_slice)]},
        }
        needed = [*entries, *used, *_inputs_in(trace_slice)]
        by_layer = [v for target in self.targets for v in ancestors([target.value]) if v in needed]
        ordered = list(dict.fromkeys([*by_layer, *needed]))
        device = self.trials.runner.device
        on_host = (
            v
            for v, held in data.items()
            if isinstance(held, Tensor) and is_on_host_only(held, device)
        )
        second = second_pass(self.targets[0], trace)
        own = (
            TraceSlice(trace, self.targets, replace(once, given={})).needed
            if entries
            else trace_slice.needed
        )
        # In multi-crop training, the large crops share one call and the small ones another.
        joined = [v for v in passed if second and v in whole.needed and v not in own]
        return StartValues(data, ordered, [*joined, *second], frozenset(on_host))

    def _gap(self, value: Value, data: Tensor, binding: Binding) -> str:
        """Describe how any rank's held-out input differs from training's. Call on every rank."""
        if value not in binding.entries:
            return ""
        ours = binding.entries[value].read(binding.held_out)
        gap = comparison.describe_mismatch(
            comparison.row_moments(data), comparison.row_moments(ours)
        )
        own = gap and f"{_describe_input(value, self.trials.trace)} {gap}"
        return next(filter(None, self.trials.gather("gap", own)), "")


def _computes_on_inputs(trace_slice: TraceSlice) -> bool:
    """Return whether the step does more than join its inputs, and so could be augmenting them."""
    prepared = (
        v.node for v in trace_slice.needed if v.node and v.from_samples and not v.is_encoded
    )
    return any(node.name not in operations.JOINS | operations.COPIES for node in prepared)


def _is_fixed(entries: dict[Value, Any], binding: Binding) -> bool:
    """Return whether the step's preprocessing is the same shift or scale for all samples."""
    return any(
        comparison.is_function_of(binding.entries[value].read(view), data)
        for value, data in entries.items()
        for view in binding.given_views
        if value in binding.entries
    )


def expected_moments(
    feed: Feed, trace_slice: TraceSlice, trace: Trace
) -> tuple[ExpectedInput, ...]:
    """Return the statistics that a held-out view needs for the verification to apply to it."""
    found: dict[Entry, ExpectedInput] = {}
    for value, entry in feed.binding.entries.items():
        data = feed.starts.data[value]
        moments = comparison.row_moments(data) if isinstance(data, Tensor) else None
        if value in trace_slice.needed and moments is not None:
            found.setdefault(entry, ExpectedInput(entry, _describe_input(value, trace), moments))
    return tuple(found.values())


def _describe_input(value: Value, trace: Trace) -> str:
    named = [call.path for call in trace.calls_taking(value) if call.path]
    return f"the input of `{named[0]}`" if named else "the step's input"


def _inputs_in(trace_slice: TraceSlice) -> list[Value]:
    return sorted(
        (value for value in trace_slice.needed if value.is_input), key=lambda each: each.number
    )
