"""Ways to order labelled images. Each returns positions into `labels`."""

import numpy as np
from numpy.random import Generator


def _by_class(labels: np.ndarray, random: Generator) -> list[np.ndarray]:
    """The positions of each class that occurs, with classes and positions in random order."""
    shuffled = random.permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    classes = np.split(grouped, np.flatnonzero(np.diff(labels[grouped])) + 1)
    return [classes[k] for k in random.permutation(len(classes))]


def _shuffle_pieces(pieces: list[np.ndarray], random: Generator) -> np.ndarray:
    return np.concatenate([pieces[k] for k in random.permutation(len(pieces))])


def class_sorted(labels: np.ndarray, random: Generator) -> np.ndarray:
    """One class after another."""
    return np.concatenate(_by_class(labels, random))


def dirichlet(labels: np.ndarray, random: Generator, concentration: float, chunks: int) -> np.ndarray:
    """DELTA's order: each class is split over chunks in Dirichlet shares; a chunk is a series of runs."""
    pieces = []
    for members in _by_class(labels, random):
        counts = random.multinomial(len(members), random.dirichlet(np.full(chunks, concentration)))
        pieces.append(np.split(members, np.cumsum(counts)[:-1]))
    return np.concatenate([_shuffle_pieces(list(chunk), random) for chunk in zip(*pieces, strict=True)])


def runs(labels: np.ndarray, random: Generator, mean_length: float) -> np.ndarray:
    """Runs of one class with geometric lengths, as in video."""
    pieces = []
    for members in _by_class(labels, random):
        ends = np.flatnonzero(random.random(len(members) - 1) < 1 / mean_length) + 1
        pieces += np.split(members, ends)
    return _shuffle_pieces(pieces, random)


def interrupted(
    labels: np.ndarray, random: Generator, mean_length: float, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Runs broken by single images, and a mask of those that sit alone inside a run of another class."""
    singles, rest = np.split(random.permutation(len(labels)), [int(share * len(labels))])
    rest = rest[runs(labels[rest], random, mean_length)]
    gaps = random.integers(1, max(len(rest), 2), len(singles))
    order = np.insert(rest, gaps, singles)
    scored = np.insert(np.zeros(len(rest), bool), gaps, True)
    before, here, after = labels[order[:-2]], labels[order[1:-1]], labels[order[2:]]
    scored[1:-1] &= (before == after) & (here != before) & ~scored[:-2] & ~scored[2:]
    return order, scored


def label_shift(labels: np.ndarray, random: Generator, ratio: float, period: int | None) -> np.ndarray:
    """SAR's order: one period per class, in which it is `ratio` times as likely as each other class."""
    classes = _by_class(labels, random)
    count = len(classes)
    leaders = np.repeat(np.arange(count), period or max(len(labels) // count, 1))
    # The leader's extra weight, ratio - 1, lies on top of a uniform draw.
    uniform = random.random(len(leaders)) < count / (ratio + count - 1)
    drawn = np.where(uniform, random.integers(count, size=len(leaders)), leaders)
    sizes = np.array([len(members) for members in classes])
    return np.concatenate(classes)[(np.cumsum(sizes) - sizes)[drawn] + random.integers(sizes[drawn])]


def skewed(labels: np.ndarray, random: Generator, major: int, share: float) -> np.ndarray:
    """Half as many images, `share` of them from class `major`, whose images repeat as needed."""
    common, rare = (random.permutation(np.flatnonzero(mask)) for mask in (labels == major, labels != major))
    length = max(len(labels) // 2, 1)
    repeated = np.resize(common, round(share * length))
    return random.permutation(np.concatenate([repeated, rare[: length - len(repeated)]]))


def long_tailed(labels: np.ndarray, random: Generator, ranking: np.ndarray, ratio: float) -> np.ndarray:
    """A shuffled subset: the share kept of each class falls geometrically along `ranking` to 1 / ratio."""
    shares = dict(zip(ranking, np.logspace(0, -1, len(ranking), base=ratio), strict=True))
    kept = [
        members[: max(round(len(members) * shares[labels[members[0]]]), 1)]
        for members in _by_class(labels, random)
    ]
    return random.permutation(np.concatenate(kept))
