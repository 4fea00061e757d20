"""A small model, and images for it, for the tests of `predict` and `export`."""

import csv

import numpy as np
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

from acclimate.cli import app
from acclimate.models import Classifier, Preprocessing

CLASSES = ("red", "green", "blue")
MODEL = "tiny_classifier:colours"


def bare(num_classes=3):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 3, 3, bias=False), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(3, num_classes))


def colours():
    """Names an image's strongest channel."""
    net = bare()
    with torch.no_grad():
        nn.init.dirac_(net[0].weight)
        net[-1].weight.copy_(3 * torch.eye(3))
        net[-1].bias.zero_()
    return Classifier(net, Preprocessing(8, (0.5,) * 3, (0.25,) * 3), CLASSES)


def coloured(count, cast=(0, 0, 0), seed=0):
    """Images sorted by class, and their labels. A strong `cast` misleads the unadapted model."""
    labels = np.arange(count) * 3 // count
    noise = np.random.default_rng(seed).integers(0, 40, (count, 8, 8, 3))
    return (noise + 60 * np.eye(3)[labels][:, None, None] + cast).astype(np.uint8), labels


def write_folder(folder, count=30, by_class=True, **options):
    for number, (image, label) in enumerate(zip(*coloured(count, **options), strict=True)):
        path = folder / (CLASSES[label] if by_class else "") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def refusal(result):
    assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1, result.output
    return result.stderr


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
