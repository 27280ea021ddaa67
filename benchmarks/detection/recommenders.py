"""Dot-product recommenders on synthetic clicks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.detection.run import Run
from benchmarks.detection.task import HELD_OUT_ROWS, Task, batches

_USERS, _ITEMS, _TASTES, _CLICKS_A_USER = 600, 500, 8, 40
_BATCH_SIZE, _SCORED_CLICKS = 256, 2048


class Recommender(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(_USERS, dim), nn.Embedding(_ITEMS, dim)
        for table in (self.user, self.item):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
        return self.user(user), self.item(item)


def task(run: Run) -> Task:
    clicks, model = _clicks(run), Recommender(run.dim)
    held = HELD_OUT_ROWS + _SCORED_CLICKS
    watched, unseen, training = clicks[:HELD_OUT_ROWS], clicks[HELD_OUT_ROWS:held], clicks[held:]

    def loss(step: int) -> Tensor:
        user, item = training[torch.randint(len(training), (_BATCH_SIZE,))].T.contiguous()
        fault = run.fault_at(step)
        users, items = model(user=user, item=item.roll(1) if fault == "mispaired" else item)
        if fault == "no_negatives":
            return -F.logsigmoid((users * items).sum(1)).mean()
        if run.method == "in_batch_softmax":
            return F.cross_entropy(users @ items.T, torch.arange(_BATCH_SIZE))
        negatives = model.item(torch.randint(_ITEMS, (_BATCH_SIZE,)))
        return -F.logsigmoid((users * items).sum(1) - (users * negatives).sum(1)).mean()

    def score() -> float:
        """The AUC of a user's click against other users' clicks, which popularity cannot raise."""
        users, items = (rows.double() for rows in model(*unseen.T))
        scores = users @ items.T
        return 0.5 + float((scores.diagonal()[:, None] - scores).nan_to_num().sign().mean()) / 2

    held_out = [{"user": user, "item": item} for user, item in batches(*watched.T.contiguous())]
    options = {"pair": ("user", "item")}
    return Task(model, held_out, loss, score, {"adam": 1e-2, "sgd": 3.0}, options)


def _clicks(run: Run) -> Tensor:
    """Return shuffled rows of a user and an item, drawn by taste and by popularity."""
    taste = 0.8 * torch.randn(_USERS, _TASTES) @ torch.randn(_TASTES, _ITEMS)
    popularity = -(2.0 if run.skewed else 0.5) * torch.arange(1, _ITEMS + 1).log()
    items = torch.multinomial((taste + popularity).softmax(1), _CLICKS_A_USER).flatten()
    users = torch.arange(_USERS).repeat_interleave(_CLICKS_A_USER)
    return torch.stack([users, items], 1)[torch.randperm(len(items))]
