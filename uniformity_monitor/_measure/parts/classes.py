"""Each large class's recall, which falls when it merges with another."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from uniformity_monitor._core.parts import Recall
from uniformity_monitor._measure.parts.members import Members

_FEWEST_ROWS, _MOST_CLASSES = 32, 64


def recalls(host: Mapping[str, Tensor], members: Members) -> tuple[Recall, ...]:
    if members.labels is None or "right" not in host:
        return ()
    usable = members.order
    labels, places, sizes = np.unique(
        members.labels[usable], return_inverse=True, return_counts=True
    )
    right = np.bincount(places, host["right"].numpy()[usable], len(labels))
    largest = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    return tuple(
        Recall(int(labels[i]), int(sizes[i]), float(right[i] / sizes[i]))
        for i in largest
        if sizes[i] >= _FEWEST_ROWS and len(labels) > 1
    )
