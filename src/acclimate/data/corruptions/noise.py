"""Noise, drawn apart for each channel of each pixel."""

import numpy as np
from numpy.random import Generator

from acclimate.data.corruptions.filters import each_image, normal


@each_image
def gaussian_noise(image: np.ndarray, random: Generator, sigma: float) -> np.ndarray:
    return image + normal(random, image.shape, 0, 255 * sigma)


@each_image
def shot_noise(image: np.ndarray, random: Generator, photons: float) -> np.ndarray:
    return random.poisson(image * (photons / 255)).astype(np.float32) * (255 / photons)


@each_image
def impulse_noise(image: np.ndarray, random: Generator, share: float) -> np.ndarray:
    draws = random.random(image.shape, np.float32)
    return np.where(draws < share, (draws < share / 2) * np.uint8(255), image)


@each_image
def speckle_noise(image: np.ndarray, random: Generator, sigma: float) -> np.ndarray:
    return image * normal(random, image.shape, 1, sigma)
