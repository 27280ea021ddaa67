"""A check pairs the columns that training pairs, and no others."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.console import printed
from tests.locate.loops import (
    alignment,
    in_a_plain_loop,
    in_a_transformers_trainer,
    in_lightning,
    reciprocal_rank,
)
from tests.locate.steps import Net, contrast, mlp
from tests.models import rows
from uniformity_monitor import UniformityMonitor, analyze
from uniformity_monitor._core.peers import Peers
from uniformity_monitor._data.batch import Reader
from uniformity_monitor._data.columns import find_scores
from uniformity_monitor._data.layout import ViewPath
from uniformity_monitor._embed.embedder import Embedder, RoutedLayer
from uniformity_monitor._embed.layer import Layer
from uniformity_monitor._embed.passes import run_pass
from uniformity_monitor._embed.route import FunctionRoute
from uniformity_monitor._embed.runner import Runner
from uniformity_monitor._measure.analysis import summarise
from uniformity_monitor._measure.similarity import COSINE
from uniformity_monitor._measure.towers import with_joint
from uniformity_monitor._torch.runtime import Runtime

A = rows(56, seed=1)
P, N, M = A + 0.8 * rows(56, seed=2), rows(56, seed=3), rows(56, seed=4)
Y = (rows(56, seed=5)[:, 0] > 0).long()
TRAINING, HELD_OUT = slice(12), (slice(12, 36), slice(36, None))
LOOPS = {"lightning": in_lightning, "plain": in_a_plain_loop}


def run(loop, form, loss, columns=(A, P, N, M, Y), encoder=None, **options):
    """The last report and the baseline, with each column's embeddings of the held-out rows."""
    torch.manual_seed(0)
    model = Net(encoder=encoder or mlp(16, 12))
    train, *held_out = (form(*(c[part] for c in columns)) for part in (TRAINING, *HELD_OUT))
    monitor = loop(model, lambda m, batch: loss(m.encoder, batch), [train], held_out, **options)
    # A plain loop does not show which of two entries of one form it gave the model.
    assert monitor.verified["projector"] in ((True, None) if loop is in_a_plain_loop else (True,))
    reports = monitor.history["projector"][-1], monitor.baseline["projector"]
    return reports, [model.encoder(c[12:]).detach() for c in columns[:4]]


def assert_paired(reports, a, *others):
    for metrics in (report.metrics for report in reports):
        assert metrics["view_retrieval"] == pytest.approx(reciprocal_rank(a, *others), abs=1e-5)
        assert metrics["alignment"] == pytest.approx(alignment(a, others[0]), abs=1e-5)


def assert_embeds(reports, z):
    assert reports[0].metrics["spread"] == pytest.approx(analyze(z).metrics["spread"], abs=1e-5)


def among(queries, passages, targets):
    return F.cross_entropy(F.normalize(queries) @ F.normalize(passages).T / 0.1, targets)


TWO_COLUMNS = {
    "named like a label": (
        lambda a, p, *_: {"source": a, "target": p},
        lambda e, b: contrast(e(b["source"]), e(b["target"])),
    ),
    "one named like an input": (
        lambda a, p, *_: {"image": a, "partner": p},
        lambda e, b: (F.normalize(e(b["image"])) - F.normalize(e(b["partner"]))).square().mean(),
    ),
    "nested and joined": (
        lambda a, p, *_: {"x": {"left": a}, "y": [p]},
        lambda e, b: contrast(*e(torch.cat([b["x"]["left"], b["y"][0]])).chunk(2)),
    ),
    "interleaved": (
        lambda a, p, *_: {"x": a, "y": p},
        lambda e, b: contrast(
            *e(torch.stack([b["x"], b["y"]], 1).flatten(0, 1)).view(-1, 2, 12).unbind(1)
        ),
    ),
    "behind a column that is not used": (
        lambda a, p, n, *_: {"one": a, "unused": n, "two": p},
        lambda e, b: contrast(e(b["one"]), e(b["two"])),
    ),
}
STACKS = {
    "taken apart": lambda e, b: contrast(e(b["x"][:, 0]), e(b["x"][:, 1])),
    "flattened": lambda e, b: contrast(*e(b["x"].flatten(0, 1)).view(-1, 2, 12).unbind(1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("case", TWO_COLUMNS)
def test_two_columns(case, loop):
    reports, (a, p, *_) = run(LOOPS[loop], *TWO_COLUMNS[case])
    assert_paired(reports, a, p)
    assert_embeds(reports, a)


@pytest.mark.parametrize("case", STACKS)
def test_two_columns_in_one_stack(case):
    reports, (a, p, *_) = run(
        in_lightning, lambda a, p, *_: {"x": torch.stack([a, p], 1)}, STACKS[case]
    )
    assert_paired(reports, a, p)
    assert_embeds(reports, a)


def test_pairs_that_the_collator_has_interleaved():
    reports, (a, p, *_) = run(
        in_lightning,
        lambda a, p, *_: torch.stack([a, p], 1).flatten(0, 1),
        lambda e, x: contrast((z := e(x))[::2], z[1::2]),
    )
    assert_paired(reports, a, p)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_a_negative_is_a_candidate_and_no_positive(order, loop):
    def loss(encoder, batch):
        return F.triplet_margin_loss(*(encoder(batch[order.index(i)]) for i in range(3)))

    reports, (a, p, n, _) = run(LOOPS[loop], lambda *c: [c[i] for i in order], loss)
    assert_paired(reports, a, p, n)


def test_the_anchor_is_the_column_that_the_negative_is_pushed_from():
    def loss(encoder, batch):
        positive, anchor, negative = map(encoder, batch)
        return F.triplet_margin_loss(anchor, positive, negative)

    reports, (a, p, n, _) = run(in_lightning, lambda a, p, n, *_: (p, a, n), loss)
    assert_paired(reports, a, p, n)


NO_PAIRS = {
    "only a negative": lambda e, b: F.cosine_similarity(e(b[0]), e(b[1])).mean(),
    "a loss for each": lambda e, b: sum(torch.pdist(e(x)).neg().exp().mean() for x in b),
    "a distance between means": lambda e, b: (e(b[0]).mean(0) - e(b[1]).mean(0)).square().sum(),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("case", NO_PAIRS)
def test_columns_that_training_does_not_pair(case, loop, capsys):
    reports, (a, *_) = run(LOOPS[loop], lambda a, p, n, *_: (a, n), NO_PAIRS[case])
    assert not any({"view_retrieval", "alignment"} & each.metrics.keys() for each in reports)
    assert_embeds(reports, a)
    assert "training does not pair" in printed(capsys)


def test_two_views_stay_a_pair_under_a_loss_for_each():
    reports, (a, p, *_) = run(in_lightning, lambda a, p, *_: (a, p), NO_PAIRS["a loss for each"])
    assert_paired(reports, a, p)


def by_margin(encoder, first, second, same):
    distance = F.pairwise_distance(encoder(first), encoder(second))
    return torch.where(same, distance, (1 - distance).relu()).square().mean()


SCORED = {
    "1 is a match": (Y, lambda e, b: by_margin(e, *b[:2], b[2] == 1)),
    "0 is a match": (1 - Y, lambda e, b: by_margin(e, *b[:2], b[2] == 0)),
    "1 and -1": (2 * Y - 1, lambda e, b: F.cosine_embedding_loss(e(b[0]), e(b[1]), b[2])),
    "graded": (
        0.8 * Y + 0.2 * M[:, 0].sigmoid(),
        lambda e, b: F.mse_loss(F.cosine_similarity(e(b[0]), e(b[1])), b[2]),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("case", SCORED)
def test_only_pairs_whose_label_says_so_are_positives(case, loop):
    scores, loss = SCORED[case]
    columns = A, torch.where(Y[:, None] == 1, P, N), N, M, scores
    reports, (a, b, *_) = run(LOOPS[loop], lambda a, b, n, m, y: (a, b, y), loss, columns)
    assert_paired(reports, a[Y[12:] == 1], b[Y[12:] == 1])
    assert_embeds(reports, a)
    assert "knn_accuracy" not in reports[0].metrics


def test_two_classes_are_no_scores():
    def loss(encoder, batch):
        logits = (F.normalize(encoder(batch[0])) @ F.normalize(encoder(batch[1])).T).log_softmax(1)
        return -logits[batch[2][:, None] == batch[2]].mean()

    reports, (a, p, *_) = run(in_lightning, lambda a, p, n, m, y: (a, p, y), loss)
    assert_paired(reports, a, p)
    assert "knn_accuracy" in reports[0].metrics


PASSAGES = {
    "flat": (
        lambda a, p, n, m, _: {"q": a, "d": torch.stack([p, n, m], 1).flatten(0, 1)},
        lambda e, b: among(e(b["q"]), e(b["d"]), 3 * torch.arange(12)),
    ),
    "with the positive last": (
        lambda a, p, n, m, _: {"q": a, "d": torch.stack([n, m, p], 1).flatten(0, 1)},
        lambda e, b: among(e(b["q"]), e(b["d"]), 3 * torch.arange(12) + 2),
    ),
    "in blocks, before the queries": (
        lambda a, p, n, m, _: {"d": torch.cat([p, n, m]), "q": a},
        lambda e, b: among(passages=e(b["d"]), queries=e(b["q"]), targets=torch.arange(12)),
    ),
    "stacked": (
        lambda a, p, n, m, _: {"q": a, "d": torch.stack([p, n, m], 1)},
        lambda e, b: F.cross_entropy(
            (e(b["q"])[:, None] * e(b["d"].flatten(0, 1)).view(12, 3, -1)).sum(2),
            torch.zeros(12, dtype=torch.long),
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("case", PASSAGES)
def test_several_passages_for_a_query(case, loop):
    reports, embeddings = run(LOOPS[loop], *PASSAGES[case])
    assert_paired(reports, *embeddings)
    assert_embeds(reports, embeddings[0])


def test_under_a_teachers_scores_the_first_passage_is_the_positive():
    def form(a, p, n, m, _):
        return {"q": a, "d": torch.stack([p, n], 1).flatten(0, 1), "margin": 2 + m[:, 0]}

    def loss(encoder, batch):
        queries, passages = encoder(batch["q"]), encoder(batch["d"]).view(-1, 2, 12)
        scores = (queries[:, None] * passages).sum(2)
        return F.mse_loss(scores[:, 0] - scores[:, 1], batch["margin"])

    reports, (a, p, n, _) = run(in_lightning, form, loss)
    assert_paired(reports, a, p, n)


class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.dense = nn.Embedding(50, 20), nn.Linear(20, 12)

    def forward(self, input_ids, attention_mask=None):
        mask = (input_ids > 0 if attention_mask is None else attention_mask)[..., None]
        return (self.dense(self.words(input_ids)) * mask).sum(1) / mask.sum(1)


def texts(seed, length):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, length + 1, (56, 1), generator=generator)
    ids = torch.randint(1, 50, (56, length), generator=generator)
    return ids * (torch.arange(length) < lengths)


def tokens(ids, prefix="", names=("input_ids", "attention_mask")):
    return {prefix + names[0]: ids, prefix + names[1]: (ids > 0).long()}


TEXTS = texts(1, 8), texts(2, 8), texts(3, 8), texts(4, 8), Y
TOKENS = {
    "nested groups": (
        lambda a, p, n, m, _: {
            "query": tokens(a),
            "passage": tokens(torch.stack([p, n, m], 1).flatten(0, 1)),
        },
        lambda e, b: among(e(**b["query"]), e(**b["passage"]), 3 * torch.arange(12)),
    ),
    "flat keys and a stack": (
        lambda a, p, n, m, _: tokens(a) | tokens(torch.stack([p, n, m], 1), "doc_"),
        lambda e, b: among(
            e(b["input_ids"], b["attention_mask"]),
            e(b["doc_input_ids"].flatten(0, 1), b["doc_attention_mask"].flatten(0, 1)),
            3 * torch.arange(12),
        ),
    ),
    "other names, joined": (
        lambda a, p, n, m, _: {
            key: part
            for prefix, ids in (("q_", a), ("d_", torch.cat([p, n, m])))
            for key, part in tokens(ids, prefix, ("tok", "pad")).items()
        },
        lambda e, b: among(
            *e(torch.cat([b["q_tok"], b["d_tok"]]), torch.cat([b["q_pad"], b["d_pad"]])).split(
                [12, 36]
            ),
            torch.arange(12),
        ),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("loop", [*LOOPS.values(), in_a_transformers_trainer])
@pytest.mark.parametrize("case", TOKENS)
def test_passages_of_tokens(case, loop):
    torch.manual_seed(0)
    reports, embeddings = run(loop, *TOKENS[case], TEXTS, Texts())
    assert_paired(reports, *embeddings)
    assert_embeds(reports, embeddings[0])


def test_held_out_queries_without_passages_are_measured_alone():
    model, (form, loss) = Net(encoder=mlp(16, 12)), PASSAGES["flat"]
    train = form(*(column[TRAINING] for column in (A, P, N, M, Y)))
    monitor = in_lightning(model, lambda m, b: loss(m.encoder, b), [train], [{"q": A}])
    (report,) = monitor.history["projector"]
    assert "view_retrieval" not in report.metrics
    assert_embeds([report], model.encoder(A).detach())


@pytest.mark.parametrize("names", [("question", "context"), ("context", "question")])
def test_two_text_towers_in_a_plain_loop_each_get_their_own_tokens(names):
    towers = {"question": Texts(), "context": Texts()}
    model = Net(question_encoder=towers["question"], ctx_encoder=towers["context"])
    batch = {"question": tokens(TEXTS[0]), "context": tokens(TEXTS[1])}

    def embed(_, batch):
        return {name: towers[name](**batch[name]) for name in names}

    monitor = in_a_plain_loop(
        model,
        lambda m, b: contrast(*embed(m, b).values()),
        [batch],
        [batch],
        pair=("question", "context"),
    )
    for name, z in embed(model, batch).items():
        assert_embeds(monitor.history[name], z.detach())


def test_an_embedder_searches_between_two_layers_without_the_argument():
    model, raw = Net(user=mlp(16, 12), item=mlp(16, 12)), {"u": A, "i": P, "clicked": Y}
    runtime = Runtime(device=torch.device("cpu"), peers=Peers(), transfer=lambda batch: batch)
    runner = Runner.of(model, UniformityMonitor()._settings, runtime)
    route = FunctionRoute("both", lambda x: (model.user(x["u"]), model.item(x["i"])))
    routed = {
        name: RoutedLayer(Layer(name, name), route, 12, "", True) for name in ("user", "item")
    }
    path = ViewPath(gathered=(("u", "['u']"), ("i", "['i']")), scores=find_scores(raw, len(A)))
    batches = (Reader(layout=[path])(each) for each in [raw])
    found = run_pass(Embedder(runner, routed, pair=("user", "item")), batches, Peers())[0]
    towers = (summarise(found[name], COSINE) for name in routed)
    joint = with_joint(*towers, found["user_item"], COSINE)[2]
    users, items = model.user(A[Y == 1]).detach(), model.item(P[Y == 1]).detach()
    assert joint.metrics["view_retrieval"] == pytest.approx(reciprocal_rank(users, items), abs=1e-5)


def test_two_large_crops_stay_the_pair_if_the_loss_draws_each_only_to_a_small_one():
    def loss(encoder, batch):
        *large, small = map(encoder, batch)
        return (torch.stack(large).mean(0) - small).square().mean()

    columns = A, P, A + 0.8 * M, M
    reports, (a, p, *_) = run(in_lightning, lambda *each: each[:3], loss, columns)
    assert_paired(reports, a, p)
