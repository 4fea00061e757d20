"""A tiny network and data, and the plain PyTorch from which the tests rebuild each method."""

import copy
import functools
import math
from collections import OrderedDict

import torch
from torch import nn

import acclimate

CLASSES = 4
LN_K = math.log(CLASSES)
PIXELS = {"mean": (0.5,) * 3, "std": (0.25,) * 3}


def tiny_net(classes=CLASSES, norm=nn.BatchNorm2d):
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), norm(outputs), nn.Tanh())

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = OrderedDict(stem=block(3, 4), layer1=block(4, 4), layer2=block(4, 6))
        layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(6, classes)}
        net = nn.Sequential(layers).eval()
        with torch.no_grad():
            net.fc.weight *= 12
            for layer in batch_norms(net):
                for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                    tensor += 0.3 * torch.rand_like(tensor)
    return net


def stream(batches=4, size=16, seed=0):
    """Images that differ in their mean colour, so that the tiny network tells them apart."""
    generator = torch.Generator().manual_seed(seed)
    colours = torch.randn(batches, size, 3, 1, 1, generator=generator)
    return list(0.7 * colours + 0.4 * torch.randn(batches, size, 3, 8, 8, generator=generator))


@functools.cache
def prepared(method, norm=nn.BatchNorm2d):
    loader = [(x, 2 * (x[:, 0].mean((1, 2)) > 0) + (x[:, 1].mean((1, 2)) > 0)) for x in stream(6, 32, seed=9)]
    return acclimate.prepare(tiny_net(norm=norm), loader, method, epochs=3, **PIXELS)


def group_norm(channels):
    return nn.GroupNorm(1, channels)


def batch_norms(net):
    return [layer for layer in net.modules() if isinstance(layer, nn.BatchNorm2d)]


def affine(net):
    return [parameter for layer in batch_norms(net) for parameter in layer.parameters()]


def training_copy(net):
    return copy.deepcopy(net).train()


def replace_batch_norm(net, normalise):
    """`normalise(layer, x)` stands in for every BatchNorm's standardisation."""
    for layer in batch_norms(net):
        layer.forward = lambda x, layer=layer: normalise(layer, x) * column(layer.weight) + column(layer.bias)
    return net


def column(values):
    return values.view(1, -1, 1, 1)


def moments(x):
    return x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)


def standardise(x, mean, variance):
    return (x - column(mean)) / column(variance + 1e-5).sqrt()


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def adapt(net, method, **options):
    return acclimate.adapt(net, method, precision="fp32", **PIXELS, **options)


def assert_follows(adapter, batches, expected, tolerance=1e-3):
    """`expected` yields the logits that each call should return."""
    for batch, logits in zip(batches, expected, strict=True):
        torch.testing.assert_close(adapter(batch), logits.detach(), atol=tolerance, rtol=0)
    assert adapter.status.rollbacks == 0


def distort(images, *_, **__):
    """Stands in for a random augmentation, which has tests of its own."""
    return 0.8 * images.flip(3) + 0.1
