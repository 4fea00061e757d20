"""The papers' residual networks. Attribute names are the keys of the published checkpoints."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

Norm = Callable[[int], nn.Module]


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def stage(
    block: Callable[[int, int, int], nn.Module], inputs: int, outputs: int, blocks: int, stride: int
) -> nn.Sequential:
    return nn.Sequential(
        block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range(blocks - 1))
    )


def initialise(net: nn.Module) -> None:
    for module in net.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


def pool(features: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(features, 1).flatten(1)


def pad_channels(x: Tensor, before: int, after: int) -> Tensor:
    """Add channels of zeros; the result is channels-last."""
    return F.pad(x.permute(0, 2, 3, 1), (before, after)).permute(0, 3, 1, 2)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = conv3x3(inputs, outputs, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv3x3(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.padding = (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        # Every other pixel. A slice's gradient would come back in the wrong layout, which is slow.
        out += pad_channels(F.avg_pool2d(x, 1, 2), self.padding, self.padding) if self.padding else x
        return out.relu_()


class CifarResNet(nn.Module):
    """ResNet-20 to 56 of He et al. (2016), with shortcuts that have no parameters."""

    def __init__(self, classes: int, blocks: int) -> None:
        super().__init__()
        self.conv1 = conv3x3(3, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(BasicBlock, 16, 16, blocks, 1)
        self.layer2 = stage(BasicBlock, 16, 32, blocks, 2)
        self.layer3 = stage(BasicBlock, 32, 64, blocks, 2)
        self.linear = nn.Linear(64, classes)
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return self.linear(pool(self.layer3(self.layer2(self.layer1(x)))))


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: Norm = nn.BatchNorm2d) -> None:
        super().__init__()
        self.bn1 = norm(inputs)
        self.conv1 = conv3x3(inputs, outputs, stride)
        self.bn2 = norm(outputs)
        self.conv2 = conv3x3(outputs, outputs)
        self.extra_channels = outputs - inputs

    def widen(self, x: Tensor, activated: Tensor) -> Tensor:
        return pad_channels(F.avg_pool2d(x, 2, ceil_mode=True), 0, self.extra_channels)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu_()
        out = self.conv2(self.bn2(self.conv1(activated)).relu_())
        out += self.widen(x, activated) if self.extra_channels else x
        return out


class ResNet26(nn.Module):
    """The pre-activation ResNet-26 of TTT (Sun et al., 2020)."""

    def __init__(self, classes: int, groups: int | None = None) -> None:
        super().__init__()

        def norm(channels: int) -> nn.Module:
            return nn.GroupNorm(groups, channels) if groups else nn.BatchNorm2d(channels)

        def block(inputs: int, outputs: int, stride: int) -> nn.Module:
            return PreActivationBlock(inputs, outputs, stride, norm)

        self.conv1 = conv3x3(3, 16)
        self.layer1 = stage(block, 16, 16, 4, 1)
        self.layer2 = stage(block, 16, 32, 4, 2)
        self.layer3 = stage(block, 32, 64, 4, 2)
        self.bn = norm(64)
        self.fc = nn.Linear(64, classes)
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.conv1(x))))
        return self.fc(pool(self.bn(x).relu_()))


class WideBlock(PreActivationBlock):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, stride)
        if self.extra_channels:
            self.convShortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def widen(self, x: Tensor, activated: Tensor) -> Tensor:
        return self.convShortcut(activated)


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis (2016), in RobustBench's layout."""

    def __init__(self, classes: int, depth: int, widening: int) -> None:
        super().__init__()

        def group(inputs: int, outputs: int, stride: int) -> nn.Module:
            named = nn.Sequential()
            named.add_module("layer", stage(WideBlock, inputs, outputs, (depth - 4) // 6, stride))
            return named

        width = 16 * widening
        self.conv1 = conv3x3(3, 16)
        self.block1 = group(16, width, 1)
        self.block2 = group(width, 2 * width, 2)
        self.block3 = group(2 * width, 4 * width, 2)
        self.bn1 = nn.BatchNorm2d(4 * width)
        self.fc = nn.Linear(4 * width, classes)
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        x = self.block3(self.block2(self.block1(self.conv1(x))))
        return self.fc(pool(self.bn1(x).relu_()))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1 = nn.Conv2d(inputs, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = conv3x3(width, width, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, outputs, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn1(self.conv1(x)).relu_()
        out = self.bn3(self.conv3(self.bn2(self.conv2(out)).relu_()))
        out += self.shortcut(x)
        return out.relu_()


class BottleneckEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = conv3x3(3, 64)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = stage(Bottleneck, 64, 256, 3, 1)
        self.layer2 = stage(Bottleneck, 256, 512, 4, 2)
        self.layer3 = stage(Bottleneck, 512, 1024, 6, 2)
        self.layer4 = stage(Bottleneck, 1024, 2048, 3, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        return pool(self.layer4(self.layer3(self.layer2(self.layer1(x)))))


class CifarResNet50(nn.Module):
    """The ResNet-50 of TTT++ (Liu et al., 2021): a stride-1 stem and no max pool."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.encoder = BottleneckEncoder()
        self.fc = nn.Linear(2048, classes)
        initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.encoder(x))
