"""Slice a trace down to the module calls and operations that compute the targets.

A module is called as a whole unless it is inlined, so that it applies its own eval mode.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from uniformity_monitor._embed.capture import Address
from uniformity_monitor._embed.route_steps import (
    USERS_FORWARD,
    Entry,
    ModuleCall,
    Slot,
    Step,
    TorchCall,
)
from uniformity_monitor._embed.traced_route import TracedRoute
from uniformity_monitor._locate import operations
from uniformity_monitor._locate.python_numbers import (
    given_numbers_in,
    is_an_argument,
    match_numbers,
    numbers_read_before,
    numeric_arguments,
    with_given_numbers,
)
from uniformity_monitor._locate.targets import Target
from uniformity_monitor._locate.trace import (
    Call,
    Node,
    PythonNumber,
    Trace,
    Value,
    ancestors,
    is_value,
    values_in,
)
from uniformity_monitor._torch.containers import is_tensor, map_parts

_EVAL_MODE = {"training": False, "train": False, "dropout_p": 0.0}


class SliceError(Exception):
    """The route needs a value from work that was not traced and cannot be called again."""


@dataclass(frozen=True)
class SliceOptions:
    """Where a slice starts, and what it inlines or leaves out."""

    inlined: frozenset[Call] = frozenset()
    """The calls that are replaced by the operations inside them."""
    given: Mapping[Value, Entry | Any] = field(default_factory=dict)
    """The values that the route starts from: an Entry of the view, or a constant."""
    bypassed: Mapping[Value, Value] = field(default_factory=dict)
    """For the output of each augmentation that is skipped, the augmentation's input."""
    keeps_rows: bool = True
    """Whether views are joined and rows selected as in training. If not, each row passes once."""
    omits_missing: bool = False
    """Whether to leave out an argument that cannot be computed from the given values."""


class TraceSlice:
    """The part of a trace that computes the targets. `calls` are the calls that are not inlined."""

    def __init__(self, trace: Trace, targets: Iterable[Target], options: SliceOptions) -> None:
        self._trace, self._options = trace, options
        self.targets = list(targets)
        self.calls: dict[Call, list[Value]] = {}
        self.left_out: list[tuple[Call, str, Value]] = []
        """The arguments that training passed and the route does not."""
        self._arguments: dict[Call, dict[Value, Value | None]] = {}
        self.read = {each for _, each in trace.reads}
        self.needed = set(ancestors((each.value for each in self.targets), self._contributors))
        self.values = ancestors(
            (self._simplified(each.value) for each in self.targets), self._needs
        )

    def route(self, *, by_users_forward: bool = False) -> TracedRoute:
        """Build the route. With `by_users_forward`, `forward=` replaces all before the anchors."""
        values, steps = self.values, dict[Node | Call | None, Step]()
        anchors = {each.anchor: each.layer.address for each in self.targets if by_users_forward}
        if anchors:
            finals = (self._simplified(each.value) for each in self.targets)
            values = ancestors(finals, lambda v: () if v in anchors else self._needs(v))
            keys = {t.anchor: _key_in(t) for t in self.targets}
            results = {v.number: replace(a, key=keys[v]) for v, a in anchors.items()}
            steps[None] = ModuleCall("", USERS_FORWARD, ((), {}), results)
        made = [v for v in values if v.node and v not in self._options.given and v not in anchors]
        for value in sorted(made, key=self._time_of):
            assert value.node is not None
            if call := self.enclosing_call(value):
                steps[call] = self._call(call, value, steps.get(call))
            else:
                steps[value.node] = self._arithmetic(value.node, value, steps.get(value.node))
        return self._with_starts(tuple(steps.values()), [v for v in values if v not in anchors])

    def freezes_a_number(self) -> bool:
        """Return whether the route may hold a constant that training computed from its batch."""
        steps = {self.enclosing_call(value) or value.node for value in self.values if value.node}
        taken = {s: numbers_read_before(s, self._trace, self._options.inlined) for s in steps if s}
        followed = {each for step in taken for each in self._numbers_of(step).values()}
        passed = (v for s in taken for v in given_numbers_in(s, self._trace.given_numbers).values())
        return any(v.in_batch and v not in self._options.given for v in passed) or any(
            numeric_arguments(s) and not followed.issuperset(own) for s, own in taken.items()
        )

    def enclosing_call(self, value: Value) -> Call | None:
        """Return the outermost call around the value's node that is not inlined."""
        calls = value.node.calls() if value.node else []
        return next((call for call in calls if call not in self._options.inlined), None)

    def _time_of(self, value: Value) -> int:
        call = self.enclosing_call(value)
        return call.end if call else value.node.time if value.node else 0

    def _simplified(self, value: Value) -> Value:
        """Return the value that replaces this one once noise and row selection are removed."""
        while value not in self._options.given and (earlier := self._without_extras(value)):
            value = earlier
        return value

    def _without_extras(self, value: Value) -> Value | None:
        if value in self._options.bypassed or self.enclosing_call(value):
            return self._options.bypassed.get(value)
        rows = None if self._options.keeps_rows else operations.with_all_rows(value)
        return operations.without_noise(value) or rows

    def _contributors(self, value: Value) -> list[Value]:
        """Return the operands whose contents reach the value, looking inside module calls too."""
        if value in self._options.given:
            return []
        earlier = self._without_extras(value)
        if earlier or value.node is None:
            return [earlier] if earlier else []
        if call := self.enclosing_call(value):
            return [*value.parents, *self._sources_of(call)]
        return [*operations.with_every_token(value.node).inputs, *self._sources_of(value.node)]

    def _numbers_of(self, step: Node | Call) -> dict[Any, PythonNumber]:
        return match_numbers(step, numbers_read_before(step, self._trace, self._options.inlined))

    def _given_numbers_of(self, step: Node | Call) -> dict[str, Value]:
        """Return the batch's numbers that the step takes. One that the view lacks is kept."""
        options, found = self._options, given_numbers_in(step, self._trace.given_numbers)
        return {
            key: v for key, v in found.items() if v in options.given or not options.omits_missing
        }

    def _sources_of(self, step: Node | Call) -> list[Value]:
        read = [each.source for each in self._numbers_of(step).values()]
        return [*read, *self._given_numbers_of(step).values()]

    def _with_numbers(self, arguments: Any, step: Node | Call) -> Any:
        """Replace each number read from the batch once, as a second match is likelier a width."""
        arguments = with_given_numbers(arguments, self._given_numbers_of(step))
        left = self._numbers_of(step)

        def replaced(part: Any) -> Any:
            if isinstance(part, slice):
                return slice(replaced(part.start), replaced(part.stop), part.step)
            taken = left.pop(part, None) if isinstance(part, int | float) else None
            if taken is None:
                return part
            return Slot(self._simplified(taken.source).number, plus=part - taken.number)

        return map_parts(replaced, arguments, is_an_argument) if left else arguments

    def _needs(self, value: Value) -> list[Value]:
        if value.node is None or value in self._options.given:
            return []
        if call := self.enclosing_call(value):
            if call.is_vmapped:
                raise SliceError
            self.calls.setdefault(call, []).append(value)
            given = [each for each in self._arguments_of(call).values() if each]
            return [*given, *map(self._simplified, self._sources_of(call))]
        if value.node.function is None:
            raise SliceError
        operands = values_in(operations.with_every_token(value.node).arguments)
        return [self._simplified(each) for each in (*operands, *self._sources_of(value.node))]

    def _arguments_of(self, call: Call) -> dict[Value, Value | None]:
        if call not in self._arguments:
            self._arguments[call] = {v: self._argument(call, n, v) for n, v in call.inputs.items()}
        return self._arguments[call]

    def _argument(self, call: Call, name: str, value: Value) -> Value | None:
        if value in self._options.given:
            return value
        if value.is_noise and name in call.optional:
            return None
        if value not in self.needed and (value.is_encoded or _has_untraced_work(value)):
            return None
        if self._options.omits_missing and not value.is_encoded and not self._can_make(value):
            if value in self.needed or value in self.read:
                self.left_out.append((call, name, value))
            return None
        return self._simplified(value)

    def _can_make(self, value: Value) -> bool:
        starts = (each for each in ancestors([value], self._contributors) if each.is_input)
        return all(each in self._options.given for each in starts)

    def _arithmetic(self, node: Node, value: Value, so_far: Step | None) -> TorchCall:
        node = operations.with_every_token(node)
        assert node.function is not None
        arguments = map_parts(lambda v: Slot(self._simplified(v).number), node.arguments, is_value)
        args, kwargs = self._with_numbers(arguments, node)
        kwargs = {name: _EVAL_MODE.get(name, each) for name, each in kwargs.items()}
        results: Any = {**(so_far.results if so_far else {}), value.number: value.key}
        return TorchCall(node.name, node.function, (args, kwargs), results)

    def _call(self, call: Call, value: Value, so_far: Step | None) -> ModuleCall:
        def slot(argument: Value) -> Slot | None:
            kept = self._arguments_of(call).get(argument)
            return Slot(kept.number) if kept else None

        results: Any = {
            **(so_far.results if so_far else {}),
            value.number: self._address(call, value),
        }
        arguments = self._with_numbers(map_parts(slot, call.arguments, is_value), call)
        return ModuleCall(call.path, call.method, arguments, results)

    def _address(self, whole: Call, value: Value) -> Address:
        """Return where the value appears while `whole` runs. A module's boundary is the surest."""
        for target in (each for each in self.targets if each.anchor is value):
            if target.call is whole or whole in target.call.enclosing():
                address = replace(target.layer.address, key=_key_in(target))
                return replace(address, turn=self._turn(target.call, whole))
        inside = [c for c in self._trace.returned_by.get(value, ()) if whole.spans(c.start)]
        if inside:
            call = inside[-1]
            return Address(*call.site, "output", call.output_key(value), self._turn(call, whole))
        node = value.node
        assert node is not None
        if node.function is None or node.scope is None or node.name == operations.SAME:
            raise SliceError
        earlier = [o for o in self._trace.nodes if node.scope.start < o.time < node.time]
        alike = {
            o.time for o in earlier if (_bare_name(o), o.line) == (_bare_name(node), node.line)
        }
        operation = _bare_name(node), node.line, len(alike)
        return Address(
            *node.scope.site, "inside", value.key, self._turn(node.scope, whole), operation
        )

    def _turn(self, call: Call, whole: Call) -> int:
        return sum(
            c.site == call.site and whole.start <= c.start < call.start for c in self._trace.calls
        )

    def _with_starts(self, steps: tuple[Step, ...], values: list[Value]) -> TracedRoute:
        inputs, weights, constants = {}, {}, {}
        for value in values:
            given = self._options.given.get(value)
            if isinstance(given, Entry):
                inputs[value.number] = given
            elif given is not None:
                constants[value.number] = given
            elif value.weight_name:
                weights[value.number] = value.weight_name
            elif value.node is None and not (value.is_input and self._options.omits_missing):
                constants[value.number] = value.contents
        targets = {each.layer.name: self._simplified(each.value).number for each in self.targets}
        shapes = {each.number: each.shape for each in values if each.from_samples}
        return TracedRoute(steps, targets, inputs, weights, constants, shapes)


def calls_to_inline(values: Collection[Value]) -> frozenset[Call]:
    """Return the calls behind the values that cannot be run again as they were.

    Such a call is either a training step under another name, which may update teachers and queues,
    or it reads the step's results from an attribute or a closure instead of from its arguments.
    """
    found = set()
    for value in values:
        for call in value.node.calls() if value.node else ():
            hidden = (
                p for p in value.parents if not call.made(p) and p not in call.inputs.values()
            )
            if call not in found and any(_is_of_this_step(each, call) for each in hidden):
                found.add(call)
    on_the_way = {call for value in values if value.node for call in value.node.calls()}
    found |= {call for call in on_the_way if _computes_the_loss(call)}
    return frozenset(call for call in found if not call.is_leaf_module)


def _is_of_this_step(value: Value, call: Call) -> bool:
    if value.is_input and any(
        not is_tensor(v.contents) for v in call.inputs.values() if v.is_input
    ):
        # The value is one of the tensors inside a torch_geometric graph.
        return False
    if value.from_samples or value.node is None or not (value.from_weights and value.has_gradient):
        return value.from_samples
    # FSDP recomputes weights for every call, from a flat parameter that is outside the model.
    return any(each.weight_name for each in ancestors([value]))


def _computes_the_loss(call: Call) -> bool:
    is_scalar = (each.ndim == 0 and each.has_gradient for each in call.outputs.values())
    return call.site[1] != "forward" and not call.path and any(is_scalar)


def _has_untraced_work(value: Value) -> bool:
    return any(each.node and each.node.function is None for each in ancestors([value]))


def _key_in(target: Target) -> str:
    return "" if target.layer.read_input else target.call.output_key(target.anchor)


def _bare_name(node: Node) -> str:
    return getattr(node.function, "__name__", "")
