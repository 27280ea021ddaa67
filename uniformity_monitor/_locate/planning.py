"""`make_plan`: give each layer a route, and try the routes on every set."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from uniformity_monitor._core.console import Console
from uniformity_monitor._core.devices import host_copy
from uniformity_monitor._core.errors import (
    NeedsTraceError,
    NoRouteError,
    SetupError,
    UnclearViewsError,
    is_out_of_memory,
)
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.batch import Batch, Reader
from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._data.views import are_equal, count_rows
from uniformity_monitor._embed.embedder import Embedded, Embedder
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.plan import FIRST, TRAINING_SUFFIX, Plan, SetPlan
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._locate.binding import BatchViews
from uniformity_monitor._locate.description import mismatches
from uniformity_monitor._locate.dry_run import choose_views, describe_contents, dry_run
from uniformity_monitor._locate.feeds import Batches
from uniformity_monitor._locate.layers import candidates
from uniformity_monitor._locate.other_passes import rows_at_once
from uniformity_monitor._locate.routing import route_layers
from uniformity_monitor._locate.step_analysis import analyse_step
from uniformity_monitor._locate.trace import Trace
from uniformity_monitor._sets.eval_set import EvalSet, Sets
from uniformity_monitor._torch.comparison import are_close
from uniformity_monitor._torch.containers import map_tensors, to_device

_SAMPLE_ROWS = 16


def make_plan(
    previous: Plan, runner: Runner, sets: Sets, console: Console, trace: Trace | None = None
) -> Plan:
    """Return a new plan for these sets. Call on every rank.

    The routes come from `trace`, or else from the step that `previous` has traced, or else from
    `forward=` or the modules' names. A failure is returned as the plan's `error`.
    """
    plan = unrouted_plan(previous, runner, sets)
    if trace:
        failure: Exception | None = None
        half = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in trace.dtypes]
        # A model that does not run without autocast is tried again under it.
        for autocast in [None, *half[:1]]:
            plan = replace(plan, autocast=autocast, error=None)
            try:
                plan = _with_trace(plan, runner, sets[FIRST], trace)
                plan, failure = with_routes(plan, runner, sets, console), None
            except SetupError as error:
                return plan.failed(error)
            except Exception as error:
                plan, failure = replace(plan, routed={}), error
            is_routed = runner.peers.all_of(bool(plan.routed))
            if is_routed:
                return plan
        plan = replace(plan, autocast=None)
        if failure is None:
            return plan
        console.report("Studying the first step", failure)
        plan = replace(plan, traced=TracedStep())
    try:
        return with_routes(plan, runner, sets, console)
    except Exception as error:
        return plan.failed(error)


def unrouted_plan(previous: Plan, runner: Runner, sets: Sets) -> Plan:
    """Return a plan that knows the sets and their keys, but has not run the model yet."""
    set_plans = {key: SetPlan(f"_{key}") for key in sets}
    set_plans[FIRST] = SetPlan(TRAINING_SUFFIX if sets[FIRST].is_training_data else "")
    layers = _likeliest_layers(previous, runner)
    return replace(
        previous,
        sets=set_plans,
        first_set_name=sets[FIRST].name,
        layers=layers,
        routed={},
        sample=None,
        unrouted=None,
        error=None,
    )


def while_awaiting_a_step(plan: Plan, runner: Runner) -> tuple[Plan, Exception | None]:
    """Return a plan from names, with its failure if no training step could fix that."""
    settings, error = plan.settings, plan.fatal_error
    is_all_given = settings.forward and None not in settings.layers.values()
    may_wait = any(each.requires_grad for each in runner.model.parameters()) and not is_all_given
    if error and may_wait and not isinstance(error, SetupError):
        # A guess may well give the model what it cannot take, such as a batch's actions.
        message = f"A route from names raised {type(error).__name__}: {error} Set forward=."
        return replace(plan, error=None, unrouted=NoRouteError(message)), None
    if may_wait and isinstance(plan.unrouted, NeedsTraceError):
        return plan, error
    return plan, error or plan.unrouted


def sample_embeddings(plan: Plan, runner: Runner) -> Embedded:
    """Return what the plan gives on its few samples, or nothing if that fails."""
    with suppress(Exception), runner.isolated():
        if plan.sample is not None:
            return plan.embedder(runner).embed(Batch(plan.sample.to(runner.device).views[:1]))[0]
    return {}


def differing_layers(now: Embedded, earlier: Embedded, peers: Peers) -> set[str]:
    """Return the layers whose `sample_embeddings` differ or are missing. Call on every rank."""
    same = {name for name in now.keys() & earlier.keys() if are_close(now[name], earlier[name])}
    return set[str]().union(*peers.all_gather(lambda: (now.keys() | earlier.keys()) - same))


def _with_trace(plan: Plan, runner: Runner, first: EvalSet, trace: Trace) -> Plan:
    runner, peers = replace(runner, autocast=plan.autocast), runner.peers
    views = step_views(trace, runner)
    runner.limit.reset(
        first.evaluated_rows, max(peers.all_gather(lambda: rows_at_once(trace, views)))
    )
    for attempt in runner.limit.attempts(peers):
        with attempt:
            traced = analyse_step(
                trace, batches_for(trace, first, runner), runner, plan.settings.layers
            )
    size = count_rows(views[0]) if views else 0
    passes = max(
        len(traced.layout or views), 1 + (traced.has_equal_views or traced.pairing.is_paired)
    )
    return replace(plan, traced=traced, batch_size=size, rows_per_batch=size * passes)


def with_routes(plan: Plan, runner: Runner, sets: Sets, console: Console) -> Plan:
    """Return the plan with routes that have been tried on every set. Call on every rank."""
    try:
        tried = _with_all_sets(plan, runner, sets, console)
        if not (tried.error and runner.settings.further_names):
            return tried
        failure = str(tried.error)
    except Exception as error:
        if not runner.settings.further_names:
            raise
        failure = str(error)
    # The further layers may be the cause, and the projector is then measured without them.
    settings = replace(runner.settings, further_names=())
    alone = _with_all_sets(plan, replace(runner, settings=settings), sets, console)
    if alone.routed and len(plan.traced.located) > 1:
        console.say_once(
            "further", f"Only projector is watched, since other layers fail: {failure}"
        )
    return alone


def _with_all_sets(plan: Plan, runner: Runner, sets: Sets, console: Console) -> Plan:
    runner = replace(runner, autocast=plan.autocast)
    try:
        for attempt in runner.limit.attempts(runner.peers):
            with attempt:
                routed = _with_first_set(plan, runner, sets[FIRST], console)
        plan = _with_further_sets(routed, runner, sets, console)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        plan = replace(plan, unrouted=None).failed(error)
    layers = {name: each.layer for name, each in plan.routed.items()}
    return replace(plan, layers=_likeliest_layers(plan, runner) | layers)


def _with_first_set(plan: Plan, runner: Runner, first: EvalSet, console: Console) -> Plan:
    peers, layout, layout_before = runner.peers, plan.traced.layout, first.reader.layout
    try:
        batch = first_batch_like(layout, first, runner)
    except UnclearViewsError as error:
        return replace(plan, routed={}, unrouted=error)
    if layout and layout_before != layout == first.reader.layout:
        console.say(f"Training gives the layer {layout[0]}, so that is the view.")
    view = batch.views[0]
    equal_views = peers.all_of(
        are_equal(*batch.views) if len(batch.views) > 1 else plan.traced.has_equal_views
    )

    def try_routes() -> tuple[Embedder, str, SetupError | None]:
        with runner.isolated():
            routed, unrouted = route_layers(runner, plan.traced, view)
            try:
                embedder = Embedder(runner, routed, pairing=plan.traced.pairing)
                return *dry_run(embedder, batch, equal_views=equal_views), unrouted
            except NeedsTraceError as unsettled:
                return Embedder(runner, {}), "", unsettled

    embedder, contents, unrouted = peers.run_on_all(try_routes)
    _require_the_same_outcome(unrouted, peers)
    embedder = _with_agreed_layers(embedder, plan.traced)
    return replace(
        plan,
        sets={**plan.sets, FIRST: _measured(plan.sets[FIRST], embedder, batch, contents)},
        routed=embedder.routed,
        sample=batch.take(slice(_SAMPLE_ROWS)).on_host(),
        mismatches=peers.from_rank_zero(lambda: mismatches(plan.traced, embedder.routed, view)),
        unrouted=unrouted,
    )


def _with_agreed_layers(embedder: Embedder, traced: TracedStep) -> Embedder:
    """Keep the further layers that every rank has, and note which inputs each of them reads."""
    by_rank = embedder.runner.peers.all_gather(lambda: set(embedder.routed))
    routed = {n: each for n, each in embedder.routed.items() if all(n in own for own in by_rank)}
    entries = {name: traced.located[name].entries for name in routed if name in traced.located}
    if traced.layout and len(set(entries.values())) > 1 and not embedder.runner.settings.pair:
        # One tower's input may repeat where the other's does not.
        routed = {name: replace(each, inputs=entries[name]) for name, each in routed.items()}
    return replace(embedder, routed=routed)


def _with_further_sets(plan: Plan, runner: Runner, sets: Sets, console: Console) -> Plan:
    """Try the first set's routes on the others, which may differ in their views and labels."""
    if len(sets) == 1 or not plan.routed:
        return plan
    set_plans = {FIRST: plan.sets[FIRST]}
    for key, further in list(sets.items())[1:]:
        try:
            for attempt in runner.limit.attempts(runner.peers):
                with attempt:
                    set_plans[key] = _further_set(plan, runner, key, further)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            message = (
                f"{further.label} cannot be measured as the first set is. Give its samples the "
                f"same form. {type(error).__name__}: {error}"
            )
            if further.is_required or key in plan.settings.stop_on_collapse:
                raise SetupError(message) from error
            console.say(f"{message} It is left out.")
    if plan.settings.groups and not any(sets[key].reader.groups for key in set_plans):
        raise SetupError(
            f"groups= finds no groups in any set: {plan.settings.groups!r:.100}. Give the name of "
            "a column, or a function from a batch to each sample's group."
        )
    return replace(plan, sets=set_plans)


def _further_set(plan: Plan, runner: Runner, key: str, further: EvalSet) -> SetPlan:
    batch = first_batch_like(plan.traced.layout, further, runner)
    equal_views = runner.peers.all_of(len(batch.views) > 1 and are_equal(*batch.views))

    def try_routes() -> SetPlan:
        with runner.isolated():
            embedder, _, has_a_pair = choose_views(
                Embedder(runner, plan.routed, pairing=plan.traced.pairing),
                batch,
                equal_views=equal_views,
            )
        contents = describe_contents(embedder, batch, has_a_pair=has_a_pair)
        return _measured(plan.sets[key], embedder, batch, contents)

    return runner.peers.run_on_all(try_routes)


def _measured(set_plan: SetPlan, embedder: Embedder, batch: Batch, contents: str) -> SetPlan:
    spare = batch.on_host() if embedder.runner.peers.size > 1 else None
    return replace(
        set_plan, is_measured=True, second_view=embedder.second_view, spare=spare, contents=contents
    )


def _likeliest_layers(plan: Plan, runner: Runner) -> dict[str, Layer]:
    layers = {}
    for name, path in plan.settings.layers.items():
        with suppress(SetupError):
            layers[name] = candidates(name, path, runner.modules, plan.traced)[0]
    return layers


def _require_the_same_outcome(own: SetupError | None, peers: Peers) -> None:
    """Raise if only some ranks lack a route, since then their data is the cause."""
    errors = peers.all_gather(lambda: own and own.with_message(str(own)))
    if any(errors) and not all(errors):
        rank, error = next((rank, error) for rank, error in enumerate(errors) if error)
        raise own or error.with_message(f"On rank {rank}: {error}")


def step_views(trace: Trace, runner: Runner) -> list[Any]:
    """Return the traced batch's views. `views=` is written for held-out data, and may fail."""
    with suppress(Exception), runner.isolated():
        return replace(Reader.of(runner.settings), labels=False)(trace.batch).views
    return []


def batches_for(trace: Trace, eval_set: EvalSet, runner: Runner) -> Batches:
    """Return the traced batch and the set's first one, raw and as views. Call on every rank."""
    peers, reader = runner.peers, replace(eval_set.reader, labels=False)

    def views_in(raw: Any) -> list[Any]:
        with suppress(UnclearViewsError):
            return [] if raw is None else list(reader(raw).views)
        return []

    with runner.isolated():
        raw = peers.run_on_all(lambda: eval_set.first_raw_batch(runner.limit.rows))
        raw = _own_or_borrowed(raw, runner)
        views = peers.run_on_all(lambda: views_in(raw))
    return Batches(
        held_out=BatchViews(raw, views),
        step=None if trace.batch is None else BatchViews(trace.batch, step_views(trace, runner)),
        has_users_views=runner.settings.views is not None,
        may_gather=reader.gathers and not (reader.views or reader.towers),
        layout=reader.layout,
    )


def first_batch_like(layout: list[ViewPath] | None, eval_set: EvalSet, runner: Runner) -> Batch:
    """Return the set's first batch, in training's layout if it has that. Call on every rank."""

    def first() -> Batch:
        with runner.isolated():
            own = eval_set.first_batch(runner.limit.rows)
        batch: Batch = _own_or_borrowed(own, runner)
        return batch

    if layout and layout != eval_set.reader.layout:
        eval_set.reader.use_layout(layout)
        with suppress(SetupError):
            return first()
        eval_set.reader.use_layout(None)
    return first()


def _own_or_borrowed(own: Any, runner: Runner) -> Any:
    """Give a rank that has no data the batch of another rank, raw or as a Batch."""
    some_have_none = runner.peers.any_of(own is None)
    if not some_have_none:
        return own
    on_host = own.on_host if isinstance(own, Batch) else partial(map_tensors, host_copy, own)
    lent = next((each for each in runner.peers.all_gather(on_host) if each is not None), None)
    if own is not None:
        return own
    return lent.to(runner.device) if isinstance(lent, Batch) else to_device(lent, runner.device)
