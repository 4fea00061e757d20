"""The network that SHOT and CAT³ adapt on VisDA-C."""

import torchvision
from torch import Tensor, nn

from acclimate.models.architectures.resnet import pool


class BottleneckHeadResNet101(torchvision.models.ResNet):
    """SHOT's network (Liang et al., 2020): ResNet-101, then 256 normalised features."""

    def __init__(self, classes: int) -> None:
        super().__init__(torchvision.models.resnet.Bottleneck, [3, 4, 23, 3])
        delattr(self, "fc")  # so that the classifier is registered last
        self.bottleneck = nn.Linear(2048, 256)
        self.bn = nn.BatchNorm1d(256)
        self.fc = nn.Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        x = pool(self.layer4(self.layer3(self.layer2(self.layer1(x)))))
        return self.fc(self.bn(self.bottleneck(x)))
