"""Drift for models without BatchNorm, which keep no record of their source data."""

import torch
from torch import Tensor, nn

from acclimate.methods.auto import signature
from acclimate.parts.statistics import RECENT_IMAGES, divergence


class InputDrift(nn.Module):
    """How far the signatures of recent images are from those of the first `RECENT_IMAGES`."""

    def __init__(self) -> None:
        super().__init__()
        #: Means and mean squares.
        self.first = nn.Buffer(torch.zeros(2, signature.LENGTH))
        self.recent = nn.Buffer(torch.zeros(2, signature.LENGTH))
        self.images = nn.Buffer(torch.zeros(()))

    def follow(self, signatures: Tensor) -> None:
        starting = self.images < RECENT_IMAGES
        self.images.clamp_(max=RECENT_IMAGES).add_(len(signatures))
        self.recent.lerp_(torch.stack([signatures, signatures**2]).mean(1), len(signatures) / self.images)
        self.first.copy_(self.recent.where(starting, self.first))

    def value(self) -> float:
        now, then = ((mean, (squares - mean**2).clamp_min(0)) for mean, squares in (self.recent, self.first))
        return float(divergence(*now, *then))
