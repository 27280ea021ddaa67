"""Which modules to measure: those the user named, or the online projector."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from uniformity_monitor._base.errors import SetupError
from uniformity_monitor._capture import roles

_WIDE_OUTPUT = 16_384
_LISTED = 30


@dataclass(frozen=True)
class Layer:
    """A place in the model, and the name it is logged under."""

    name: str
    path: str
    item: str | None = None
    """The index or key that picks one tensor from a tuple or dict."""
    read_input: bool = False
    """Whether to measure what goes into the module instead of what comes out."""

    def __str__(self) -> str:
        place = self.path if self.item is None else f"{self.path}[{self.item}]"
        return f"the input of `{place}`" if self.read_input else f"`{place}`"


def resolve_layers(model: nn.Module, paths: Mapping[str, str | None]) -> list[Layer]:
    """A Layer for each name. A path of None stands for the online projector."""
    modules = roles.named_modules(model)
    return [
        _useful_part(name, find_projector(modules), modules)
        if path is None
        else _named_layer(name, path, modules)
        for name, path in paths.items()
    ]


def find_projector(modules: dict[str, nn.Module]) -> str:
    found = projector_candidates(modules)
    if len(found) > 1:
        raise SetupError(
            f"More than one module could be the online projector: {', '.join(found)}. "
            f'Choose with layers="{found[0]}", or give several in a list.'
        )
    if not found:
        raise SetupError(
            "No trainable module is named like a projector. Set layers= to the path of the "
            f"module whose output you want measured. {list_candidates(modules)}"
        )
    return found[0]


def projector_candidates(modules: dict[str, nn.Module]) -> list[str]:
    """The modules that look most like the online projector."""
    all_frozen = roles.is_frozen(modules[""])
    scores = {
        path: _score(path)
        for path, module in modules.items()
        if roles.head_likeness(path)
        and not roles.words(path) & roles.TEACHER
        and not roles.words(roles.parent(path)) & roles.INSIDE_A_BACKBONE
        and (all_frozen or not roles.is_frozen(module))
        and not isinstance(module, nn.Identity)
    }
    # A projector's own parts, such as `head.proj`, are not rivals to it.
    outer = {p: score for p, score in scores.items() if roles.parent(p) not in scores}
    best = [path for path, score in outer.items() if score == max(outer.values())]
    return list({id(modules[path]): path for path in reversed(best)}.values())[::-1]


def list_candidates(modules: dict[str, nn.Module]) -> str:
    """A sentence that lists module paths, the shallowest first."""
    paths = sorted(filter(None, modules), key=lambda path: path.count("."))
    more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
    return f"Candidates: {', '.join(paths[:_LISTED]) or 'none'}{more}."


def _score(path: str) -> tuple[bool, int, bool, int]:
    # An encoder's own `head` is a classifier, unless the model has no other.
    likeness = roles.head_likeness(path)
    outside = likeness == 3 or not roles.words(roles.parent(path)) & roles.BACKBONE
    return outside, likeness, bool(roles.words(path) & roles.ONLINE), -path.count(".")


def _named_layer(name: str, given: str, modules: dict[str, nn.Module]) -> Layer:
    picked = re.fullmatch(r"(.*)\[['\"]?(.+?)['\"]?\]", given)
    path, item = (picked[1], picked[2]) if picked else (given, None)
    path = roles.plain_path(path)
    if path not in modules:
        close = difflib.get_close_matches(path, modules, n=1)
        hint = f' Did you mean "{close[0]}"?' if close else ""
        raise SetupError(
            f'The model has no module "{path}".{hint} Set layers= to a dotted path from '
            f"model.named_modules(). {list_candidates(modules)}"
        )
    return Layer(name, path, item)


def _useful_part(name: str, head: str, modules: dict[str, nn.Module]) -> Layer:
    """The head, or its bottleneck if it ends in DINO's layer of prototype logits."""
    linears = [
        (path, module)
        for path, module in modules.items()
        if path.startswith(f"{head}.") and isinstance(module, nn.Linear)
    ]
    if len(linears) > 1:
        path, last = linears[-1]
        named_so = path.endswith(".last_layer") and last.out_features > last.in_features
        if named_so or last.out_features >= max(_WIDE_OUTPUT, 8 * last.in_features):
            return Layer(name, path, read_input=True)
    return Layer(name, head)
