"""Finding a dataset and the copy of it under a shift."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from acclimate.data.datasets.imageset import ArrayReader, ImageSet, Prepare
from acclimate.data.datasets.local import read_path
from acclimate.data.seeding import generator
from acclimate.errors import AcclimateError


def load_dataset(name_or_path: str | Path, split: str = "test") -> ImageSet:
    path = Path(name_or_path).expanduser()
    if not path.exists():
        raise AcclimateError(f"There is no dataset {str(name_or_path)!r}; give an .npz file or a folder.")
    return read_path(path, split)


def load_shift(
    dataset: str | Path,
    shift: str,
    severity: int = 5,
    *,
    limit: int | None = None,
    seed: int = 0,
    prepare: Prepare | None = None,
) -> ImageSet:
    """The test images of `dataset` under `shift`, which is "clean" or a corruption."""
    from acclimate.data.corruptions import corrupt

    images = load_dataset(dataset)
    if limit is not None and limit < len(images):
        images = images.subset(np.sort(generator(seed, f"subset {shift}").permutation(len(images))[:limit]))
    if shift == "clean":
        return images
    pixels = corrupt(images.read(slice(None), prepare), shift, severity, seed)
    return replace(
        images,
        reader=ArrayReader(pixels),
        rows=np.arange(len(images)),
        origin="generated",
        cropped=bool(prepare),
    )
