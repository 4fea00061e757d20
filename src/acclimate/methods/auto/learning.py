"""Gradient steps that mean the same at any batch size, and stop when the classes are out of balance."""

import torch
from torch import Tensor, nn

from acclimate.engine.network import Network
from acclimate.methods.auto.spread import evenness
from acclimate.methods.base import standard_rate
from acclimate.parts.learner import Learner
from acclimate.parts.losses import soft_likelihood_ratio
from acclimate.parts.masks import known_empty

IMAGES_PER_STEP = 48
SOURCE_PULL = 0.01


class Learning(nn.Module):
    """Sharpen confident predictions by training scales and shifts, always drifting back to the source."""

    def __init__(self, network: Network, lr: float | None) -> None:
        super().__init__()
        small = network.profile.small_images
        self.learner = Learner(network, network.affine_names(), "adam" if small else "nesterov")
        self._rate = 2 * standard_rate(network, self.learner.optimizer, 64) if lr is None else lr
        self.gradient = nn.Buffer(torch.zeros_like(self.learner.values))
        #: The weight behind `gradient`, and the images.
        self.pending = nn.Buffer(torch.zeros(2))

    def learn(self, logits: Tensor, counts: Tensor, images: int) -> None:
        """Learn from the network's own `logits`. `counts` are of recent predictions, by class."""
        if logits.requires_grad:
            confidence, labels = logits.detach().softmax(1).max(1)
            balance, share = evenness(counts), images / len(logits)  # of an image, when rows are pixels
            rarity = (counts.mean().clamp_min(2) / counts[labels]).clamp(max=1)
            weights = balance * share * confidence**2 * rarity
            self.gradient.add_(self.learner.gradient(weights @ soft_likelihood_ratio(logits)))
            self.pending.add_(torch.stack([weights.sum(), balance * images]))
            due = self.pending[1] >= IMAGES_PER_STEP
            if not known_empty(due):
                self.learner.apply_gradient(self.gradient / self.pending[0].clamp_min(1), self._rate, due)
                self.gradient.mul_(~due)
                self.pending.mul_(~due)
        self.learner.values.lerp_(self.learner.source, 1 - (1 - SOURCE_PULL) ** (images / 64))
