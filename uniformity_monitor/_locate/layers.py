"""A place in the model to measure: one that the user named, or one that names suggest."""

import difflib
import re
from dataclasses import dataclass

from torch import nn

from uniformity_monitor._core.errors import LayerError, UnsettledError
from uniformity_monitor._embed.arrangement import Arrangement
from uniformity_monitor._embed.grabs import Address
from uniformity_monitor._torch import roles

OWN_OUTPUT = "output"
"""In `layers=`, what the model itself returns, unless it has a module of that name."""
NO_PROJECTOR_FOUND = "no projector was found"
_ENCODER = f"a guess at the encoder, as {NO_PROJECTOR_FOUND}"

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
    is_picked: bool = False
    """Whether its route gives that one tensor, and not all that the module returns."""
    read_input: bool = False
    """Whether to measure what goes into the module instead of what comes out."""
    method: str = "forward"
    note: str = ""
    """Why it was chosen."""
    is_derived: bool = False
    """Whether training goes on from there, by arithmetic of its own, to what is measured."""
    pool: str | None = None
    """How to make rows of it, if not by the mean."""
    feature_axis: int | None = None
    """Where its features were seen to lie, if not last in tokens and first in maps."""
    arrangement: Arrangement | None = None
    """Where its samples were seen to lie, if not one to a row."""
    pooled_from: "Layer | None" = None
    """The tokens, maps or nodes that the model pools into it, with no weights in between."""

    @property
    def address(self) -> Address:
        return Address(self.path, self.method, "input" if self.read_input else "output")

    @property
    def is_own_output(self) -> bool:
        return not (self.path or self.read_input or self.is_derived) and self.method == "forward"

    def __str__(self) -> str:
        place = self.path if self.method == "forward" else f"{self.path}.{self.method}".lstrip(".")
        place = (place or OWN_OUTPUT) + ("" if self.item is None else f"[{self.item}]")
        place = f"the input of `{place}`" if self.read_input else f"`{place}`"
        return f"what training makes of {place}" if self.is_derived else place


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
        raise UnsettledError(
            f'It is not clear which module is the tower "{name}". Set layers= to a mapping from '
            "the names in pair= to dotted paths from model.named_modules().",
            found,
        )
    return found[0]


def joint_name(pair: tuple[str, str] | None) -> str | None:
    return pair and "_".join(pair)


def is_a_word(given: str | None, modules: Modules) -> bool:
    """Whether it only describes a tower, and is no module's path."""
    return isinstance(given, TowerName) and given not in modules and "[" not in given


def named_layer(name: str, given: str, modules: Modules) -> Layer:
    if is_a_word(given, modules):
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
    return [Layer(name, online_part(modules, path), note=_ENCODER) for path in paths]


def projector_candidates(modules: Modules) -> list[str]:
    """The modules that look most like the online projector."""
    scores = {
        path: head_score(path)
        for path in filter(is_a_head, modules)
        if roles.is_trained(modules, path) and not isinstance(modules[path], nn.Identity)
    }
    # A projector's own parts, such as `head.proj`, are not rivals to it, unless it only holds them.
    holders = {roles.parent(p) for p in scores if not roles.has_forward(modules[roles.parent(p)])}
    scores = {path: score for path, score in scores.items() if path not in holders}
    outer = {p: score for p, score in scores.items() if roles.parent(p) not in scores}
    best = [path for path, score in outer.items() if score == max(outer.values())]
    return list({id(modules[path]): path for path in reversed(best)}.values())[::-1]


def is_a_head(path: str) -> bool:
    """Whether it has a name like a projector's, and lies outside the backbone's blocks."""
    likeness = roles.head_likeness(path)
    in_a_backbone = roles.words(roles.parent(path)) & roles.INSIDE_A_BACKBONE
    in_a_block = likeness == 1 and re.search(r"\.\d+\.", path)
    return bool(likeness) and not in_a_backbone and not in_a_block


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
