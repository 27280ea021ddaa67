"""The similarity that a model says it is searched by, as those of sentence-transformers do."""

import copy
from collections.abc import Mapping

from torch import nn

from uniformity_monitor._measure.similarity import COSINE, NAMED, ByTokens, Similarity
from uniformity_monitor._torch import roles

_STATED = "similarity_fn_name"


def stated_similarity(modules: Mapping[str, nn.Module], path: str) -> Similarity:
    """That of the layer at `path` or of the nearest module that holds it, and otherwise cosine."""
    owners = map(modules.get, [*reversed(roles.ancestor_paths(path)), ""])
    owner = next((each for each in owners if each is not None and _STATED in dir(each)), None)
    # A shallow copy, since reading the name sets it where it was left to the default.
    twin = copy.copy(owner)
    name, score = getattr(twin, _STATED, None), getattr(twin, "similarity", None)
    name = getattr(name, "value", name)
    if name in NAMED:
        return str(name)
    if name is None or not callable(score):
        return COSINE
    return ByTokens(score) if "maxsim" in str(name) else score
