"""Encode labels of any kind as integers that are the same in every batch and on every rank."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from uniformity_monitor.functional._rows import where_float64_works


def as_labels(labels: Any, rows: int, kind: str = "label") -> Tensor:
    """Return one int64 for each row, equal where the labels are. Errors call a label `kind`."""
    if not isinstance(labels, Tensor):
        values = labels.tolist() if hasattr(labels, "tolist") else labels
        if not isinstance(values, list | tuple | range):
            raise TypeError(f"`{kind}s` must hold one {kind} a row, got {type(labels).__name__}.")
        labels = torch.tensor([_number(value, kind) for value in values], dtype=torch.int64)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"`{kind}s` must hold one {kind} for each of {rows} rows, got shape "
            f"{tuple(labels.shape)}. For one-hot {kind}s, give their argmax."
        )
    flat: Tensor = labels.flatten()
    if not flat.is_floating_point():
        return flat.long()
    exact = where_float64_works(flat.detach()).double()
    return torch.where(exact == exact.round(), exact.long(), exact.view(torch.int64))


def as_groups(groups: Any, rows: int) -> tuple[Tensor, dict[int, str]]:
    """Return the groups encoded as by `as_labels`, and the names of those that are not integers."""
    codes = as_labels(groups, rows, "group")
    if isinstance(groups, Tensor) and not groups.is_floating_point():
        return codes, {}
    values = groups.flatten().tolist() if hasattr(groups, "flatten") else groups
    named = zip(codes.tolist(), values, strict=True)
    return codes, {code: str(value) for code, value in named if not isinstance(value, int | Tensor)}


def is_one_partition(first: Any, second: Any) -> bool:
    """Return whether two vectors of labels group the rows in the same way."""
    a, b = first.tolist(), second.tolist()
    return len(set(a)) == len(set(b)) == len(set(zip(a, b, strict=True)))


def _number(value: Any, kind: str) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        if len(value) != 1:
            raise ValueError(
                f"`{kind}s` must hold one {kind} a row. For one-hot {kind}s, give their argmax."
            )
        return _number(value[0], kind)
    if isinstance(value, int | float) and abs(value) < 2**63 and value == int(value):
        return int(value)
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big")
