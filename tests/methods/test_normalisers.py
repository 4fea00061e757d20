"""The hand-written backward passes, beside autograd on the plain formulas."""

import pytest
import torch

from acclimate.parts.per_image import scale_and_shift
from acclimate.parts.statistics import _BlendedNorm, per_channel

SHAPES = [(5, 3), (5, 3, 4, 2)]


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [(0.5 + torch.rand(shape, generator=generator)).requires_grad_() for shape in shapes]


def assert_same_values_and_gradients(ours, plain, inputs):
    (direction,) = drawn(plain.shape)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (ours, plain)))


@pytest.mark.parametrize("shape", SHAPES)
def test_scale_and_shift_for_each_image(shape):
    x, scale, shift = inputs = drawn(shape, shape[:2], shape[:2])
    plain = x * per_channel(scale, x) + per_channel(shift, x)
    assert_same_values_and_gradients(scale_and_shift(x, scale, shift), plain, inputs)


@pytest.mark.parametrize("shape", SHAPES)
def test_blended_statistics_pass_on_the_batchs_share_of_the_gradient(shape):
    x, weight, bias, old_mean, old_variance = drawn(shape, *[3] * 4)
    batch_variance, batch_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    mean, variance = old_mean.lerp(batch_mean, 0.3), old_variance.lerp(batch_variance, 0.3)
    scale = weight / (variance + 1e-5).sqrt()
    plain = (x - per_channel(mean, x)) * per_channel(scale, x) + per_channel(bias, x)
    fixed = (tensor.detach() for tensor in (mean, variance, batch_mean))
    ours = _BlendedNorm.apply(x, weight, bias, *fixed, 0.3, 1e-5)
    assert_same_values_and_gradients(ours, plain, (x, weight, bias))
