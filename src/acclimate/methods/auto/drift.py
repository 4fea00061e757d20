"""Drift and changes of input for models without BatchNorm, which keep no record of their source data."""

import torch
from torch import Tensor, nn

from acclimate.methods.auto import signature
from acclimate.parts.statistics import RECENT_IMAGES, divergence

_LATEST_IMAGES = 32
#: Shuffled images of one shift or of many stay under 0.3.
_CHANGE = 0.5


class Moments(nn.Module):
    """The means and mean squares of about the last `span` signatures."""

    def __init__(self, span: int) -> None:
        super().__init__()
        self._span = span
        self.values = nn.Buffer(torch.zeros(2, signature.LENGTH))
        self.images = nn.Buffer(torch.zeros(()))

    def follow(self, signatures: Tensor) -> None:
        self.images.clamp_(max=self._span).add_(len(signatures))
        self.values.lerp_(torch.stack([signatures, signatures**2]).mean(1), len(signatures) / self.images)


class InputDrift(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Buffer(torch.zeros(2, signature.LENGTH))
        self.recent, self.since_change = Moments(RECENT_IMAGES), Moments(RECENT_IMAGES)
        self.latest = Moments(_LATEST_IMAGES)

    def follow(self, signatures: Tensor) -> Tensor:
        """Take in a batch, and say whether the input has just changed."""
        starting = self.recent.images < RECENT_IMAGES
        for moments in (self.recent, self.latest):
            moments.follow(signatures)
        self.first.copy_(self.recent.values.where(starting, self.first))
        known = self.since_change.images >= _LATEST_IMAGES
        changed = known & (_apart(self.latest.values, self.since_change.values) > _CHANGE)
        self.since_change.images.mul_(~changed)
        self.since_change.follow(signatures)
        self.latest.images.mul_(~changed)
        return changed

    def value(self) -> float:
        """How far the signatures of recent images are from those of the first `RECENT_IMAGES`."""
        return float(_apart(self.recent.values, self.first))


def _apart(one: Tensor, other: Tensor) -> Tensor:
    now, then = ((mean, (squares - mean**2).clamp_min(0)) for mean, squares in (one, other))
    return divergence(*now, *then)
