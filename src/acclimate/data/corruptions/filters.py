"""Operations that several corruptions share. Pixels are float32 on a scale of 0 to 255."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, wraps

import cv2
import numpy as np
from numpy.random import Generator
from scipy import sparse

# Takes N x H x W x 3 bytes, a generator for each image, then its constants.
Corruption = Callable[..., np.ndarray]


def each_image(function: Callable[..., np.ndarray]) -> Corruption:
    """Make a corruption from a function of one image and its generator."""

    @wraps(function)
    def batched(images: np.ndarray, randoms: Iterable[Generator], *constants: float) -> np.ndarray:
        return np.stack([function(*pair, *constants) for pair in zip(images, randoms, strict=True)])

    return batched


def to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Clip and truncate, as the benchmark does; the nudge stops float32 error from dropping a level."""
    return pixels if pixels.dtype == np.uint8 else np.clip(pixels + 1e-3, 0, 255).astype(np.uint8)


def normal(random: Generator, shape: Sequence[int], mean: float, deviation: float) -> np.ndarray:
    return mean + deviation * random.standard_normal(shape, np.float32)


def gaussian(
    image: np.ndarray, sigma: float, cut: float = 4, border: int = cv2.BORDER_REPLICATE
) -> np.ndarray:
    side = 2 * int(cut * sigma + 0.5) + 1
    return cv2.GaussianBlur(image.astype(np.float32, copy=False), (side, side), sigma, borderType=border)


@lru_cache
def _streak_weights(radius: int, sigma: float) -> list[float]:
    weights = np.exp(-(np.arange(2 * radius + 1) ** 2) / (2 * sigma**2))
    weights = weights[weights > 1e-4]  # the rest move a pixel by a hundredth of a level
    return (weights / weights.sum()).tolist()


def streak(image: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """ImageMagick's one-sided motion blur."""
    weights = _streak_weights(radius, sigma)
    margin, (height, width) = len(weights), image.shape[:2]
    padded = cv2.copyMakeBorder(image.astype(np.float32), *[margin] * 4, cv2.BORDER_REPLICATE)
    down, across = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    total = np.zeros(image.shape, np.float32)
    for tap, weight in enumerate(weights):
        top, left = margin + round(tap * down), margin + round(tap * across)
        cv2.scaleAdd(padded[top : top + height, left : left + width], weight, total, total)
    return total


@lru_cache(maxsize=256)
def _zoom_matrix(side: int, factor: float) -> sparse.csr_array:
    """Along one axis: enlarge the central ceil(side / factor) pixels linearly, and trim to `side`."""
    kept = math.ceil(side / factor)
    enlarged = round(kept * factor)
    places = np.linspace(0, kept - 1, enlarged)[(enlarged - side) // 2 :][:side] + (side - kept) // 2
    low = np.floor(places).astype(int)
    weights = np.concatenate([1 - (places - low), places - low]).astype(np.float32)
    columns = np.concatenate([low, np.minimum(low + 1, side - 1)])
    return sparse.csr_array((weights, (np.tile(np.arange(side), 2), columns)), shape=(side, side))


def sum_of_zooms(images: np.ndarray, factors: Iterable[float]) -> np.ndarray:
    """Zoom a batch about its centre by each factor, and add up the results."""
    count, height, width = images.shape[:3]
    # With the batch innermost, each step is a sparse product over long rows.
    rows = np.ascontiguousarray(np.moveaxis(images, 0, 2), np.float32).reshape(height, -1)
    total = np.zeros((width, images.size // width), np.float32)
    for factor in factors:
        taller = (_zoom_matrix(height, factor) @ rows).reshape(height, width, -1)
        total += _zoom_matrix(width, factor) @ taller.swapaxes(0, 1).reshape(width, -1)
    return total.reshape(width, height, count, *images.shape[3:]).swapaxes(0, 2)
