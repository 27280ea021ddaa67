"""Try out routes, with their indices checked and in lockstep on all ranks."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from uniformity_monitor._core.errors import NoRouteError, is_out_of_memory, without_frames
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.route import Route
from uniformity_monitor._embed.route_steps import ModuleCall, StepError
from uniformity_monitor._embed.runner import LayerOutputs, Runner
from uniformity_monitor._embed.traced_route import TracedRoute
from uniformity_monitor._isolation.isolated import repeatable
from uniformity_monitor._isolation.randomness import all_streams
from uniformity_monitor._locate.routing import route_by_function, route_by_trace
from uniformity_monitor._locate.slicing import SliceError, SliceOptions, TraceSlice
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import Call, Trace
from uniformity_monitor._torch.comparison import describe_mismatch, row_moments
from uniformity_monitor._torch.containers import leaves
from uniformity_monitor._torch.hooks import Hook

_MAX_INLINING_ROUNDS = 8

_T = TypeVar("_T")
Site = tuple[str, str]


class RanksDifferError(Exception):
    """The ranks were about to do different things. Every rank raises it in the same exchange."""


@dataclass(frozen=True)
class SliceRun:
    """A slice of the trace, its route, and the outputs of that route."""

    trace_slice: TraceSlice
    options: SliceOptions
    route: TracedRoute
    outputs: LayerOutputs


@dataclass(frozen=True)
class Trials:
    """Runs routes on an isolated model. Call each method on every rank."""

    runner: Runner
    trace: Trace

    def gather(self, place: Hashable, value: _T) -> list[_T]:
        """Return each rank's value, or raise unless all ranks have come to the same `place`."""
        answers = self.runner.peers.all_gather(lambda: (place, value))
        if any(other != place for other, _ in answers):
            raise RanksDifferError("the ranks' first steps differ in what they run")
        return [each for _, each in answers]

    def barrier(self, place: Hashable) -> None:
        self.gather(place, None)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make an error in the block on one rank an error on every rank."""
        try:
            yield
        except RanksDifferError:
            raise
        except Exception as error:
            self.barrier(type(error).__name__)
            raise
        self.barrier("the end")

    def run(
        self,
        route: Route,
        layers: Sequence[Layer],
        view: Any,
        hooks: Sequence[Hook] = (),
        draw: int = 0,
    ) -> LayerOutputs | Exception:
        """Run the route, and return the layers' outputs or the error."""
        self.barrier(route.called_paths)
        self.runner.seed(draw)
        result: LayerOutputs | Exception
        try:
            with repeatable(self.runner.model):
                result = self.runner.run_with_hooks(route, layers, view, hooks, check_bounds=True)
        except Exception as error:
            result = without_frames(error)
        ran_on_all = self.agree(not isinstance(result, Exception))
        if ran_on_all or isinstance(result, Exception):
            return result
        return RuntimeError("It failed on another rank.")

    def run_slice(
        self, targets: Sequence[Target], options: SliceOptions, view: Any
    ) -> SliceRun | None:
        """Slice the trace and run the route. If a module call fails, inline it and try again."""
        layers = [target.layer for target in targets]
        for _ in range(_MAX_INLINING_ROUNDS):
            try:
                trace_slice = TraceSlice(self.trace, targets, options)
                route = trace_slice.route()
            except SliceError:
                return None
            result = self.run(route, layers, view)
            if not isinstance(result, Exception):
                return SliceRun(trace_slice, options, route, result)
            step = result.step if isinstance(result, StepError) else None
            site = (step.path, step.method) if isinstance(step, ModuleCall) else None
            failed = {
                c for c in trace_slice.calls if (c.path, c.method) == site and not c.is_leaf_module
            }
            if not failed:
                return None
            options = replace(options, inlined=options.inlined | failed)
        return None

    def can_run_by_trace(self, layers: Sequence[Layer], route: TracedRoute, view: Any) -> bool:
        return self._succeeds(partial(route_by_trace, self.runner, layers, route, view))

    def can_run_by_function(self, layer: Layer, view: Any) -> bool:
        return self._succeeds(partial(route_by_function, self.runner, [layer], view))

    def _succeeds(self, attempt: Callable[[], object]) -> bool:
        """Return whether an attempt to route layers succeeds on every rank."""
        self.barrier("routing")
        outcome = "routed"
        try:
            with repeatable(self.runner.model):
                attempt()
        except NoRouteError:
            outcome = "unrouted"
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            outcome = "no memory"
        outcomes = set(self.gather("routed", outcome))
        if "no memory" in outcomes:
            raise torch.OutOfMemoryError("The model ran out of memory on a held-out batch.")
        return outcomes == {"routed"}

    def agree(self, holds: bool) -> bool:
        return all(self.gather("agreeing", holds))

    def random_sites(self, run: SliceRun, calls: Sequence[Call]) -> dict[Site, bool]:
        """Return the methods that draw random numbers, and if each output is like its input."""
        drawing: dict[Site, bool] = {}
        device = self.runner.device

        def around(site: Site, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            before, given = all_streams(device), _first_tensor((args, kwargs))
            moments = None if given is None else row_moments(given)
            is_alike = False
            try:
                output = method(*args, **kwargs)
                made = _first_tensor(output)
                if given is not None and made is not None and _form(given) == _form(made):
                    is_alike = not describe_mismatch(moments, row_moments(made))
                return output
            finally:
                if all_streams(device) != before:
                    drawing[site] = is_alike

        hooks = [
            Hook(self.runner.modules[path], method, partial(around, (path, method)))
            for path, method in dict.fromkeys(call.site for call in calls)
        ]
        self.run(run.route, [target.layer for target in run.trace_slice.targets], None, hooks)
        return drawing


def _first_tensor(data: Any) -> Tensor | None:
    return next((tensor for tensor in leaves(data) if not tensor.is_nested), None)


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape
