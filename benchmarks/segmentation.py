"""Pixel error of a small segmentation network on shifted scenes of handwritten digits.

python benchmarks/segmentation.py source norm tent bot
"""

import argparse
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

import acclimate

SIDE, DIGIT, BATCH = 32, 16, 16
BACKGROUND = 10
SHIFTS: dict[str, Callable[[Tensor], Tensor]] = {
    "clean": lambda x: x,
    "noise": lambda x: x + 0.25 * torch.randn_like(x),
    "low contrast": lambda x: 0.3 + 0.4 * x,
    "blur": lambda x: F.avg_pool2d(x, 5, 1, 2),
}


def compose(digits: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Scenes of two digits side by side at random heights. A pixel with ink has its digit's class."""
    scenes, masks = torch.zeros(count, 1, SIDE, SIDE), torch.full((count, SIDE, SIDE), BACKGROUND)
    for scene, mask in zip(scenes, masks, strict=True):
        for left in (0, DIGIT):
            index, top = torch.randint(len(digits), ()), int(torch.randint(SIDE - DIGIT + 1, ()))
            place = slice(top, top + DIGIT), slice(left, left + DIGIT)
            scene[0][place] = digits[index]
            mask[place][digits[index] > 0.3] = labels[index]
    return scenes + 0.02 * torch.randn_like(scenes), masks


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Segmenter(nn.Module):
    """A coarse path says which digit is near, and a fine one where its ink is."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = block(1, 8)
        self.coarse = nn.Sequential(block(8, 16, 2), block(16, 32, 2), block(32, 32), block(32, 32))
        self.ink, self.digit = nn.Conv2d(8, 11, 1), nn.Conv2d(32, 11, 1)

    def forward(self, scenes: Tensor) -> Tensor:
        fine = self.fine(scenes)
        return self.ink(fine) + F.interpolate(self.digit(self.coarse(fine)), scale_factor=4, mode="bilinear")


def train(digits: Tensor, labels: Tensor, steps: int) -> nn.Module:
    net = Segmenter()
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps)
    for _ in range(steps):
        scenes, masks = compose(digits, labels, BATCH)
        F.cross_entropy(net(scenes), masks).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return net.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="+", choices=acclimate.list_methods())
    parser.add_argument("--steps", type=int, default=500, help="training steps")
    parser.add_argument("--scenes", type=int, default=512, help="test scenes per shift")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    data = load_digits()
    small = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    digits, labels = F.interpolate(small, DIGIT, mode="bilinear")[:, 0], torch.tensor(data.target)
    net = train(digits[::2], labels[::2], arguments.steps)
    scenes, masks = compose(digits[1::2], labels[1::2], arguments.scenes)
    ink = (masks != BACKGROUND).float().mean()
    shifted = {name: shift(scenes) for name, shift in SHIFTS.items()}

    print(f"Pixel error (%), online. Calling every pixel background gives {ink:.1%}.\n")
    print("| Method |", " | ".join(SHIFTS), "|\n|", " | ".join(["---"] + ["---:"] * len(SHIFTS)), "|")
    for method in dict.fromkeys(["source", *arguments.methods]):
        errors = []
        for images in shifted.values():
            model = acclimate.adapt(net, method)
            predicted = torch.cat([model(batch).argmax(1) for batch in images.split(BATCH)])
            errors.append(f"{100 * (predicted != masks).float().mean():.1f}")
        print(f"| `{method}` |", " | ".join(errors), "|")


if __name__ == "__main__":
    main()
