"""Changes of colour, geometry and encoding."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from acclimate.data.corruptions.filters import each_image, gaussian


def _adjust_hsv(images: np.ndarray, channel: int, gain: float, offset: float) -> np.ndarray:
    hsv = cv2.cvtColor(np.concatenate(images) / np.float32(255), cv2.COLOR_RGB2HSV)
    hsv[..., channel] = np.clip(gain * hsv[..., channel] + offset, 0, 1)
    return 255 * cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).reshape(images.shape)


def brightness(images: np.ndarray, _: Iterable[Generator], offset: float) -> np.ndarray:
    return _adjust_hsv(images, 2, 1, offset)


def saturate(images: np.ndarray, _: Iterable[Generator], gain: float, offset: float) -> np.ndarray:
    return _adjust_hsv(images, 1, gain, offset)


def contrast(images: np.ndarray, _: Iterable[Generator], gain: float) -> np.ndarray:
    means = np.array([cv2.mean(image)[:3] for image in images], np.float32)[:, None, None]
    return np.float32(gain) * images + (1 - gain) * means


@each_image
def elastic_transform(
    image: np.ndarray, random: Generator, strength: float, sigma: float, jitter: float, unit: int, side: int
) -> np.ndarray:
    """The three lengths are in `unit` pixels, for images of `side` pixels; they shrink for smaller images."""
    height, width = image.shape[:2]
    scale = unit * min(1, height / side, width / side)
    reach = max(min(height, width) // 3, 1)
    anchors = np.array([[1, 1], [1, -1], [-1, -1]]) * reach + [width // 2, height // 2]
    moved = anchors + random.uniform(-jitter * scale, jitter * scale, (3, 2))
    affine = cv2.getAffineTransform(anchors.astype(np.float32), moved.astype(np.float32))
    warped = cv2.warpAffine(
        image.astype(np.float32), affine, (width, height), borderMode=cv2.BORDER_REFLECT_101
    )
    field = 2 * random.random((height, width, 2), np.float32) - 1
    places = strength * scale * gaussian(field, sigma * scale, cut=3, border=cv2.BORDER_REFLECT)
    places[..., 0] += np.arange(width, dtype=np.float32)
    places[..., 1] += np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(warped, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def pixelate(images: np.ndarray, _: Iterable[Generator], scale: float) -> np.ndarray:
    height, width = images.shape[1:3]
    small, box = (max(int(width * scale), 1), max(int(height * scale), 1)), Image.Resampling.BOX
    return np.stack(
        [
            np.asarray(Image.fromarray(image).resize(small, box).resize((width, height), box))
            for image in images
        ]
    )


def jpeg_compression(images: np.ndarray, _: Iterable[Generator], quality: int) -> np.ndarray:
    bgr = (cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in images)
    files = (cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1] for image in bgr)
    return np.stack([cv2.cvtColor(cv2.imdecode(file, cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB) for file in files])
