"""Each online method beside a naive version, written from its formulas."""

import copy
import math

import pytest
import torch
from by_hand import (
    CLASSES,
    LN_K,
    adapt,
    affine,
    assert_follows,
    batch_norms,
    column,
    descend,
    distort,
    entropy,
    group_norm,
    moments,
    replace_batch_norm,
    sgd,
    standardise,
    stream,
    tiny_net,
    training_copy,
)
from torch.nn import functional as F

LR = 0.2
SGD = {"optimizer": "sgd", "lr": LR}
NET = tiny_net()
BATCHES = stream()


def test_norm_mixes_in_the_source_by_its_prior():
    def mixed(layer, x):
        mean, variance = moments(x)
        a = 48 / (48 + len(x))
        return standardise(
            x, a * layer.running_mean + (1 - a) * mean, a * layer.running_var + (1 - a) * variance
        )

    net = replace_batch_norm(copy.deepcopy(NET), mixed)
    assert_follows(adapt(NET, "norm", prior=48), BATCHES, map(net, BATCHES))


def test_dua_moves_statistics_on_its_first_images_only(monkeypatch):
    monkeypatch.setattr("acclimate.methods.dua.crop_and_flip", distort)
    monkeypatch.setattr("acclimate.methods.dua.rotate", lambda images, turns: images.rot90(1, (2, 3)))

    def expected():
        net, k = copy.deepcopy(NET), 0
        for batch in BATCHES:
            for image in batch:
                k += 1
                if k <= 20:
                    for layer in batch_norms(net):
                        layer.momentum = 0.1 * 0.94**k + 0.005
                    net.train()(distort(torch.stack([image] * 2)).rot90(1, (2, 3)))
            yield net.eval()(batch)

    assert_follows(adapt(NET, "dua", adaptation_images=20, copies=2), BATCHES, expected())


def test_hebbian_updates_filters_then_entropy_then_predicts():
    def expected():
        net = training_copy(NET)
        optimizer = sgd([*affine(net), net.layer1[0].weight], LR)
        filters = net.stem[0].weight.data.view(4, -1)
        norms = filters.square().sum(1)
        for batch in BATCHES:
            x = F.unfold(batch, 3, padding=1).mT.flatten(0, 1)
            u = x @ filters.T
            y = (u / 0.5).softmax(1)
            for k in range(4):
                filters[k] += 0.1 * (y[:, [k]] * (norms[k] * x - u[:, [k]] * filters[k])).mean(0)
            descend(optimizer, entropy(net(batch)).mean())
            yield net(batch)

    assert_follows(adapt(NET, "hebbian", hebbian_lr=0.1, temperature=0.5, **SGD), BATCHES, expected())


def eata_by_hand(batches, source_batches=(), beta=0.0):
    net = training_copy(NET)
    parameters, start = affine(net), affine(NET)
    fisher = [torch.zeros_like(parameter) for parameter in parameters]
    for batch in source_batches:
        logits = net(batch)
        gradients = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), parameters)
        fisher = [f + g**2 / len(source_batches) for f, g in zip(fisher, gradients, strict=True)]
    optimizer, average = sgd(parameters, LR), None
    for batch in batches:
        logits = net(batch)
        h, p = entropy(logits), logits.softmax(1).detach()
        kept = h < 0.4 * LN_K
        if average is not None:
            kept &= F.cosine_similarity(p, average[None]) < 0.8
        assert 0 < kept.sum() < len(batch)
        average = p[kept].mean(0) if average is None else 0.9 * average + 0.1 * p[kept].mean(0)
        penalty = sum(
            (f * (a - b.detach()) ** 2).sum() for f, a, b in zip(fisher, parameters, start, strict=True)
        )
        descend(optimizer, ((0.4 * LN_K - h.detach()).exp() * h)[kept].mean() + beta * penalty)
        yield logits


def test_eata_adds_the_fisher_penalty():
    source = stream(2, 64, seed=1)
    adapter = adapt(
        NET, "eata", source_images=torch.cat(source), fisher_weight=50, similarity_limit=0.8, **SGD
    )
    expected = list(eata_by_hand(BATCHES, source, beta=50))
    assert_follows(adapter, BATCHES, expected)
    assert (expected[-1] - list(eata_by_hand(BATCHES))[-1]).abs().max() > 0.05


def test_rdumb_is_eta_started_afresh():
    batches = stream(6)
    adapter = adapt(NET, "rdumb", period=3, similarity_limit=0.8, **SGD)
    assert_follows(adapter, batches, [*eata_by_hand(batches[:3]), *eata_by_hand(batches[3:])])
    assert (adapter.status.resets, adapter.status.updates) == (1, 6)


def test_roid_with_consistency(monkeypatch):
    monkeypatch.setattr("acclimate.methods.roid.cotta_view", distort)

    def scaled(values):
        return (values - values.min()) / (values.max() - values.min())

    def expected():
        net = training_copy(NET)
        optimizer, average = sgd(affine(net), 0.05), torch.full((CLASSES,), 1 / CLASSES)
        for batch in BATCHES:
            logits = net(batch)
            p = logits.softmax(1)
            v, c = scaled(1 - F.cosine_similarity(p, average[None])), scaled(-entropy(logits))
            kept = v >= v.mean()
            average = 0.9 * average + 0.1 * p.mean(0).detach()
            q, a, b = p[kept].clamp(max=0.99), p[kept], net(distort(batch[kept])).softmax(1)
            losses = -(q * (q / (1 - q) + 1e-5).log()).sum(1) - (a * b.log() + b * a.log()).sum(1) / 2
            descend(optimizer, ((3 * v * c).exp().detach()[kept] * losses).sum() / len(batch))
            for now, then in zip(affine(net), affine(NET), strict=True):
                now.data = 0.99 * now.data + 0.01 * then.data
            s = max(1 / len(batch), 1 / CLASSES) / p.mean(0).max()
            yield logits * (p.mean(0) + s) / (1 + s * CLASSES)

    assert_follows(adapt(NET, "roid", optimizer="sgd", lr=0.05), BATCHES, expected())


@pytest.mark.parametrize("size", [3, 16])
@pytest.mark.parametrize("affinity", ["gaussian", "knn"])
def test_lame_solves_its_fixed_point(affinity, size):
    batch = BATCHES[0][:size]
    f = F.normalize(NET[:-1](batch))
    distances = (f[:, None] - f).norm(dim=2)
    if affinity == "gaussian":
        sigma = distances.sort(1).values[:, min(5, size) - 1].mean()
        w = (-(distances**2) / (2 * sigma**2)).exp()
    else:
        rank = distances.argsort(1).argsort(1)
        w = ((rank >= 1) & (rank <= 5)).float()
    y = p = NET(batch).softmax(1)
    for _ in range(100):
        y = ((p + 1e-10).log() + w @ y).softmax(1)
    assert_follows(adapt(NET, "lame", affinity=affinity), [batch], [y.log()])


def test_deyo_learns_where_shuffling_costs_confidence(monkeypatch):
    def shuffled(images, *_):
        return images.roll(1, 1)

    monkeypatch.setattr("acclimate.methods.deyo.shuffle_patches", shuffled)

    def expected():
        net, dropped = training_copy(NET), 0
        optimizer = sgd(affine(net), 0.05)
        for batch in BATCHES:
            logits = net(batch)
            confident = entropy(logits) < 0.5 * LN_K
            h, p = entropy(logits)[confident], logits[confident].softmax(1)
            drop = (p - net(shuffled(batch[confident])).softmax(1))[range(len(p)), p.argmax(1)]
            weights = ((0.4 * LN_K - h).exp() + drop.exp()).detach()
            dropped += (drop <= 0.2).sum()
            descend(optimizer, (weights * h)[drop > 0.2].mean())
            yield logits
        assert dropped

    assert_follows(adapt(NET, "deyo", optimizer="sgd", lr=0.05), BATCHES, expected())


@pytest.mark.parametrize(("limit", "restore"), [(0.0, 0.0), (1.0, 0.0), (1.0, 1.0)])
def test_cotta_follows_its_teacher(monkeypatch, limit, restore):
    draws = iter([0.5, 1.5] * 4)
    monkeypatch.setattr("acclimate.methods.cotta.cotta_view", lambda images, *_: images + next(draws))

    def expected():
        student, teacher = training_copy(NET), training_copy(NET)
        optimizer = sgd(student.parameters(), LR)
        for batch in BATCHES:
            target = ((teacher(batch + 0.5) + teacher(batch + 1.5)) / 2 if limit else teacher(batch)).detach()
            descend(optimizer, F.cross_entropy(student(batch), target.softmax(1)))
            for s, t, source in zip(
                student.parameters(), teacher.parameters(), NET.parameters(), strict=True
            ):
                t.data = 0.7 * t.data + 0.3 * s.data
                s.data = source.data.clone() if restore else s.data
            yield target

    options = {"confidence_limit": limit, "restore": restore, "augmentations": 2, "teacher_momentum": 0.7}
    assert_follows(adapt(NET, "cotta", **options, **SGD), BATCHES, expected())


def test_rotta_learns_from_a_balanced_memory(monkeypatch):
    monkeypatch.setattr("acclimate.methods.rotta.cotta_view", distort)
    capacity, memory = 10, []

    def robust(layer, x):
        mean, variance = layer.running_mean, layer.running_var
        if layer.training:
            mean, variance = (0.95 * a + 0.05 * b for a, b in zip((mean, variance), moments(x), strict=True))
            layer.running_mean, layer.running_var = mean.detach(), variance.detach()
        return standardise(x, mean, variance)

    def score(item):
        return 1 / (1 + math.exp(-item["age"] / capacity)) + item["entropy"] / LN_K

    def offer(new):
        sizes = [sum(item["label"] == label for item in memory) for label in range(CLASSES)]
        under_quota = sizes[new["label"]] < capacity / CLASSES
        if under_quota and len(memory) < capacity:
            memory.append(new)
            return
        fullest = [label for label in range(CLASSES) if sizes[label] == max(sizes)]
        rivals = [
            i
            for i, item in enumerate(memory)
            if item["label"] in (fullest if under_quota else [new["label"]])
        ]
        worst = max(rivals, key=lambda i: score(memory[i]))
        if score(new) < score(memory[worst]):
            memory[worst] = new

    def expected():
        student, teacher = (replace_batch_norm(training_copy(NET), robust) for _ in range(2))
        optimizer, seen = torch.optim.Adam(affine(student), 0.05), 0
        for batch in BATCHES:
            logits = teacher.eval()(batch).detach()
            for image, row, h in zip(batch, logits, entropy(logits).tolist(), strict=True):
                offer({"image": image, "label": int(row.argmax()), "entropy": h, "age": 0})
                for item in memory:
                    item["age"] += 1
                seen += 1
                if seen % capacity == 0:
                    x = torch.stack([item["image"] for item in memory])
                    weights = torch.tensor([-item["age"] / capacity for item in memory]).sigmoid()
                    target = teacher.train()(x).softmax(1).detach()
                    descend(
                        optimizer,
                        (weights * F.cross_entropy(student(distort(x)), target, reduction="none")).mean(),
                    )
                    for s, t in zip(affine(student), affine(teacher), strict=True):
                        t.data = 0.7 * t.data + 0.3 * s.data
            yield logits

    assert_follows(adapt(NET, "rotta", capacity=capacity, lr=0.05, teacher_momentum=0.7), BATCHES, expected())


def test_sar_starts_afresh_when_its_loss_collapses():
    adapter = adapt(NET, "sar", reset_below=LN_K, **SGD)
    assert_follows(adapter, BATCHES, map(training_copy(NET), BATCHES))
    assert adapter.status.resets == adapter.status.updates == len(BATCHES)


def test_sar_forgets_its_momentum_and_average_in_a_reset():
    def run(batches):
        adapter = adapt(NET, "sar", reset_below=0.15, **SGD)
        return [(adapter(batch), adapter.status.resets) for batch in batches]

    batches = stream(24)
    whole = run(batches)
    after = [resets for _, resets in whole].index(1) + 1
    assert 1 < after < 20
    for (logits, resets), (fresh, fresh_resets) in zip(whole[after:], run(batches[after:]), strict=True):
        assert torch.equal(logits, fresh) and resets == fresh_resets + 1


@pytest.mark.parametrize("method", ["sar", "eata", "bot", "deyo"])
def test_an_empty_selection_takes_no_momentum_step(method):
    net, images = tiny_net(norm=group_norm), torch.cat(stream(16))
    ranked = images[entropy(net(images)).argsort()]
    extra = {"least_drop": -1} if method == "deyo" else {}
    adapter = adapt(net, method, entropy_limit=0.3, **extra, optimizer="sgd", lr=0.01)
    adapter(ranked[:8])
    with adapter.paused():
        before = adapter(BATCHES[1])
    adapter(ranked[-2:])
    with adapter.paused():
        assert torch.equal(adapter(BATCHES[1]), before)
    assert adapter.status.updates == 1


def renormalising(net):
    def renormalise(layer, x):
        mean, variance = moments(x)
        sigma = (variance + 1e-5).sqrt()
        slow_mean, slow_sigma = getattr(layer, "slow", (mean.detach(), sigma.detach()))
        r, d = sigma.detach() / slow_sigma, (mean.detach() - slow_mean) / slow_sigma
        layer.slow = 0.95 * slow_mean + 0.05 * mean.detach(), 0.95 * slow_sigma + 0.05 * sigma.detach()
        return column(r) * (x - column(mean)) / column(sigma) + column(d)

    return replace_batch_norm(net, renormalise)


@pytest.mark.parametrize("loss", ["entropy", "weighted_entropy", "pseudo_label"])
def test_delta_and_its_variants(loss):
    def expected():
        net = renormalising(training_copy(NET))
        optimizer, z = sgd(affine(net), LR), torch.full((CLASSES,), 1 / CLASSES)
        for batch in BATCHES:
            logits = net(batch)
            h, p = entropy(logits), logits.softmax(1).detach()
            w = 1 / z[p.argmax(1)]
            w = len(batch) * w / w.sum()
            losses = {
                "entropy": w * h,
                "weighted_entropy": (w * (0.5 * LN_K - h.detach()).exp() * h)[h < 0.5 * LN_K],
                "pseudo_label": (w * F.cross_entropy(logits, p.argmax(1), reduction="none"))[p.amax(1) > 0.4],
            }
            descend(optimizer, losses[loss].mean())
            z = 0.5 * z + 0.5 * p.mean(0)
            yield logits

    assert_follows(adapt(NET, "delta", loss=loss, class_momentum=0.5, **SGD), BATCHES, expected())


def test_near_identical_first_frames_do_not_blow_up_renormalisation():
    net = torch.nn.Sequential(NET[:-1], torch.nn.BatchNorm1d(6, momentum=1.0), NET.fc)
    net = training_copy(net)
    net(BATCHES[0])
    adapter = adapt(net.eval(), "delta", lr=0)
    adapter(BATCHES[1][:1] + 0.01 * BATCHES[2])
    assert adapter(BATCHES[3]).abs().max() < 5 * net(BATCHES[3]).abs().max()


NO_TRICKS = {"renormalise": False, "rebalance": False, "select": False, "temperature": 1.0}
TRICKS = {"renormalise": True, "rebalance": True, "select": True, "temperature": 1.2}


def bot_by_hand(batches, renormalise, rebalance, select, temperature, buffer=2):
    net = renormalising(training_copy(NET)) if renormalise else training_copy(NET)
    optimizer, z, earlier = sgd(affine(net), LR), torch.full((CLASSES,), 1 / CLASSES), [0.0] * (buffer - 1)
    for batch in batches:
        logits = net(batch)
        h, p = entropy(logits / temperature), (logits / temperature).softmax(1).detach()
        w = 1 / z[p.argmax(1)]
        if len(batch) == 1:
            w, earlier = w / (w + sum(earlier)), [*earlier, w][1:]
        else:
            w = w / w.mean()
        kept = h < (0.7 * LN_K if select else math.inf)
        if kept.any():
            descend(optimizer, (w * h if rebalance else h)[kept].mean())
        z = 0.95 * z + 0.05 * p.mean(0)
        yield logits


@pytest.mark.parametrize("tricks", [*({name: on} for name, on in TRICKS.items()), TRICKS], ids="+".join)
def test_each_trick_of_bot(tricks):
    expected = list(bot_by_hand(BATCHES, **NO_TRICKS | tricks))
    assert_follows(adapt(NET, "bot", **NO_TRICKS | tricks, **SGD), BATCHES, expected)
    assert (expected[-1] - list(bot_by_hand(BATCHES, **NO_TRICKS))[-1]).abs().max() > 0.01


@pytest.mark.parametrize("buffer", [1, 2, 4])
def test_bot_weighs_a_single_image_against_those_before(buffer):
    singles, tricks = BATCHES[0][:8].split(1), TRICKS | {"select": False, "buffer": buffer}
    assert_follows(adapt(NET, "bot", **tricks, **SGD), singles, bot_by_hand(singles, **tricks))
