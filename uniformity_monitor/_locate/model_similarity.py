"""Read the similarity function that a model declares, as those of sentence-transformers do."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from uniformity_monitor._core.errors import is_out_of_memory
from uniformity_monitor._measure.similarity import COSINE, NAMED, ByTokens, Scorer, Similarity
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
    return ByTokens(partial(_max_sim, score)) if "maxsim" in str(name).lower() else score


def _max_sim(score: Scorer, queries: list[Tensor], documents: list[Tensor]) -> Any:
    """Score texts of any length, with padding that changes no score if the function needs it."""
    try:
        return score(queries, documents)
    except (RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
    padded = pad_sequence(documents, batch_first=True)
    repeated = torch.where(padded.any(2, keepdim=True), padded, padded[:, :1])
    return score(pad_sequence(queries, batch_first=True), repeated)
