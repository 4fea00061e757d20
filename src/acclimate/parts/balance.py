"""Dynamic online reweighting (DOT): samples of often-predicted classes count for less."""

import torch
from torch import Tensor, nn


class ClassBalance(nn.Module):
    frequency: Tensor
    earlier: Tensor

    def __init__(self, classes: int, momentum: float, buffer: int = 1) -> None:
        super().__init__()
        self._momentum = momentum
        self.register_buffer("frequency", torch.full((classes,), 1 / classes))
        self.register_buffer("earlier", torch.zeros(buffer - 1))

    def weigh(self, logits: Tensor) -> Tensor:
        """Weights with a mean of 1, after which the class frequencies take in the batch.

        A lone sample is weighed against the `buffer` − 1 before it, so its weight is about 1/buffer.
        """
        p = logits.detach().softmax(1)
        raw = 1 / (self.frequency[p.argmax(1)] + 1e-12)
        self.frequency.lerp_(p.mean(0), 1 - self._momentum)
        if len(raw) > 1:
            return raw / raw.mean()
        window = torch.cat([self.earlier, raw])
        self.earlier.copy_(window[1:])
        return raw / window.sum()
