"""Labelled datasets, by name or by path, and their shifted copies."""

from acclimate.data.datasets.imageset import ImageSet, Prepare, from_arrays
from acclimate.data.datasets.loading import DATASETS, load_dataset, load_shift

__all__ = ["DATASETS", "ImageSet", "Prepare", "from_arrays", "load_dataset", "load_shift"]
