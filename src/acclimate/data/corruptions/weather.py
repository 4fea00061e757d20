"""Snow, frost, fog and spatter."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from acclimate.data.corruptions.filters import each_image, gaussian, normal, streak, sum_of_zooms, to_bytes
from acclimate.data.downloads import Download, obtain

_FROST_HOME = (
    "https://raw.githubusercontent.com/hendrycks/robustness/"
    "8190fe329f5f072a06e3a2aea02bb5dda69aed9f/ImageNet-C/create_c"
)
# There is a sixth photograph, which the benchmark never draws.
FROST_TEXTURES = (
    Download(f"{_FROST_HOME}/frost1.png", "6ead634ace1f366d77e87078b465863c"),
    Download(f"{_FROST_HOME}/frost2.png", "98f0d2b1d74a048d3bc9c7ecfd886939"),
    Download(f"{_FROST_HOME}/frost3.png", "b3ed8eb147824261888e730f916c0d8b"),
    Download(f"{_FROST_HOME}/frost4.jpg", "d70b9d6aa0b1fe7bd8133b113787e078"),
    Download(f"{_FROST_HOME}/frost5.jpg", "50984ae2c871b7df2c28f1d71ca460a0"),
)
_LARGEST_FOG_MAP = 1024  # finer detail than this is fainter than one grey level
_MUD = np.array([63, 42, 20], np.float32)
_WATER = np.array([175, 238, 238], np.float32)
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32)


def snow(
    images: np.ndarray,
    randoms: Iterable[Generator],
    mean: float,
    deviation: float,
    zoom: float,
    threshold: float,
    radius: int,
    sigma: float,
    clear: float,
) -> np.ndarray:
    randoms = list(randoms)
    layers = sum_of_zooms(np.stack([normal(r, images.shape[1:3], mean, deviation) for r in randoms]), [zoom])
    layers = to_bytes(255 * layers * (layers >= threshold))
    flakes = np.stack(
        [streak(layer, radius, sigma, r.uniform(-135, -45)) for layer, r in zip(layers, randoms, strict=True)]
    )
    pixels = images.astype(np.float32)
    grey = 0.299 * pixels[..., 0] + 0.587 * pixels[..., 1] + 0.114 * pixels[..., 2]
    whitened = np.maximum(pixels, (1.5 * grey + 127.5)[..., None])
    return clear * pixels + (1 - clear) * whitened + (flakes + flakes[:, ::-1, ::-1])[..., None]


@lru_cache(maxsize=16)
def _texture(path: Path, scale: float) -> np.ndarray:
    with Image.open(path) as photograph:
        return cv2.resize(np.asarray(photograph.convert("RGB")), None, fx=scale, fy=scale)


def _random_patch(texture: np.ndarray, random: Generator, height: int, width: int) -> np.ndarray:
    """A random crop, enlarged if the texture is too small."""
    shrink = min(1, texture.shape[0] / height, texture.shape[1] / width)
    rows, columns = max(int(height * shrink), 1), max(int(width * shrink), 1)
    top = random.integers(max(texture.shape[0] - rows, 1))
    left = random.integers(max(texture.shape[1] - columns, 1))
    return cv2.resize(texture[top : top + rows, left : left + columns], (width, height))


def frost(
    images: np.ndarray, randoms: Iterable[Generator], clear: float, icy: float, scale: float
) -> np.ndarray:
    textures = [_texture(obtain("frost", download), scale) for download in FROST_TEXTURES]
    patches = [_random_patch(textures[r.integers(len(textures))], r, *images.shape[1:3]) for r in randoms]
    return np.float32(clear) * images + np.float32(icy) * np.stack(patches)


def _plasma(randoms: Iterable[Generator], side: int, decay: float) -> np.ndarray:
    """A wrapping diamond-square map for each generator, scaled to run from 0 to 1."""
    maps = np.stack([2 * random.random((side, side), np.float32) - 1 for random in randoms])
    maps[:, 0, 0] = 0
    step, roughness = side, 1.0
    while step > 1:
        half = step // 2
        corners, centres = maps[:, ::step, ::step], maps[:, half::step, half::step]
        below, beside = corners + np.roll(corners, -1, 1), corners + np.roll(corners, -1, 2)
        # Each point still holds its own uniform draw when its turn comes.
        centres[:] = roughness * centres + (below + np.roll(below, -1, 2)) / 4
        tops, lefts = maps[:, ::step, half::step], maps[:, half::step, ::step]
        tops[:] = roughness * tops + (beside + centres + np.roll(centres, 1, 1)) / 4
        lefts[:] = roughness * lefts + (below + centres + np.roll(centres, 1, 2)) / 4
        step, roughness = half, roughness / decay**2
    maps -= maps.min(axis=(1, 2), keepdims=True)
    return maps / maps.max(axis=(1, 2), keepdims=True)


def fog(images: np.ndarray, randoms: Iterable[Generator], density: float, decay: float) -> np.ndarray:
    height, width = images.shape[1:3]
    covering = 1 << max(height - 1, width - 1, 1).bit_length()
    side = min(covering, _LARGEST_FOG_MAP)
    rows, columns = (max(length * side // covering, 1) for length in (height, width))
    randoms = list(randoms)
    group = _LARGEST_FOG_MAP**2 // side**2  # a thin image's square map is far larger than the image
    clouds = [
        cv2.resize(cloud[:rows, :columns], (width, height))
        for start in range(0, len(randoms), group)
        for cloud in _plasma(randoms[start : start + group], side, decay)
    ]
    brightest = images.max(axis=(1, 2, 3), keepdims=True) / np.float32(255)
    return (images + 255 * density * np.stack(clouds)[..., None]) * (brightest / (brightest + density))


def _water_gloss(liquid: np.ndarray) -> np.ndarray:
    """The highlights of drops of water, from 0 to 1."""
    distance = cv2.distanceTransform(255 - cv2.Canny(liquid, 50, 150), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(np.minimum(distance, 20), (3, 3)).astype(np.uint8))
    gloss = liquid * cv2.blur(cv2.filter2D(relief, cv2.CV_8U, _EMBOSS), (3, 3)).astype(np.float32)
    return gloss / max(gloss.max(), 1)


@each_image
def spatter(
    image: np.ndarray,
    random: Generator,
    mean: float,
    deviation: float,
    sigma: float,
    threshold: float,
    strength: float,
    muddy: bool,
) -> np.ndarray:
    liquid = gaussian(normal(random, image.shape[:2], mean, deviation), sigma)
    wet = liquid > threshold
    if not muddy:
        return image + strength * _water_gloss(to_bytes(255 * liquid * wet))[..., None] * _WATER
    cover = gaussian(wet, strength)
    return image + (cover * (cover >= 0.8))[..., None] * (_MUD - image)
