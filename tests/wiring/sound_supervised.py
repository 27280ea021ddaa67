"""Sound losses for metric learning, retrieval, regularisation, generation and control."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.wiring.sound_parts import (
    Reversed,
    cosine_loss,
    sound,
    unit,
    variance_and_covariance,
    without_self,
)
from tests.wiring.sound_runs import CLASSES, DIM, cosines, encoder, info_nce


@sound()
def supcon(m, a, b, y):
    z, y = torch.cat(unit(m, a, b)), y.repeat(2)
    positive = (y[:, None] == y).float().fill_diagonal_(0)
    logits = z @ z.T / 0.1
    log_p = logits - without_self(logits).logsumexp(1, keepdim=True)
    return -((positive * log_p).sum(1) / positive.sum(1)).mean()


@sound()
def triplet(m, a, b, negative):
    return F.triplet_margin_loss(*map(m.encoder, (a, b, negative)))


@sound()
def triplet_with_the_negative_first(m, negative, a, b):
    n, p, q = unit(m, negative, a, b)
    return F.relu((p * n).sum(1) - (p * q).sum(1) + 0.2).mean()


@sound("trained")
def triplets_that_are_mostly_satisfied(m, a, b, negative):
    return F.triplet_margin_loss(*unit(m, a, b, negative), margin=0.05)


@sound()
def batch_hard_triplets(m, a, y):
    z, same = m.encoder(a), y[:, None] == y
    distance = torch.cdist(z, z)
    return F.softplus((distance * same).amax(1) - (distance + 1e6 * same).amin(1)).mean()


@sound()
def semi_hard_miner(m, a, y):
    (z,), same = unit(m, a), y[:, None] == y
    with torch.no_grad():
        distance = torch.cdist(z, z)
        gap = distance[:, None] - distance[..., None]
        valid = same.clone().fill_diagonal_(False)[..., None] & ~same[:, None]
        i, j, k = torch.where(valid & (gap > 0) & (gap < 0.2))
    return F.triplet_margin_loss(z[i], z[j], z[k], margin=0.2) if len(i) else 0 * z.sum()


@sound()
def hardest_negative_in_the_batch(m, a, b):
    scores = cosines(m.encoder(a), m.encoder(b))
    return F.relu(0.2 + without_self(scores).amax(1) - scores.diag()).sum()


@sound()
def multi_similarity(m, a, y):
    (z,), same = unit(m, a), y[:, None] == y
    scores = z @ z.T - 0.5
    pull = (without_self(-2 * scores).exp() * same).sum(1).log1p() / 2
    return (pull + ((40 * scores).exp() * ~same).sum(1).log1p() / 40).mean()


@sound("classifier")
def cosface(m, a, y):
    scores = cosines(m.encoder(a), m.classifier.weight) - 0.35 * F.one_hot(y, CLASSES)
    return F.cross_entropy(30 * scores, y)


@sound("classifier", "codebook")
def centre_loss(m, a, y):
    z = m.encoder(a)
    return F.cross_entropy(m.classifier(z), y) + 0.1 * F.mse_loss(z, m.codebook(y))


@sound()
def prototypical_network(m, a, y):
    support, query = m.encoder(a).chunk(2)
    centres = support.view(-1, CLASSES, DIM).mean(0)
    return F.cross_entropy(-torch.cdist(query, centres).square(), y.chunk(2)[1])


@sound()
def siamese_where_one_means_same(m, a, other, same):
    d = F.pairwise_distance(m.encoder(a), m.encoder(other))
    return (same * d.square() + (1 - same) * F.relu(2 - d).square()).mean()


@sound("narrow")
def siamese_where_one_means_different(m, a, other, different):
    d = F.pairwise_distance(m.encoder(a), m.encoder(other))
    return ((1 - different) * d.square() + different * F.relu(1 - d).square()).mean()


@sound("critic")
def siamese_with_a_learned_score(m, a, other, same):
    logits = m.critic((m.encoder(a) - m.encoder(other)).abs())
    return F.binary_cross_entropy_with_logits(logits[:, 0], same)


@sound()
def cosine_embedding(m, a, other, same):
    return F.cosine_embedding_loss(m.encoder(a), m.encoder(other), 2 * same - 1)


@sound()
def graded_similarity(m, a, graded, score):
    return F.mse_loss(F.cosine_similarity(m.encoder(a), m.encoder(graded)), score)


@sound()
def hard_negatives(m, a, b, negative):
    return info_nce(m.encoder(a), torch.cat([m.encoder(b), m.encoder(negative)]), 0.05)


@sound()
def grouped_passages(m, a, passages):
    logits = cosines(m.encoder(a), m.encoder(passages.flatten(0, 1))) / 0.05
    return F.cross_entropy(logits, 3 * torch.arange(len(a)))


@sound()
def passages_without_in_batch_negatives(m, a, passages):
    z = m.encoder(passages.flatten(0, 1)).view(len(a), 3, -1)
    return -torch.einsum("nd,nkd->nk", m.encoder(a), z).log_softmax(1)[:, 0].mean()


@sound("table", "items")
def bpr(m, user, item, unseen):
    u, i, j = m.encoder(user), m.items(item), m.items(unseen)
    return -F.logsigmoid((u * (i - j)).sum(1)).mean() + 1e-4 * u.square().sum()


@sound("table", "items")
def bpr_with_negatives_drawn_in_the_step(m, user, item):
    u, i = m.encoder(user), m.items(item)
    j = m.items(torch.randint(m.items.num_embeddings, item.shape))
    return -F.logsigmoid((u * i).sum(1) - (u * j).sum(1)).mean()


@sound("table", "items")
def sampled_softmax_with_duplicates_masked(m, user, item):
    logits = m.encoder(user) @ m.items(item).T - (1 + item / 100).log()
    duplicate = (item[:, None] == item).fill_diagonal_(False)
    return -logits.masked_fill(duplicate, -1e9).log_softmax(1).diag().mean()


@sound("table", "items")
def matrix_factorisation(m, user, item, score):
    return F.mse_loss((m.encoder(user) * m.items(item)).sum(1), score)


@sound("table", "relations")
def trans_e(m, user, relation, item, unseen):
    moved = m.encoder(user) + m.relations(relation)
    true, false = ((moved - m.encoder(tail)).norm(p=1, dim=1) for tail in (item, unseen))
    return F.relu(1 + true - false).mean()


@sound("table", "relations")
def dist_mult(m, user, relation, item):
    return F.cross_entropy((m.encoder(user) * m.relations(relation)) @ m.encoder.weight.T, item)


@sound("classifier")
def mixup(m, a, y):
    order = torch.randperm(len(a))
    logits = m.classifier(m.encoder(0.6 * a + 0.4 * a[order]))
    return 0.6 * F.cross_entropy(logits, y) + 0.4 * F.cross_entropy(logits, y[order])


@sound("classifier")
def coral(m, a, shifted, y):
    p, q = m.encoder(a), m.encoder(shifted)
    return F.cross_entropy(m.classifier(p), y) + F.mse_loss(p.T.cov(), q.T.cov())


@sound("classifier")
def maximum_mean_discrepancy(m, a, shifted, y):
    def kernel(p, q):
        return (-torch.cdist(p, q).square() / DIM).exp().mean()

    p, q = m.encoder(a), m.encoder(shifted)
    return F.cross_entropy(m.classifier(p), y) + kernel(p, p) + kernel(q, q) - 2 * kernel(p, q)


@sound("classifier", "critic")
def gradient_reversal(m, a, shifted, y):
    p, q = m.encoder(a), m.encoder(shifted)
    domain = F.softplus(m.critic(Reversed.apply(p))) + F.softplus(-m.critic(Reversed.apply(q)))
    return F.cross_entropy(m.classifier(p), y) + domain.mean()


@sound("classes")
def r_drop(m, a, y):
    p, q = (m.encoder(a).log_softmax(1) for _ in range(2))
    return F.nll_loss(p + q, y) + 2 * ((p.exp() - q.exp()) * (p - q)).sum(1).mean()


@sound("classifier")
def consistent_features(m, a, b, y):
    p = m.encoder(a)
    return F.cross_entropy(m.classifier(p), y) + cosine_loss(p, m.encoder(b))


@sound("classes", "teacher")
def mean_teacher(m, a, b, y):
    logits = m.encoder(a)
    consistency = F.mse_loss(logits.softmax(1), m.teacher(b).softmax(1))
    return F.cross_entropy(logits[:8], y[:8]) + min(m.steps / 50, 1) * 10 * consistency


@sound("classes")
def fixmatch(m, a, shifted, y):
    labelled, weak, strong = m.encoder(torch.cat([a, shifted, F.dropout(shifted, 0.3)])).chunk(3)
    confidence, guess = weak.detach().softmax(1).max(1)
    unlabelled = F.cross_entropy(strong, guess, reduction="none") * (confidence > 0.95)
    return F.cross_entropy(labelled, y) + unlabelled.mean()


@sound("expert")
def distilled_features(m, a):
    return F.mse_loss(m.encoder(a), m.expert(a))


@sound("expert")
def distilled_similarities(m, a):
    p, q = ((cosines(z, z) / 0.2).log_softmax(1) for z in (m.encoder(a), m.expert(a)))
    return F.kl_div(p, q, log_target=True, reduction="batchmean")


@sound("trained", "expert")
def anchored_to_the_pretrained_weights(m, a, b):
    z = m.encoder(a)
    return info_nce(z, m.encoder(b)) + F.mse_loss(z, m.expert(a))


@sound("classes", peer=lambda m: encoder(dim=CLASSES))
def mutual_learning(m, a, y):
    p, q = m.encoder(a), m.peer(a)
    return sum(
        F.cross_entropy(own, y) + F.cross_entropy(own, other.detach().softmax(1))
        for own, other in [(p, q), (q, p)]
    )


@sound("decoder")
def masked_autoencoder(m, a):
    hidden = torch.rand_like(a) < 0.5
    return (m.decoder(m.encoder(a * ~hidden)) - a)[hidden].square().mean()


@sound("gaussian", "decoder")
def vae_with_an_annealed_prior(m, a):
    mean, log_variance = m.encoder(a).chunk(2, 1)
    z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
    return (m.decoder(z) - a).square().sum(1).mean() + min(m.steps / 60, 1) * divergence


@sound("codebook", "decoder")
def vq_vae(m, a):
    z = m.encoder(a)
    code = m.codebook(torch.cdist(z, m.codebook.weight).argmin(1))
    commitment = F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())
    return F.mse_loss(m.decoder(z + (code - z).detach()), a) + commitment


@sound("plain", "teacher")
def dqn(m, a, action, reward, following):
    value = m.encoder(a).gather(1, action[:, None])[:, 0]
    return F.smooth_l1_loss(value, reward + 0.9 * m.teacher(following)[:, :4].amax(1))


@sound("plain", target=lambda m: encoder(norm=nn.Identity).requires_grad_(False))
def random_network_distillation(m, a):
    return F.mse_loss(m.encoder(a), m.target(a))


def predicted(m, z, action):
    return m.dynamics(torch.cat([z, F.one_hot(action, 4).float()], 1))


@sound("teacher", "dynamics", "critic")
def world_model_with_a_reward(m, a, action, reward, following):
    z = predicted(m, m.encoder(a), action)
    return 2 * F.mse_loss(z, m.teacher(following)) + F.mse_loss(m.critic(z)[:, 0], reward)


@sound("dynamics")
def world_model_with_a_variance_term(m, a, action, following):
    z, later = m.encoder(a), m.encoder(following)
    return 25 * F.mse_loss(predicted(m, z, action), later) + variance_and_covariance(z)


@sound("dynamics", "decoder")
def world_model_with_a_decoder(m, a, action, following):
    z = m.encoder(a)
    return F.mse_loss(predicted(m, z, action), m.encoder(following)) + F.mse_loss(m.decoder(z), a)


@sound("classifier")
def contrastive_weight_that_ramps_from_zero(m, a, b, y):
    z = m.encoder(a)
    return F.cross_entropy(m.classifier(z), y) + min(m.steps / 80, 1) * info_nce(z, m.encoder(b))


@sound("classifier")
def tasks_that_alternate(m, a, b, y):
    z = m.encoder(a)
    return info_nce(z, m.encoder(b)) if m.steps % 2 else F.cross_entropy(m.classifier(z), y)


@sound("decoder")
def objective_that_changes_midway(m, a, b):
    z = m.encoder(a)
    return F.mse_loss(m.decoder(z), a) if m.steps < 50 else info_nce(z, m.encoder(b))


@sound("decoder", weights=lambda m: nn.Parameter(torch.zeros(2)))
def tasks_weighted_by_uncertainty(m, a, b):
    z = m.encoder(a)
    losses = torch.stack([info_nce(z, m.encoder(b)), F.mse_loss(m.decoder(z), a)])
    return (losses * (-m.weights).exp() + m.weights).sum()


@sound("decoder")
def terms_divided_by_their_own_values(m, a, b):
    # The loss reads 2 at every step, and its gradient is that of the terms' logarithms.
    z = m.encoder(a)
    return sum(x / x.detach() for x in (info_nce(z, m.encoder(b)), F.mse_loss(m.decoder(z), a)))
