"""Blurs."""

from collections.abc import Iterable
from functools import lru_cache

import cv2
import numpy as np
from numpy.random import Generator

from acclimate.data.corruptions.filters import each_image, gaussian, streak, sum_of_zooms, to_bytes


def gaussian_blur(images: np.ndarray, _: Iterable[Generator], sigma: float) -> np.ndarray:
    return np.stack([gaussian(image, sigma) for image in images])


@lru_cache
def _disk(radius: float, sigma: float) -> np.ndarray:
    reach = max(8, int(radius))
    disk = (np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1]) <= radius).astype(np.float32)
    kernel = cv2.GaussianBlur(disk / disk.sum(), (3, 3) if radius <= 8 else (5, 5), sigma)
    used = kernel.max(axis=0) > 1e-9  # a smaller kernel is far quicker
    return kernel[used][:, used]


def defocus_blur(images: np.ndarray, _: Iterable[Generator], radius: float, sigma: float) -> np.ndarray:
    return np.stack([cv2.filter2D(image, cv2.CV_32F, _disk(radius, sigma)) for image in images])


def sweep_sources(offsets: np.ndarray, reach: int) -> np.ndarray:
    """For each pixel, whose value it holds after one sweep of glass blur with these 2 x H x W offsets.

    The sweep runs from the last pixel to the first, copying a neighbour's current value. A neighbour
    later in the image has been visited already, so the copies form chains, followed here all at once.
    """
    _, height, width = offsets.shape
    pixels = np.arange(height * width, dtype=np.int32)
    steps = np.zeros((height, width), np.int32)
    inside = np.s_[reach + 1 : max(height - reach + 1, 0), reach + 1 : max(width - reach + 1, 0)]
    steps[inside] = offsets[0][inside] * width + offsets[1][inside]
    neighbours = pixels + steps.ravel()
    chain = np.maximum(neighbours, pixels)
    while not np.array_equal(further := chain[chain], chain):
        chain = further
    return neighbours[chain]


@each_image
def glass_blur(image: np.ndarray, random: Generator, sigma: float, reach: int, sweeps: int) -> np.ndarray:
    pixels = to_bytes(gaussian(image, sigma)).reshape(-1, 3)
    for offsets in random.integers(-reach, reach, (sweeps, 2, *image.shape[:2]), np.int32):
        pixels = pixels.take(sweep_sources(offsets, reach), axis=0)
    return gaussian(pixels.reshape(image.shape), sigma)


@each_image
def motion_blur(image: np.ndarray, random: Generator, radius: int, sigma: float) -> np.ndarray:
    return streak(image, radius, sigma, random.uniform(-45, 45))


def zoom_blur(images: np.ndarray, _: Iterable[Generator], last: float, step: float) -> np.ndarray:
    # The benchmark's factors come from arange, and its rounding errors decide some crop sizes.
    factors = np.arange(1, last + step / 2, step).tolist()
    return (images + sum_of_zooms(images, factors)) / (len(factors) + 1)
