"""The hand-written backward passes, beside autograd on the plain formulas."""

import pytest
import torch

from acclimate.parts.per_image import image_moments, scale_and_shift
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


def test_scale_and_shift_keeps_the_channels_last_layout():
    x, scale, shift = inputs = drawn((4, 3, 5, 6), (4, 3), (4, 3))
    ours = scale_and_shift(x.contiguous(memory_format=torch.channels_last), scale, shift)
    assert ours.is_contiguous(memory_format=torch.channels_last)
    assert_same_values_and_gradients(ours, x * per_channel(scale, x) + per_channel(shift, x), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 4), (3, 4, 5, 5), (5, 64, 112, 112)])
def test_image_moments_are_in_float32_and_leave_the_input_alone(shape, dtype):
    x = (30 + torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)
    exact = x.double().reshape(*shape[:2], -1)
    expected = torch.stack([exact.mean(2), exact.square().mean(2)], 1).float()
    torch.testing.assert_close(image_moments(x), expected, rtol=1e-5, atol=0)
    assert torch.equal(x.double().view_as(exact), exact)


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
