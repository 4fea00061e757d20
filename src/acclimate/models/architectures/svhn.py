"""The SVHN network of pytorch-playground, which Bag of Tricks adapts to other digits."""

from torch import Tensor, nn


def unit(inputs: int, outputs: int, padding: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, 3, padding=padding),
        nn.BatchNorm2d(outputs, affine=False),
        nn.ReLU(inplace=True),
        nn.Dropout(0.3),
    ]


class SvhnNet(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for inputs, width in ((3, 32), (32, 64), (64, 128)):
            self.features.extend([*unit(inputs, width), *unit(width, width), nn.MaxPool2d(2)])
        self.features.extend([*unit(128, 256, padding=0), nn.MaxPool2d(2)])
        self.classifier = nn.Sequential(nn.Linear(256, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))
