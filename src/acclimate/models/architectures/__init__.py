"""The papers' architectures by name, with the conventions of their published checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import nn

from acclimate.models.architectures.resnet import CifarResNet, CifarResNet50, ResNet26, WideResNet
from acclimate.models.architectures.svhn import SvhnNet
from acclimate.models.classifier import Classifier, Preprocessing
from acclimate.models.names import CIFAR10, CIFAR100, VISDA, numbered


@dataclass(frozen=True)
class Architecture:
    build: Callable[[int], nn.Module]
    preprocessing: Preprocessing
    class_lists: tuple[tuple[str, ...], ...] = (CIFAR10, CIFAR100)
    """The classes of the published checkpoints, told apart by their number."""
    preprocessing_by_count: dict[int, Preprocessing] = field(default_factory=dict)
    unused_keys: tuple[str, ...] = ()
    """Prefixes in the published checkpoints that the classifier does not need."""

    def create(self, spec: str, count: int | None) -> Classifier:
        count = count or len(self.class_lists[0])
        classes = next((names for names in self.class_lists if len(names) == count), numbered(count))
        preprocessing = self.preprocessing_by_count.get(count, self.preprocessing)
        return Classifier(self.build(count), preprocessing, classes, spec)


def _resnet101_bottleneck(classes: int) -> nn.Module:
    from acclimate.models.architectures.shot import BottleneckHeadResNet101  # torchvision is slow to import

    return BottleneckHeadResNet101(classes)


_HALVES = Preprocessing(32, (0.5,) * 3, (0.5,) * 3)

ARCHITECTURES = {
    **{
        f"cifar-resnet{6 * blocks + 2}": Architecture(partial(CifarResNet, blocks=blocks), Preprocessing(32))
        for blocks in (3, 5, 7, 9)
    },
    "cifar-resnet26": Architecture(ResNet26, _HALVES),
    "cifar-resnet26-gn": Architecture(partial(ResNet26, groups=8), _HALVES),
    "cifar-resnet50": Architecture(
        CifarResNet50,
        Preprocessing(32, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
        preprocessing_by_count={100: Preprocessing(32, (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))},
        unused_keys=("head.",),
    ),
    "wrn-28-10": Architecture(
        partial(WideResNet, depth=28, widening=10),
        Preprocessing(32, (0.0,) * 3, (1.0,) * 3),
        unused_keys=("sub_block1.",),
    ),
    "wrn-40-2": Architecture(partial(WideResNet, depth=40, widening=2), _HALVES, unused_keys=("mu", "sigma")),
    # The published weights were trained on SVHN's own labels, 1 to 10, less one.
    "svhn-cnn": Architecture(SvhnNet, _HALVES, class_lists=(tuple("1234567890"),)),
    "resnet101-bottleneck": Architecture(
        _resnet101_bottleneck, Preprocessing(224, resize_to=256, squash=True), class_lists=(VISDA,)
    ),
}
