"""From a traced training step to a verdict on each layer, and the route that training takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor._capture.containers import is_graph, outline
from uniformity_monitor._capture.run.embedder import Embedder
from uniformity_monitor._capture.locate.layers import Layer
from uniformity_monitor._capture.routes import Route, written_route
from uniformity_monitor._capture.step import likeness
from uniformity_monitor._capture.step.choice import as_trained, locate
from uniformity_monitor._capture.step.replay import Outcome, Replay
from uniformity_monitor._capture.step.trace import Call, Probe, Trace
from uniformity_monitor._capture.step.wiring import Wiring
from uniformity_monitor._capture.data.views import MASK_KEY, is_mask, main_tensor, mask_of

_MOST_GUESSES = 12


@dataclass(frozen=True)
class Verdict:
    layer: Layer
    """As training runs it."""
    verified: bool | None = None
    parting: str = ""
    """Where the monitor's pass leaves training's, with the numbers."""
    remedy: str = ""
    """A `forward=` that was tried, and matches training."""
    entry: tuple[Layer, Probe] | None = None
    """The first network on the route, and what it was given in training."""
    trains: bool = True
    can_be_tapped: bool = True


def verify(
    embedder: Embedder, trace: Trace, layer: Layer, views: Sequence[Any], tried_first: list[str]
) -> Verdict:
    """Try routes on the step's first rows until one is training's. All ranks try the same."""
    peers = embedder.runtime.peers
    located = locate(layer, trace)
    if not all(peers.everyone(lambda: located is not None)) or not located:
        return Verdict(layer)
    layer, anchor = located
    verdict = Verdict(
        layer if embedder.pools[layer.name] else as_trained(layer, anchor, trace),
        verified=False,
        trains=anchor.trains,
        can_be_tapped=any(call.site == (layer.path, layer.method) for call in trace.calls),
    )
    failures: list[tuple[Wiring, str | None, Outcome]] = []
    for view in views:
        wiring = Wiring(trace, anchor, view, towers=bool(embedder.pair))
        for source, route in _candidates(embedder, wiring, layer, tried_first):
            outcome = _replayed(embedder, wiring, route, layer)
            if peers.from_rank_zero(lambda outcome=outcome: outcome.matches):  # type: ignore[misc]
                if embedder.pair and route.guessed:
                    # The other tower's input may look just as this one's does.
                    return replace(verdict, verified=None)
                entry = outcome.entry if outcome.entry and wiring.is_entry(outcome.entry) else None
                found = replace(verdict.layer, route=source, guess=None if source else route.text)
                return replace(
                    verdict, layer=found, verified=True, entry=_input(entry) if entry else None
                )
            failures.append((wiring, source, outcome))
    return _explained(embedder, verdict, failures)


def held_out_gap(embedder: Embedder, verdict: Verdict, view: Any) -> str:
    """How the held-out view differs from training's where it enters the network, if it does."""
    reached = embedder.reached.get(verdict.layer.name)
    if not reached:
        return f"training's route cannot take the held-out view, {outline(view)}"
    if not verdict.entry:
        return ""
    place, probe = verdict.entry
    calls = embedder.run(reached.route, [place], view)[place.name]
    ours = main_tensor(calls[0]) if calls else None
    gap = "" if ours is None else likeness.gap(ours, probe)
    return gap and f"{place} {gap}"


def rebuilt_view(view: Any, trace: Trace) -> Any:
    """The view that the step was given, as far as its calls show, in the form of `view`."""
    main = main_tensor(view)
    if main is None or is_graph(view):
        return view
    for call in trace.calls:
        probe = call.main_input
        if (
            probe
            and probe.rows is not None
            and (probe.dtype, probe.rows.ndim) == (main.dtype, main.ndim)
        ):
            if isinstance(view, Mapping):
                return _rebuilt_dict(view, call, probe.rows[: len(main)])
            return view if probe.dtype.is_floating_point else probe.rows[: len(main)]
    return view


def _rebuilt_dict(view: Mapping[str, Any], call: Call, samples: Tensor) -> dict[str, Any]:
    given = {n: p.rows[: len(samples)] for n, p in call.inputs.items() if p.rows is not None}
    masks = [t for t in given.values() if is_mask(t) and t[:, 0].any() and t.shape == samples.shape]
    rebuilt = {}
    for key, value in view.items():
        named = [tensor for name, tensor in given.items() if name.rstrip("']").endswith(key)]
        if value is main_tensor(view):
            rebuilt[key] = samples
        elif key == MASK_KEY and mask_of(view) is not None:
            rebuilt[key] = [*named, *masks, samples.new_ones(samples.shape[:2])][0].to(value.dtype)
        elif named or not isinstance(value, Tensor):
            rebuilt[key] = [*named, value][0]
    return rebuilt


def _candidates(
    embedder: Embedder, wiring: Wiring, layer: Layer, tried_first: list[str]
) -> Iterator[tuple[str | None, Route]]:
    """What the trace suggests, and then what names do. The user's own route stands alone."""
    if not embedder.has_forward:
        derived = embedder.runtime.peers.from_rank_zero(wiring.routes)
        # Where training calls the model itself, so does the monitor.
        derived.sort(key=lambda source: source != "m(x)")
        for source in dict.fromkeys([*tried_first, *derived]):
            yield source, written_route(embedder.model, source)
    guesses = embedder.routes(replace(layer, route=None, guess=None), wiring.view)
    yield from ((None, route) for route in islice(guesses, _MOST_GUESSES))


def _replayed(embedder: Embedder, wiring: Wiring, route: Route, layer: Layer) -> Outcome:
    replay = Replay(wiring)
    try:
        with replay.taps():
            heard = embedder.run(route, [layer], wiring.view)[layer.name]
    except Exception:
        # What fails after the layer may only have met the nonsense that the replay returns.
        heard = []
        with suppress(Exception):
            heard = embedder.run(route, [layer], wiring.view)[layer.name]
    return replay.outcome if heard else replace(replay.outcome, matches=None)


def _explained(
    embedder: Embedder, verdict: Verdict, failures: list[tuple[Wiring, str | None, Outcome]]
) -> Verdict:
    """The verdict, with the parting of the likeliest route."""
    peers = embedder.runtime.peers
    telling = sorted(failures, key=lambda failure: failure[2].matches is None)
    index = peers.from_rank_zero(lambda: failures.index(telling[0]) if telling else None)
    if index is None or index >= len(failures):
        return replace(verdict, parting="no way was found to run it as training does")
    wiring, source, outcome = failures[index]
    if embedder.has_forward and outcome.matches is None:
        return replace(verdict, verified=None)
    remedy = peers.from_rank_zero(lambda: _normalised(source, wiring))
    route = written_route(embedder.model, remedy)
    if remedy and not _replayed(embedder, wiring, route, verdict.layer).matches:
        remedy = ""
    return replace(
        verdict,
        layer=replace(verdict.layer, route=source if outcome.matches is not None else None),
        parting=outcome.parting or "no way was found to run it as training does",
        remedy=remedy and f"lambda m, x: {remedy}",
    )


def _normalised(source: str | None, wiring: Wiring) -> str:
    """The route with the shift and scale that make the view into what training used."""
    probe, view = wiring.first_of_chain().main_input, wiring.view
    if not source or not isinstance(view, Tensor) or probe is None or probe.rows is None:
        return ""
    theirs = probe.rows[: len(view)]
    if theirs.numel() != view.numel():
        return ""
    a, b = likeness.by_channel(view, theirs.reshape(view.shape))
    scale = a.std(1) / b.std(1)
    shift = a.mean(1) - scale * b.mean(1)
    if not torch.allclose((a - shift[:, None]) / scale[:, None], b, atol=0.02 * float(b.std())):
        return ""
    shift = torch.where(shift.abs() < 1e-5 * a.std(), 0, shift)
    text = f"(x - {_literal(shift, view.ndim)})" if shift.any() else "x"
    text += f" / {_literal(scale, view.ndim)}"
    return re.sub(
        r"(?<![\w.'])x(?![\w=])(?=(.))", lambda x: text if x[1] in ",)" else f"({text})", source
    )


def _literal(values: Tensor, ndim: int) -> str:
    texts = [f"{value:.5g}" for value in values.tolist()]
    if len(set(texts)) == 1:
        return texts[0]
    return f"torch.tensor([{', '.join(texts)}], device=x.device).view(-1{', 1' * (ndim - 2)})"


def _input(call: Call) -> tuple[Layer, Probe]:
    assert call.main_input is not None
    layer = Layer("entry", call.path, read_input=True, method=call.method)
    return layer, replace(call.main_input, rows=None)
