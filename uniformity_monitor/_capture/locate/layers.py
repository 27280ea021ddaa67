"""Which modules to measure: those the user named, or the online projector."""

import difflib
import re
from dataclasses import dataclass

from torch import nn

from uniformity_monitor._base.errors import LayerError, UnsettledError
from uniformity_monitor._capture import roles

OWN_OUTPUT = "output"
"""In `layers=`, what the model itself returns, unless it has a module of that name."""
NO_PROJECTOR = "the encoder, as no projector was found"

_WIDE_OUTPUT = 16_384
_SYNONYMS = dict.fromkeys(("visual", "vision", "img", "pixel"), "image") | {"txt": "text"}

Modules = dict[str, nn.Module]


@dataclass(frozen=True)
class Layer:
    """A place in the model, and the name it is logged under."""

    name: str
    path: str
    item: str | None = None
    """The index or key that picks one tensor from a tuple or dict."""
    read_input: bool = False
    """Whether to measure what goes into the module instead of what comes out."""
    method: str = "forward"
    note: str = ""
    """Why it was chosen, if the user would not expect it."""
    pool: str | None = None
    """How training was seen to pool it."""
    feature_axis: int | None = None
    """Where its features were seen to lie, if not last in tokens and first in maps."""
    route: str | None = None
    """How training was seen to reach it, as Python in the model `m` and the view `x`."""
    guess: str | None = None
    """Or the text of a route from names, which was seen to match training."""

    def __str__(self) -> str:
        place = self.path if self.method == "forward" else f"{self.path}.{self.method}".lstrip(".")
        place = (place or OWN_OUTPUT) + ("" if self.item is None else f"[{self.item}]")
        return f"the input of `{place}`" if self.read_input else f"`{place}`"


class TowerName(str):
    """A name from `pair=` with no `layers=`. It is a module's path, or a word for one."""


def tower_words(name: str) -> frozenset[str]:
    """The words that tell one tower from the other."""
    own = (_SYNONYMS.get(word, word.removesuffix("s")) for word in roles.words(name))
    return frozenset(own) - roles.KNOWN - roles.TOWER - {"id", "feature", "embedding", "emb"}


def _tower_path(name: str, modules: Modules) -> str:
    """The projector that is named for the tower, or else its one outermost module."""
    wanted = tower_words(name)
    own = [p for p in modules if wanted & tower_words(p) and roles.has_parameters(modules[p])]
    # An attention block has a `query` too.
    inner = [path for path in own if roles.words(roles.parent(path)) & roles.INSIDE_A_BACKBONE]
    outer = [path for path in own if roles.parent(path) not in own and path not in inner]
    found = [path for path in outer if roles.head_likeness(path)] or outer
    if len(found) != 1:
        raise LayerError(
            f'It is not clear which module is the tower "{name}". Set layers= to a mapping from '
            "the names in pair= to dotted paths from model.named_modules().",
            found,
        )
    return found[0]


def named_layer(name: str, given: str, modules: Modules) -> Layer:
    if isinstance(given, TowerName) and given not in modules and "[" not in given:
        given = _tower_path(given, modules)
    picked = re.fullmatch(r"(.*)\[['\"]?(.+?)['\"]?\]", given)
    path, item = (picked[1], picked[2]) if picked else (given, None)
    path = roles.plain_path(path)
    if path not in modules and path != OWN_OUTPUT:
        raise LayerError(
            f'The model has no module "{path}". Set layers= to a dotted path from '
            "model.named_modules().",
            difflib.get_close_matches(path, modules, n=1),
        )
    return Layer(name, online_part(modules, path) if path in modules else "", item)


def refuse_rival_projectors(paths: list[str]) -> None:
    if len(paths) > 1:
        raise UnsettledError(
            f"More than one module could be the online projector: {', '.join(paths)}. "
            "Choose with layers=, or set pair= if they are two towers.",
            paths,
        )


def likely_layers(name: str, modules: Modules) -> list[Layer]:
    """By names alone: the online projector, or failing that whatever could be the encoder."""
    found = projector_candidates(modules)
    refuse_rival_projectors(found)
    if found:
        return [bottleneck_or_whole(name, online_part(modules, found[0]), modules)]
    trained = [p for p in roles.children(modules, "") if roles.is_trained(modules, p)]
    named = [path for path in encoder_candidates(modules) if roles.is_trained(modules, path)]
    paths = [*named, "", *trained]
    return [Layer(name, online_part(modules, path), note=NO_PROJECTOR) for path in paths]


def projector_candidates(modules: Modules) -> list[str]:
    """The modules that look most like the online projector."""
    scores = {
        path: head_score(path)
        for path in heads(modules)
        if roles.is_trained(modules, path) and not isinstance(modules[path], nn.Identity)
    }
    # A projector's own parts, such as `head.proj`, are not rivals to it, unless it only holds them.
    holders = {roles.parent(p) for p in scores if not roles.has_forward(modules[roles.parent(p)])}
    scores = {path: score for path, score in scores.items() if path not in holders}
    outer = {p: score for p, score in scores.items() if roles.parent(p) not in scores}
    best = [path for path, score in outer.items() if score == max(outer.values())]
    return list({id(modules[path]): path for path in reversed(best)}.values())[::-1]


def heads(modules: Modules) -> list[str]:
    """Every module with a name like a projector's, outside the backbone's blocks."""
    return [
        path
        for path in modules
        if roles.head_likeness(path)
        and not roles.words(roles.parent(path)) & roles.INSIDE_A_BACKBONE
        and not (roles.head_likeness(path) == 1 and re.search(r"\.\d+\.", path))
    ]


def encoder_candidates(modules: Modules) -> list[str]:
    """The modules that are named as an encoder, and are not part of one. The likeliest first."""
    named = [p for p in modules if roles.own_words(p) & roles.ENCODER and p.count(".") < 3]
    named = [path for path in named if not roles.words(path) & roles.PROMPT]
    outer = [p for p in named if not roles.words(roles.parent(p)) & roles.ENCODER]
    return sorted(
        (p for p in outer if not roles.words(p) & (roles.AFTER_PROJECTOR | roles.SUPERVISED)),
        key=lambda path: path.count("."),
    )


def head_score(path: str) -> tuple[bool, int, bool, int, int]:
    # An encoder's own `head` is a classifier, unless the model has no other.
    likeness, words = roles.head_likeness(path), roles.words(path)
    outside = likeness == 3 or not roles.words(roles.parent(path)) & roles.BACKBONE
    scope = bool(words & roles.WHOLE_SAMPLE) - bool(words & roles.PART_OF_A_SAMPLE)
    return outside, likeness, bool(words & roles.ONLINE), scope, -path.count(".")


def online_part(modules: Modules, path: str) -> str:
    """The student, if the module is nothing but a student and its teacher."""
    parts = [p for p in roles.children(modules, path) if roles.has_parameters(modules[p])]
    online = [part for part in parts if roles.own_words(part) & roles.ONLINE]
    teachers = [part for part in parts if roles.own_words(part) & roles.TEACHER]
    return online[0] if path and len(parts) == 2 and len(online) == len(teachers) == 1 else path


def bottleneck_or_whole(name: str, head: str, modules: Modules) -> Layer:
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
