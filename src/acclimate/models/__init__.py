"""Classifiers by name, each with its preprocessing and class names."""

from acclimate.models.architectures import ARCHITECTURES
from acclimate.models.classifier import Classifier, Preprocessing
from acclimate.models.loading import load_model, new_model

__all__ = ["ARCHITECTURES", "Classifier", "Preprocessing", "load_model", "new_model"]
