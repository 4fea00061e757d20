"""The main job on data that needs no download: scikit-learn's handwritten digits, shifted in a few ways."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from acclimate.bench.experiment import load_experiment
from acclimate.bench.report import write_report
from acclimate.bench.results import Results
from acclimate.bench.runner import Observer, run_experiment
from acclimate.bench.summary import Section, summarise
from acclimate.data.datasets.imageset import ImageSet, from_arrays
from acclimate.methods import DEFAULT_METHOD
from acclimate.models import Classifier, Preprocessing
from acclimate.models.names import numbered
from acclimate.training.loop import Step
from acclimate.training.trainer import train

SIZE = 32
DIGITS = numbered(10)
SHIFTS = ("clean", "brightness", "snow", "fog", "contrast")


def digit_classifier() -> Classifier:
    net = nn.Sequential()
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        net.extend([nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)])
    net.extend([nn.Conv2d(64, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU(True)])
    net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(DIGITS))])
    return Classifier(net, Preprocessing(SIZE, (0.5,) * 3, (0.5,) * 3), DIGITS)


def split_digits(seed: int) -> tuple[ImageSet, ImageSet]:
    """Half of the digits to train on, and half held out."""
    digits = load_digits()
    small = (digits.images * 255 / 16).astype(np.uint8)
    images = np.stack([cv2.resize(image, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC) for image in small])
    everything = from_arrays(images, digits.target, DIGITS)
    rows = np.arange(len(everything))
    training, held_out = train_test_split(rows, test_size=0.5, random_state=seed, stratify=digits.target)
    return everything.subset(training), everything.subset(held_out)


def run_demo(report: Path, seed: int, on_step: Callable[[Step], None], observer: Observer) -> list[Section]:
    """Train, shift, adapt and write `report`."""
    training, held_out = split_digits(seed)
    experiment = load_experiment(
        title="Handwritten digits, before and after adapting",
        note="A small network trained on clean digits meets shifted ones. source is the network left alone; "
        "the other methods adapt it as the images arrive, with no labels.",
        model="a four-layer network",
        dataset="scikit-learn's digits",
        methods=list(dict.fromkeys(["source", "tent", "bot", DEFAULT_METHOD])),
        shifts=SHIFTS,
        batch_sizes=[32],
        seeds=[seed],
    )
    with tempfile.TemporaryDirectory(prefix="acclimate-") as scratch:
        checkpoint = Path(scratch, "digits.safetensors")
        architecture = f"{__name__}:{digit_classifier.__name__}"
        classifier = train(
            architecture,
            training,
            checkpoint,
            epochs=12,
            batch_size=32,
            seed=seed,
            device="cpu",
            on_step=on_step,
        )
        run_experiment(
            experiment,
            scratch,
            classifier=classifier,
            images={"clean": held_out},
            device="cpu",
            observer=observer,
        )
        write_report(scratch, report)
        return summarise(Results(scratch))
