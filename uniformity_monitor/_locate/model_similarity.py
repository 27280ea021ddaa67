"""Read the similarity function that a model declares, as those of sentence-transformers do."""

import copy
from collections.abc import Mapping

from torch import nn

from uniformity_monitor._measure.similarity import COSINE, NAMED, ByTokens, Similarity
from uniformity_monitor._torch import roles

_STATED = "similarity_fn_name"


def stated_similarity(modules: Mapping[str, nn.Module], path: str) -> Similarity:
    """Return the similarity that the layer or its nearest ancestor declares, or else cosine."""
    owners = map(modules.get, [*reversed(roles.ancestor_paths(path)), ""])
    owner = next((each for each in owners if each is not None and _STATED in dir(each)), None)
    # Use a shallow copy, since reading the name sets it if it was left at the default.
    copied = copy.copy(owner)
    name, score = getattr(copied, _STATED, None), getattr(copied, "similarity", None)
    name = getattr(name, "value", name)
    if name in NAMED:
        return str(name)
    if name is None or not callable(score):
        return COSINE
    return ByTokens(score) if "maxsim" in str(name) else score
