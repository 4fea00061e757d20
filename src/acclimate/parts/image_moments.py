"""Each image's mean and mean square per channel, with a backward pass that reads the activations once."""

from typing import Any

import torch
from torch import Tensor

from acclimate.parts.statistics import per_channel


class ImageMoments(torch.autograd.Function):
    """N×C×… activations to N×2×C moments, in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        x = x.float() if x.ndim > 2 else x.float()[..., None]
        plane = tuple(range(2, x.ndim))
        return torch.stack([x.mean(plane), (x * x).mean(plane)], 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        of_mean, of_squares = (gradient / x[0, 0].numel()).to(x.dtype).unbind(1)
        return torch.addcmul(per_channel(of_mean, x), x, per_channel(of_squares, x), value=2)
