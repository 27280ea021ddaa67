"""Find the layer that the user named, or guess it from the names of the modules."""

import difflib
import re
from contextlib import suppress

from torch import nn

from uniformity_monitor._core.errors import LayerError, NeedsTraceError, SetupError
from uniformity_monitor._embed.layer import OWN_OUTPUT, Layer, Modules
from uniformity_monitor._embed.traced import TracedStep
from uniformity_monitor._torch import roles

NO_PROJECTOR_FOUND = "no projector was found"
FEEDS_THE_PROJECTOR = "which feeds the projector"
_ENCODER = f"a guess at the encoder, as {NO_PROJECTOR_FOUND}"

_WIDE_OUTPUT = 16_384
_SYNONYMS = dict.fromkeys(("visual", "vision", "img", "pixel"), "image") | {"txt": "text"}


class TowerName(str):
    """A name from `pair=` with no `layers=`: a module's path, or a word that describes one."""


def tower_words(name: str) -> frozenset[str]:
    """Return the words of a name that can tell one tower from the other."""
    own = (_SYNONYMS.get(word, word.removesuffix("s")) for word in roles.words(name))
    return frozenset(own) - roles.KNOWN - roles.TOWER - {"id", "feature", "embedding", "emb"}


def _tower_path(name: str, modules: Modules) -> str:
    """Return the projector that is named after the tower, or else its one outermost module."""
    wanted = tower_words(name)
    own = [p for p in modules if wanted & tower_words(p) and roles.has_parameters(modules[p])]
    # An attention block has a `query` too.
    inner = [path for path in own if roles.words(roles.parent(path)) & roles.INSIDE_A_BACKBONE]
    outer = [path for path in own if roles.parent(path) not in own and path not in inner]
    found = [path for path in outer if roles.head_name_score(path)] or outer
    if len(found) != 1:
        raise NeedsTraceError(
            f'It is not clear which module is the tower "{name}". Set layers= to a mapping from '
            "the names in pair= to dotted paths from model.named_modules().",
            found,
        )
    return found[0]


def is_tower_word(given: str | None, modules: Modules) -> bool:
    """Return whether the name only describes a tower, and is not a module's path."""
    return isinstance(given, TowerName) and given not in modules and "[" not in given


def named_layer(name: str, given: str, modules: Modules) -> Layer:
    if is_tower_word(given, modules):
        given = _tower_path(given, modules)
    picked = re.fullmatch(r"(.*)\[['\"]?(.+?)['\"]?\]", given)
    path, item = (picked[1], picked[2]) if picked else (given, None)
    path = roles.unwrapped_path(path)
    if path not in modules and path != OWN_OUTPUT:
        raise LayerError(
            f'The model has no module "{path}". Set layers= to a dotted path from '
            "model.named_modules().",
            difflib.get_close_matches(path, modules, n=1),
        )
    return Layer(name, online_part(modules, path) if path in modules else "", item)


def likely_layers(name: str, modules: Modules) -> list[Layer]:
    """Guess from names: return the online projector, or else every possible encoder."""
    found = projector_candidates(modules)
    if len(found) > 1:
        raise NeedsTraceError(
            f"More than one module could be the online projector: {', '.join(found)}. "
            "Choose with layers=, or set pair= if they are two towers.",
            found,
        )
    if found:
        return [bottleneck_or_whole(name, online_part(modules, found[0]), modules)]
    trained = [p for p in roles.children(modules, "") if roles.is_trained(modules, p)]
    named = [path for path in encoder_candidates(modules) if roles.is_trained(modules, path)]
    paths = [*named, "", *trained]
    return [Layer(name, online_part(modules, path), note=_ENCODER) for path in paths]


def projector_candidates(modules: Modules) -> list[str]:
    """Return the modules that look most like the online projector."""
    scores = {
        path: head_score(path)
        for path in filter(is_a_head, modules)
        if roles.is_trained(modules, path) and not isinstance(modules[path], nn.Identity)
    }
    # A projector's submodules, such as `head.proj`, are candidates only if it is a mere container.
    holders = {roles.parent(p) for p in scores if not roles.has_forward(modules[roles.parent(p)])}
    scores = {path: score for path, score in scores.items() if path not in holders}
    outer = {p: score for p, score in scores.items() if roles.parent(p) not in scores}
    best = [path for path, score in outer.items() if score == max(outer.values())]
    return list({id(modules[path]): path for path in reversed(best)}.values())[::-1]


def is_a_head(path: str) -> bool:
    """Return whether the module is named like a projector and is outside a backbone's blocks."""
    likeness = roles.head_name_score(path)
    in_a_backbone = roles.words(roles.parent(path)) & roles.INSIDE_A_BACKBONE
    in_a_block = likeness == 1 and re.search(r"\.\d+\.", path)
    return bool(likeness) and not in_a_backbone and not in_a_block


def encoder_candidates(modules: Modules) -> list[str]:
    """Return the outermost modules that are named like an encoder, the likeliest first."""
    named = [p for p in modules if roles.own_words(p) & roles.ENCODER and p.count(".") < 3]
    named = [path for path in named if not roles.words(path) & roles.PROMPT]
    outer = [p for p in named if not roles.words(roles.parent(p)) & roles.ENCODER]
    return sorted(
        (p for p in outer if not roles.words(p) & (roles.AFTER_PROJECTOR | roles.SUPERVISED)),
        key=lambda path: path.count("."),
    )


def head_score(path: str) -> tuple[bool, int, bool, int, int]:
    # An encoder's own `head` is a classifier, unless the model has no other.
    likeness, words = roles.head_name_score(path), roles.words(path)
    outside = likeness == 3 or not roles.words(roles.parent(path)) & roles.BACKBONE
    scope = bool(words & roles.WHOLE_SAMPLE) - bool(words & roles.PART_OF_A_SAMPLE)
    return outside, likeness, bool(words & roles.ONLINE), scope, -path.count(".")


def online_part(modules: Modules, path: str) -> str:
    """Return the student's path if the module is only a student and a teacher, or else `path`."""
    parts = [p for p in roles.children(modules, path) if roles.has_parameters(modules[p])]
    online = [part for part in parts if roles.own_words(part) & roles.ONLINE]
    teachers = [part for part in parts if roles.own_words(part) & roles.TEACHER]
    return online[0] if path and len(parts) == 2 and len(online) == len(teachers) == 1 else path


def bottleneck_or_whole(name: str, head: str, modules: Modules) -> Layer:
    """Return the head, or its bottleneck if it ends in DINO's layer of prototype logits."""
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


def candidates(name: str, path: str | None, modules: Modules, traced: TracedStep) -> list[Layer]:
    """Return the layer that the traced step showed, or else those that names suggest."""
    located = traced.located.get(name)
    if located is None or located.layer.path not in modules:
        return likely_layers(name, modules) if path is None else [named_layer(name, path, modules)]
    if path is None and located.verified is None:
        with suppress(SetupError):
            return [located.layer, *likely_layers(name, modules)]
    return [located.layer]
