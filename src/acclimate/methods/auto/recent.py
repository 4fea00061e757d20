"""A running mean that counts images, not batches."""

import torch
from torch import Tensor, nn

from acclimate.parts.statistics import RECENT_IMAGES


class RecentMean(nn.Module):
    """The mean of about the last `span` rows. It is `initial` until there are any."""

    def __init__(self, initial: Tensor, span: int = RECENT_IMAGES) -> None:
        super().__init__()
        self._span = span
        self.values = nn.Buffer(initial)
        self.images = nn.Buffer(torch.zeros(()))

    def follow(self, rows: Tensor) -> None:
        self.images.clamp_(max=self._span).add_(len(rows))
        self.values.lerp_(rows.mean(0), len(rows) / self.images)

    def restart_if(self, stale: Tensor) -> None:
        """Let the next rows replace all before them."""
        self.images.mul_(~stale)
