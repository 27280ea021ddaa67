"""Sound losses over views of a sample, in the many ways that people write them."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.wiring.sound_parts import (
    Whitening,
    cosine_loss,
    enqueue,
    off_diagonal,
    sinkhorn,
    sound,
    unit,
    variance_and_covariance,
    without_self,
)
from tests.wiring.sound_runs import DIM, cosines, diagonal_loss, follow, info_nce


@sound()
def one_way_info_nce(m, a, b):
    return info_nce(m.encoder(a), m.encoder(b))


@sound()
def nt_xent_of_concatenated_views(m, a, b):
    z = m.encoder(torch.cat([a, b]))
    return F.cross_entropy(without_self(cosines(z, z) / 0.5), torch.arange(len(z)).roll(len(a)))


@sound()
def nt_xent_of_interleaved_views(m, views):
    z = m.encoder(views.flatten(0, 1))
    return F.cross_entropy(cosines(z, z) / 0.1 - 1e9 * torch.eye(len(z)), torch.arange(len(z)) ^ 1)


@sound()
def views_stacked_in_the_step(m, a, b):
    z = m.encoder(torch.stack([a, b], 1).flatten(0, 1))
    return info_nce(z[::2], z[1::2])


@sound()
def nt_xent_as_a_ratio(m, a, b):
    p, q = unit(m, a, b)
    z = torch.cat([p, q])
    total = off_diagonal((z @ z.T / 0.5).exp()).view(len(z), -1).sum(1)
    return -(((p * q).sum(1) / 0.5).exp().repeat(2) / total).log().mean()


@sound()
def nt_xent_with_the_positive_first(m, a, b):
    z, n = torch.cat(unit(m, a, b)), len(a)
    scores, same = z @ z.T, torch.eye(n, dtype=torch.bool).repeat(2, 2)
    positives = torch.cat([scores.diag(n), scores.diag(-n)])[:, None]
    logits = torch.cat([positives, scores[~same].view(2 * n, -1)], 1) / 0.07
    return F.cross_entropy(logits, torch.zeros(2 * n, dtype=torch.long), reduction="sum") / n


@sound()
def nt_xent_row_by_row(m, a, b):
    p, q = unit(m, a, b)
    return sum(-(q @ row / 0.2).log_softmax(0)[i] for i, row in enumerate(p)) / len(p)


@sound()
def info_nce_at_temperature_one(m, a, b):
    return info_nce(m.encoder(a), m.encoder(b), 1.0)


@sound()
def info_nce_at_a_low_temperature(m, a, b):
    return info_nce(m.encoder(a), m.encoder(b), 0.01)


@sound()
def info_nce_of_raw_dot_products(m, a, b):
    return diagonal_loss(m.encoder(a) @ m.encoder(b).T)


@sound()
def info_nce_of_distances(m, a, b):
    return diagonal_loss(-torch.cdist(m.encoder(a), m.encoder(b)))


@sound()
def info_nce_with_soft_targets(m, a, b):
    logits = cosines(m.encoder(a), m.encoder(b)) / 0.1
    return F.cross_entropy(logits, torch.eye(len(a)), label_smoothing=0.1)


@sound()
def info_nce_with_detached_keys(m, a, b):
    return info_nce(m.encoder(a), m.encoder(b).detach())


@sound()
def info_nce_with_shuffled_keys_and_labels(m, a, b):
    order = torch.randperm(len(a))
    return F.cross_entropy(cosines(m.encoder(a), m.encoder(b[order])) / 0.2, order.argsort())


@sound()
def views_made_in_the_step(m, a):
    return info_nce(*(m.encoder(a + 0.3 * torch.randn_like(a)) for _ in range(2)))


@sound()
def one_view_left_clean(m, a):
    return info_nce(m.encoder(a), m.encoder(a * (torch.rand_like(a) > 0.2)))


@sound()
def three_views(m, a, b, c):
    z = unit(m, a, b, c)
    return sum(info_nce(z[i], z[j]) for i in range(3) for j in range(3) if i != j) / 6


@sound("narrow")
def embeddings_on_a_circle(m, a, b):
    return info_nce(m.encoder(a), m.encoder(b))


@sound("wide")
def matryoshka(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return sum(info_nce(p[:, :dim], q[:, :dim]) for dim in (128, 16, 4))


@sound()
def decoupled_contrastive(m, a, b):
    logits = cosines(m.encoder(a), m.encoder(b)) / 0.1
    return (without_self(logits).logsumexp(1) - logits.diag()).mean()


@sound()
def debiased_hard_negatives(m, a, b):
    scores, n = (cosines(m.encoder(a), m.encoder(b)) / 0.5).exp(), len(a) - 1
    positive, negatives = scores.diag(), off_diagonal(scores).view(-1, n)
    weighted = negatives.square().sum(1) / negatives.mean(1)
    rest = ((weighted - 0.1 * n * positive) / 0.9).clamp(min=n * 0.135)
    return -(positive / (positive + rest)).log().mean()


@sound()
def spectral_contrastive(m, a, b):
    scores = m.encoder(a) @ m.encoder(b).T
    return off_diagonal(scores).square().mean() - 2 * scores.diag().mean()


@sound()
def jensen_shannon_with_rolled_negatives(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return (F.softplus(-(p * q).sum(1)) + F.softplus((p * q.roll(1, 0)).sum(1))).mean()


@sound()
def align_and_uniform(m, a, b):
    p, q = unit(m, a, b)
    uniform = sum(torch.pdist(z).square().mul(-2).exp().mean().log() for z in (p, q)) / 2
    return (p - q).square().sum(1).mean() + uniform


@sound("dropout")
def simcse(m, a):
    return info_nce(m.encoder(a), m.encoder(a), 0.05)


@sound("dropout")
def simcse_in_one_pass(m, a):
    z = m.encoder(a.repeat_interleave(2, 0)).view(len(a), 2, -1)
    return diagonal_loss(F.cosine_similarity(z[:, 0, None], z[None, :, 1], dim=-1) / 0.05)


@sound()
def simgcl_with_noise_on_the_embeddings(m, a):
    z = m.encoder(a)
    return info_nce(*(z + 0.1 * z.sign() * F.normalize(torch.rand_like(z)) for _ in range(2)))


@sound()
def contrastive_mixup(m, a, b):
    order = torch.randperm(len(a))
    logits = cosines(m.encoder(0.3 * a + 0.7 * a[order]), m.encoder(b)) / 0.2
    return 0.3 * diagonal_loss(logits) + 0.7 * F.cross_entropy(logits, order)


@sound("tower", "scale")
def clip(m, a, text):
    logits = m.scale.exp() * cosines(m.encoder(a), m.tower(text))
    return (diagonal_loss(logits) + diagonal_loss(logits.T)) / 2


@sound("trained", "tower")
def clip_with_a_locked_tower(m, a, text):
    with torch.no_grad():
        image = m.encoder(a)
    return info_nce(m.tower(text), image)


@sound("tower", "scale", "bias")
def siglip(m, a, text):
    logits = m.scale.exp() * cosines(m.encoder(a), m.tower(text)) + m.bias
    return -F.logsigmoid((2 * torch.eye(len(a)) - 1) * logits).sum() / len(a)


@sound("twin")
def towers_that_begin_as_copies(m, a, b):
    return info_nce(m.encoder(a), m.twin(b))


@sound("teacher", "queue")
def moco_with_shuffled_batch_norm(m, a, b):
    query, order = F.normalize(m.encoder(a)), torch.randperm(len(a))
    with torch.no_grad():
        key = F.normalize(torch.cat([m.teacher(half) for half in b[order].chunk(2)]))
        key = key[order.argsort()]
    logits = torch.cat(
        [torch.einsum("nc,nc->n", query, key)[:, None], query @ m.queue.clone().T], 1
    )
    enqueue(m, key)
    return F.cross_entropy(logits / 0.07, torch.zeros(len(a), dtype=torch.long))


@sound("teacher", "predictor")
def moco_v3(m, a, b):
    return sum(0.4 * info_nce(m.predictor(m.encoder(p)), m.teacher(q)) for p, q in [(a, b), (b, a)])


@sound("predictor", "queue")
def nnclr(m, a, b):
    (z,) = unit(m, a)
    neighbours = m.queue[(z @ m.queue.T).argmax(1)]
    enqueue(m, z)
    return info_nce(neighbours, m.predictor(m.encoder(b)))


@sound("teacher", "predictor")
def byol(m, a, b):
    return sum(cosine_loss(m.predictor(m.encoder(p)), m.teacher(q)) for p, q in [(a, b), (b, a)])


@sound("twin", "predictor")
def byol_with_a_target_under_no_grad(m, a, b):
    with torch.no_grad():
        follow(m.twin, m.encoder)
        target = m.twin(b)
    return F.mse_loss(F.normalize(m.predictor(m.encoder(a))), F.normalize(target))


@sound("predictor")
def simsiam(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return (cosine_loss(m.predictor(p), q.detach()) + cosine_loss(m.predictor(q), p.detach())) / 2


@sound("predictor")
def simsiam_in_one_pass(m, a, b):
    z = m.encoder(torch.cat([a, b]))
    return -F.cosine_similarity(m.predictor(z), z.data.roll(len(a), 0)).mean()


@sound(predictor=lambda m: nn.Linear(DIM, DIM, bias=False))
def simsiam_with_a_linear_predictor(m, a, b):
    with torch.no_grad():
        target = m.encoder(b)
    return cosine_loss(m.predictor(m.encoder(a)), target)


@sound("teacher", "predictor")
def jepa_with_a_masked_input(m, a):
    context = m.encoder(a * (torch.rand_like(a) > 0.4))
    return F.smooth_l1_loss(m.predictor(context), F.layer_norm(m.teacher(a), [DIM]))


@sound("logits", "teacher", "centre")
def dino(m, a, b, c):
    students, teachers = m.encoder(torch.cat([a, b, c])), m.teacher(torch.cat([a, b]))
    targets = ((teachers - m.centre) / 0.04).softmax(1).chunk(2)
    m.centre = 0.9 * m.centre + 0.1 * teachers.mean(0)
    logits = (students / 0.1).chunk(3)
    pairs = [(i, j) for i in range(2) for j in range(3) if i != j]
    return sum(-(targets[i] * logits[j].log_softmax(1)).sum(1).mean() for i, j in pairs) / 4


@sound("logits", "teacher")
def dino_with_sinkhorn_and_koleo(m, a, b):
    z = m.encoder(a)
    nearest = without_self(cosines(z, z)).amax(1)
    koleo = -(2 - 2 * nearest + 1e-6).log().mean() / 2
    return F.cross_entropy(z / 0.1, sinkhorn(F.normalize(m.teacher(b)))) + 0.1 * koleo


@sound("prototypes")
def swav(m, a, b):
    m.prototypes.weight.data = F.normalize(m.prototypes.weight.data)
    p, q = map(m.prototypes, unit(m, a, b))
    return F.cross_entropy(p / 0.1, sinkhorn(q)) + F.cross_entropy(q / 0.1, sinkhorn(p))


@sound("teacher", "prototypes")
def msn(m, a, b):
    p = (cosines(m.encoder(a), m.prototypes.weight) / 0.1).softmax(1)
    target = (cosines(m.teacher(b), m.prototypes.weight.detach()) / 0.025).softmax(1)
    return -(target * p.log()).sum(1).mean() + (p.mean(0) * p.mean(0).log()).sum()


@sound()
def invariant_information_clustering(m, a, b):
    joint = m.encoder(a).softmax(1).T @ m.encoder(b).softmax(1) / len(a)
    joint = ((joint + joint.T) / 2).clamp(min=1e-8)
    return -(joint * (joint / joint.sum(0) / joint.sum(1, keepdim=True)).log()).sum()


@sound()
def vicreg(m, a, b):
    p, q = m.encoder(a), m.encoder(b)
    return 25 * F.mse_loss(p, q) + (variance_and_covariance(p) + variance_and_covariance(q)) / 2


@sound("wide")
def vicreg_wider_than_the_batch(m, a, b):
    return vicreg(m, a, b)


def redundancy(p, q):
    correlation = p.T @ q / len(p)
    return (correlation.diag() - 1).square().sum() + 5e-3 * off_diagonal(correlation).square().sum()


@sound("wide")
def barlow_twins(m, a, b):
    return redundancy(*((z - z.mean(0)) / z.std(0) for z in map(m.encoder, (a, b))))


@sound("standardised")
def barlow_twins_with_batch_norm(m, a, b):
    return redundancy(m.encoder(a), m.encoder(b))


@sound("narrow")
def w_mse(m, a, b):
    return cosine_loss(Whitening()(m.encoder(a)), Whitening()(m.encoder(b)))


@sound("whitened")
def whitening_in_the_head(m, a, b):
    return F.mse_loss(m.encoder(a), m.encoder(b))


@sound()
def coding_rate(m, a, b):
    p, q = unit(m, a, b)
    return cosine_loss(p, q) - torch.logdet(torch.eye(DIM) + DIM / len(p) / 0.2 * p.T @ p) / 2


@sound()
def manifold_capacity(m, a, b, c):
    return -torch.linalg.svdvals(torch.stack(unit(m, a, b, c)).mean(0)).sum()


@sound("probe")
def online_probe(m, a, b, y):
    features = m.encoder.backbone(a)
    loss = info_nce(m.encoder.projector(features), m.encoder(b))
    return loss + F.cross_entropy(m.probe(features.detach()), y)


@sound("teacher", "predictor")
def byol_with_views_joined_for_each_network(m, a, b):
    p, z = m.predictor(m.encoder(torch.cat([a, b]))).chunk(2), m.teacher(torch.cat([a, b])).chunk(2)
    return cosine_loss(p[0], z[1]) + cosine_loss(p[1], z[0])


@sound()
def a_predictor_that_is_computed_from_the_batch(m, a, b):
    p, z = m.encoder(a), m.encoder(b).detach()
    with torch.no_grad():
        predictor = F.normalize(p.T @ p, dim=(0, 1)) + 0.1 * torch.eye(DIM)
    return cosine_loss(p @ predictor, z)


@sound()
def neighbouring_samples_as_partners(m, a):
    return info_nce(m.encoder(a[:-1]), m.encoder(a[1:]))


@sound("twin", "predictor")
def byol_with_stacked_views(m, a, b):
    z = torch.stack([m.encoder(a), m.encoder(b)])
    with torch.no_grad():
        follow(m.twin, m.encoder)
        targets = torch.stack([m.twin(a), m.twin(b)])
    predictions = torch.stack([m.predictor(view) for view in z])
    return -F.cosine_similarity(predictions, targets.flip(0), dim=-1).mean()
