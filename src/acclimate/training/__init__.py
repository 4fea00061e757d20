"""Source-time training, with the heads and summaries that some methods need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acclimate.training.preparation import prepare as prepare
    from acclimate.training.trainer import train as train

# Resolved on first use: adapting a prepared model should not load the dataset readers and model libraries.
_HOMES = {"prepare": "preparation", "train": "trainer"}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
