"""Masks that come with the batch, and losses that see only some of the tokens."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.locate.steps import TOKENS, Net, contrast, fitted, mlp, watched
from tests.locate.test_masks import TOKENS_2, Encoder, by_slices, by_torch
from tests.naive import assert_matches_one_view
from uniformity_monitor._locate.model_similarity import stated_similarity

MASKS = torch.rand(TOKENS.shape[:2], generator=torch.Generator().manual_seed(0)) < 0.5


class Overwriting(Encoder):
    def forward(self, x, mask=None):
        h = self.embed(x)
        if mask is not None:
            h[mask] = self.mask_token.to(h.dtype)
        return h + self.block(h + h.mean(1, keepdim=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_verified(result, z):
    monitor, reports = result
    assert monitor.verified["projector"] is True
    assert_matches_one_view(reports["projector"].metrics, z.detach())


@pytest.mark.parametrize("train", [watched, fitted])
@pytest.mark.parametrize("kind", [Encoder, Overwriting])
def test_a_loaders_mask_that_puts_in_a_learnt_token_is_left_out(kind, train):
    m = Net(encoder=kind(), decoder=nn.Linear(12, 4))
    result = train(m, (TOKENS, MASKS), lambda x, mask: F.l1_loss(m.decoder(m.encoder(x, mask)), x))
    assert_verified(result, m.encoder(TOKENS).mean(1))


def test_a_padding_mask_that_puts_in_a_learnt_token_is_kept():
    class Padded(Encoder):
        def forward(self, x, padding_mask=None):
            return super().forward(x, padding_mask)

    m = Net(encoder=Padded(), decoder=nn.Linear(12, 4))
    result = fitted(m, (TOKENS, MASKS), lambda x, mask: F.l1_loss(m.decoder(m.encoder(x, mask)), x))
    assert_verified(result, m.encoder(TOKENS, MASKS).mean(1))


@pytest.mark.parametrize("draw", [by_torch, by_slices, None])
def test_a_head_that_sees_only_masked_tokens_is_given_them_all(draw):
    m = Net(student=Encoder(), head=nn.Sequential(mlp(12, 6), nn.BatchNorm1d(6)))
    m.teacher = copy.deepcopy(nn.Sequential(m.student, m.head[0])).requires_grad_(False)

    def loss(x, mask):
        mask = draw(x) if draw else mask
        return contrast(m.head(m.student(x, mask)[mask]), m.teacher(x)[mask])

    result = fitted(m, (TOKENS, MASKS), loss)
    assert_verified(result, m.head(m.student(TOKENS).flatten(0, 1)).view(-1, 4, 6).mean(1))


def test_columns_of_tokens_that_are_stacked_and_taken_apart_again():
    m = Net(f=mlp(4, 6))

    def loss(queries, *columns):
        z, stacked = m.f(queries), torch.stack([m.f(each) for each in columns], 1)
        scores = [torch.einsum("ash,bth->abst", z, stacked[:, i]).amax(3).sum(2) for i in (0, 1)]
        return F.cross_entropy(torch.cat(scores, 1), torch.arange(len(z)))

    assert_verified(fitted(m, (TOKENS, TOKENS_2, -TOKENS_2), loss), m.f(TOKENS).mean(1))


def test_a_models_maxsim_that_takes_only_padded_texts():
    class Scoring(nn.Module):
        similarity_fn_name = "MaxSim"

        def similarity(self, queries, documents):
            return torch.einsum("ash,bth->abst", queries, documents).amax(3).sum(2)

    queries, documents = [TOKENS[0, :1], TOKENS[1]], [-TOKENS[0, :1], TOKENS[2, :3]]
    expected = [[(q @ d.T).amax(1).sum() for d in documents] for q in queries]
    scores = stated_similarity({"": Scoring()}, "").score(queries, documents)
    torch.testing.assert_close(scores, torch.tensor(expected))
