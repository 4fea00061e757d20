"""Class names of the datasets that published weights were trained on."""

from collections import Counter
from collections.abc import Sequence
from functools import cache


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


CIFAR10 = _words("airplane automobile bird cat deer dog frog horse ship truck")
CIFAR100 = _words(
    """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel
    can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur
    dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion
    lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree
    pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea
    seal shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank
    telephone television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm"""
)
VISDA = _words("aeroplane bicycle bus car horse knife motorcycle person plant skateboard train truck")


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


@cache
def imagenet_names(subset: str = "imagenet-1k") -> dict[str, str]:
    """Names by wnid, in output order. A name that two classes share, such as crane, gains its wnid."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    names = {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}
    uses = Counter(name.split(",")[0] for name in names.values())
    return {wnid: name if uses[name] <= 1 else f"{name} ({wnid})" for wnid, name in names.items()}


def canonical(classes: Sequence[str]) -> tuple[str, ...]:
    """Give ImageNet's classes one spelling, whichever library the model came from."""
    if len(classes) == 1000:
        ours = tuple(imagenet_names().values())
        agreeing = sum(a.split(",")[0] == b.split(",")[0] for a, b in zip(classes, ours, strict=True))
        if agreeing >= 990:
            return ours
    return tuple(classes)
