"""Source-time training, with the heads and summaries that some methods need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acclimate.training.trainer import train

__all__ = ["prepare", "train"]


def __getattr__(name: str) -> Any:
    # On first use only: adapting a prepared model should not load the dataset readers and model libraries.
    if name == "train":
        return import_module("acclimate.training.trainer").train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
