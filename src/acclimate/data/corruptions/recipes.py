"""The constants of Hendrycks and Dietterich (2019) for severities 1 to 5, in the benchmark's order."""

from collections.abc import Sequence
from typing import NamedTuple

from acclimate.data.corruptions import blur, digital, noise, weather
from acclimate.data.corruptions.filters import Corruption


class Recipe(NamedTuple):
    function: Corruption
    cifar: Sequence[float | tuple[float, ...]]
    imagenet: Sequence[float | tuple[float, ...]]


RECIPES = {
    "gaussian_noise": Recipe(
        noise.gaussian_noise,
        cifar=[0.04, 0.06, 0.08, 0.09, 0.1],
        imagenet=[0.08, 0.12, 0.18, 0.26, 0.38],
    ),
    "shot_noise": Recipe(
        noise.shot_noise,
        cifar=[500, 250, 100, 75, 50],
        imagenet=[60, 25, 12, 5, 3],
    ),
    "impulse_noise": Recipe(
        noise.impulse_noise,
        cifar=[0.01, 0.02, 0.03, 0.05, 0.07],
        imagenet=[0.03, 0.06, 0.09, 0.17, 0.27],
    ),
    "defocus_blur": Recipe(
        blur.defocus_blur,
        cifar=[(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
        imagenet=[(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    ),
    "glass_blur": Recipe(
        blur.glass_blur,
        cifar=[(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
        imagenet=[(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    ),
    "motion_blur": Recipe(
        blur.motion_blur,
        cifar=[(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
        imagenet=[(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    ),
    "zoom_blur": Recipe(
        blur.zoom_blur,
        cifar=[(1.06, 0.01), (1.11, 0.01), (1.15, 0.01), (1.2, 0.01), (1.25, 0.01)],
        imagenet=[(1.11, 0.01), (1.15, 0.01), (1.2, 0.02), (1.24, 0.02), (1.3, 0.03)],
    ),
    "snow": Recipe(
        weather.snow,
        cifar=[
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ],
        imagenet=[
            (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
            (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
            (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
            (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
        ],
    ),
    "frost": Recipe(
        weather.frost,
        cifar=[(1, 0.2, 0.2), (1, 0.3, 0.2), (0.9, 0.4, 0.2), (0.85, 0.4, 0.2), (0.75, 0.45, 0.2)],
        imagenet=[(1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)],
    ),
    "fog": Recipe(
        weather.fog,
        cifar=[(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
        imagenet=[(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    ),
    "brightness": Recipe(
        digital.brightness,
        cifar=[0.05, 0.1, 0.15, 0.2, 0.3],
        imagenet=[0.1, 0.2, 0.3, 0.4, 0.5],
    ),
    "contrast": Recipe(
        digital.contrast,
        cifar=[0.75, 0.5, 0.4, 0.3, 0.15],
        imagenet=[0.4, 0.3, 0.2, 0.1, 0.05],
    ),
    "elastic_transform": Recipe(
        digital.elastic_transform,
        cifar=[
            (0, 0, 0.08, 32, 32),
            (0.05, 0.2, 0.07, 32, 32),
            (0.08, 0.06, 0.06, 32, 32),
            (0.1, 0.04, 0.05, 32, 32),
            (0.1, 0.03, 0.03, 32, 32),
        ],
        imagenet=[
            (2, 0.7, 0.1, 244, 224),
            (2, 0.08, 0.2, 244, 224),
            (0.05, 0.01, 0.02, 244, 224),
            (0.07, 0.01, 0.02, 244, 224),
            (0.12, 0.01, 0.02, 244, 224),
        ],
    ),
    "pixelate": Recipe(
        digital.pixelate,
        cifar=[0.95, 0.9, 0.85, 0.75, 0.65],
        imagenet=[0.6, 0.5, 0.4, 0.3, 0.25],
    ),
    "jpeg_compression": Recipe(
        digital.jpeg_compression,
        cifar=[80, 65, 58, 50, 40],
        imagenet=[25, 18, 15, 10, 7],
    ),
    "speckle_noise": Recipe(
        noise.speckle_noise,
        cifar=[0.06, 0.1, 0.12, 0.16, 0.2],
        imagenet=[0.15, 0.2, 0.35, 0.45, 0.6],
    ),
    "gaussian_blur": Recipe(
        blur.gaussian_blur,
        cifar=[0.4, 0.6, 0.7, 0.8, 1],
        imagenet=[1, 2, 3, 4, 6],
    ),
    "spatter": Recipe(
        weather.spatter,
        cifar=[
            (0.62, 0.1, 0.7, 0.7, 0.5, False),
            (0.65, 0.1, 0.8, 0.7, 0.5, False),
            (0.65, 0.3, 1, 0.69, 0.5, False),
            (0.65, 0.1, 0.7, 0.69, 0.6, True),
            (0.65, 0.1, 0.5, 0.68, 0.6, True),
        ],
        imagenet=[
            (0.65, 0.3, 4, 0.69, 0.6, False),
            (0.65, 0.3, 3, 0.68, 0.6, False),
            (0.65, 0.3, 2, 0.68, 0.5, False),
            (0.65, 0.3, 1, 0.65, 1.5, True),
            (0.67, 0.4, 1, 0.65, 1.5, True),
        ],
    ),
    "saturate": Recipe(
        digital.saturate,
        cifar=[(0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)],
        imagenet=[(0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2)],
    ),
}
