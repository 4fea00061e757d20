"""Adapting a classifier to a user's own images, and writing down what it makes of each."""

from acclimate.predict.run import Summary, predict
from acclimate.predict.settings import Settings

__all__ = ["Settings", "Summary", "predict"]
