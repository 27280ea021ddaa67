"""What fed what in a training step, written as Python in the model `m` and the view `x`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from torch import Tensor

from uniformity_monitor._capture.containers import is_graph, named_tensors, root_of
from uniformity_monitor._capture.routes import evaluate
from uniformity_monitor._capture.step.likeness import distance
from uniformity_monitor._capture.step.observer import module_source
from uniformity_monitor._capture.step.trace import Argument, Call, Probe, Trace, main_name
from uniformity_monitor._capture.views import MASK_KEY, is_mask

_MASK = f"x[{MASK_KEY!r}]"
# Of those that fit equally, the first is taken. So masks count even if these rows had no padding.
_POOLINGS = (
    "…",
    "….flatten(1)",
    "…[:, 0]",
    f"((… * {_MASK}[..., None]).sum(1) / {_MASK}.sum(1, keepdim=True))",
    f"…[range(len({_MASK})), {_MASK}.cumsum(1).argmax(1)]",
    f"….masked_fill({_MASK}[..., None] == 0, -torch.inf).amax(1)",
    *("….mean(1)", "…[:, 1:].mean(1)", "…[:, -1]", "….amax(1)", "….sum(1)", "…[:, 1:]"),
    *("….flatten(2).mean(2)", "….flatten(2).amax(2)", "….flatten(1, -2).mean(1)"),
    *("….flatten(2).transpose(1, 2)", "….permute(0, 2, 3, 1)", "….flatten(0, 1)"),
    *(f"torch_geometric.nn.global_{how}_pool(…, x.batch)" for how in ("mean", "add", "max")),
)
_ACTIVATIONS = (
    *("…", "torch.nn.functional.normalize(…, dim=-1)", "….relu()", "….tanh()"),
    "torch.nn.functional.gelu(…)",
)
_ENTRIES = (
    *("…", "….flatten(1)", "….unsqueeze(1)", "….squeeze(1)", "….transpose(1, 2)"),
    *("….permute(0, 3, 1, 2)", "…[:, 0]"),
)
_MOST_SOURCES = 3
_MOST_ROUTES = 4


class Wiring:
    """Reads a trace with the view that was behind its first rows."""

    def __init__(self, trace: Trace, anchor: Call, view: Any, *, towers: bool = False) -> None:
        """`anchor` is the call that is to be reached. With `towers`, the view feeds others too."""
        self._towers = towers
        self.trace, self.anchor, self.view = trace, anchor, view
        self._parts = named_tensors(view, "x", depth=1 + towers)
        self._sources: dict[Call, list[tuple[Call, str]]] = {}

    def routes(self) -> list[str]:
        """Ways to reach the anchor: by its own chain, and then by the calls that enclosed it."""
        levels = [self.anchor, *self.anchor.ancestors()]
        found = (text for call in levels for text in islice(self._written(call), _MOST_ROUTES))
        return list(dict.fromkeys(found))

    def is_entry(self, call: Call) -> bool:
        """Whether the call was given the input, and not what a network had made of it."""
        probe = call.main_input
        fed = any(self.trace.has_weights(source) for source, _ in self.sources(call))
        return probe is not None and not probe.computed and not fed

    def first_of_chain(self) -> Call:
        """The earliest call that is known to lead to the anchor."""
        call = self.anchor
        while fed := [c for c, _ in self.sources(call) if self.trace.has_weights(c)]:
            call = fed[0]
        return call

    def is_shadow(self, call: Call) -> bool:
        """Whether it only equals the call that counts, as a teacher does before its first step."""
        output = call.main_output
        if call.trains == self.anchor.trains or output is None or output.rows is None:
            return False
        return any(
            other.trains != call.trains
            and other not in (*call.ancestors(), *call.descendants())
            and self.trace.has_weights(other)
            and other.main_output is not None
            and distance(output.rows, other.main_output.rows) <= 1
            for other in self.trace.calls
            if other.detailed
        )

    def sources(self, call: Call) -> list[tuple[Call, str]]:
        """The earlier calls whose output became this one's input, and what was done between."""
        if call not in self._sources:
            wanted = call.main_input
            found = [
                (earlier, glue)
                for earlier in self.trace.calls
                if earlier.detailed and earlier.end < call.start and wanted is not None
                if (glue := self._glue(earlier, wanted)) and not self.is_shadow(earlier)
            ]
            # Whole modules before their parts, and before the model's methods, which may do more.
            found.sort(key=lambda pair: (not pair[0].path, -pair[0].end))
            self._sources[call] = found[:_MOST_SOURCES]
        return self._sources[call]

    def _glue(self, earlier: Call, wanted: Probe) -> str:
        fits = []
        for item, probe in earlier.outputs.items():
            usable = probe.rows is not None and probe.dtype.is_floating_point
            for pooling in _POOLINGS if usable and wanted.rows is not None else ():
                pooled = self._tried(pooling, probe.rows)
                if pooled is None or pooled.shape[1:] != wanted.shape[1:]:
                    continue
                for activation in _ACTIVATIONS:
                    error = distance(self._tried(activation, pooled), wanted.rows)
                    fits.append((error, activation.replace("…", pooling.replace("…", "…" + item))))
        least = min((error for error, _ in fits), default=2.0)
        return next((text for error, text in fits if error <= min(2 * least + 0.02, 1)), "")

    def _tried(self, template: str, rows: Any) -> Any:
        if _MASK in template:
            if _MASK not in self._parts:
                return None
            rows = rows[: len(self._parts[_MASK])]
        elif "x.batch" in template and is_graph(self.view):
            rows = rows[: self.view.num_nodes]
        with suppress(Exception):
            return evaluate(template.replace("…", "h"), h=rows, x=self.view)
        return None

    def _written(self, call: Call) -> Iterator[str]:
        if not call.detailed or call.main_input is None or _computes_the_loss(call):
            return
        if self.is_entry(call):
            yield from (t for entry in self._entries(call) if (t := self._spelled(call, entry)))
        for earlier, glue in self.sources(call):
            for feed in islice(self._written(earlier), _MOST_ROUTES):
                if text := self._spelled(call, glue.replace("…", feed)):
                    yield text

    def _entries(self, call: Call) -> Iterator[str]:
        """Ways to make the call's main argument from the view."""
        wanted, name = call.main_input, call.main_name or ""
        if not name.isidentifier():
            # The argument is a container, as the view is.
            yield from [] if isinstance(self.view, Tensor) else [self._holder(name, wanted)]
        elif wanted and (part := self._part(name, wanted) or self._likeliest(wanted)):
            tensor = self._parts[part]
            cast = ".float()" * (wanted.dtype.is_floating_point and not tensor.is_floating_point())
            shapes = {t: h for t in _ENTRIES if (h := self._tried(t, tensor)) is not None}
            same = [t for t, h in shapes.items() if h.shape[1:] == wanted.shape[1:]]
            as_deep = ["…"] if tensor.ndim == len(wanted.shape) else []
            yield from (template.replace("…", part) + cast for template in (same or as_deep)[:1])

    def _holder(self, name: str, wanted: Probe | None) -> str:
        """The view, or the part of it, that holds the tensor which the call knows by `name`."""
        inner = name.removeprefix(root_of(name))
        for part, tensor in self._parts.items() if self._towers and wanted else ():
            if wanted and part.endswith(inner) and distance(tensor, wanted.rows) <= 1:
                return part.removesuffix(inner)
        return "x"

    def _likeliest(self, wanted: Probe) -> str | None:
        """The entry that became an argument whose values are not the view's."""
        if not self._towers:
            return main_name(list(self._parts))
        form = wanted.dtype, wanted.shape[1:]
        alike = [part for part, t in self._parts.items() if (t.dtype, t.shape[1:]) == form]
        return alike[0] if len(alike) == 1 else None

    def _spelled(self, call: Call, main: str) -> str:
        """The call with `main` for its samples, or nothing if an argument cannot be supplied."""
        texts, by_keyword = [], False
        for argument in call.arguments:
            is_main = root_of(call.main_name or "") == argument.name
            value = main if is_main else self._value(call, argument)
            if value is None and not argument.optional:
                return ""
            by_keyword = by_keyword or argument.by_keyword or value is None
            texts += [] if value is None else [f"{argument.name}={value}" if by_keyword else value]
        method = "" if call.method == "forward" else f".{call.method}"
        return f"{module_source(call.path)}{method}({', '.join(texts)})"

    def _value(self, call: Call, argument: Argument) -> str | None:
        probe = call.inputs.get(argument.name)
        if probe is None or "label" in argument.name:
            return argument.constant
        if part := self._part(argument.name, probe):
            return part
        mask = self._parts.get(_MASK)
        return (
            f"{_MASK} == 0" if mask is not None and distance(mask == 0, probe.rows) <= 1 else None
        )

    def _part(self, name: str, probe: Probe) -> str | None:
        """The entry of the view that an argument was, by its name or else by its values."""
        for part in (f"x[{name!r}]", f"x.{name}"):
            if part in self._parts and self._parts[part].ndim == len(probe.shape):
                return part
        for part, tensor in self._parts.items():
            if distance(tensor, probe.rows) <= 1:
                return part + ".bool()" * (is_mask(tensor) and str(probe.dtype) == "torch.bool")
        return None


def _computes_the_loss(call: Call) -> bool:
    """Whether it is a training step by another name, which may move teachers and queues."""
    scalar = any(not probe.shape and probe.computed for probe in call.outputs.values())
    return scalar and (not call.path or call.method != "forward")
