import os
from pathlib import Path

import numpy as np
import pytest
import torch

import acclimate

# The models here are tiny; one thread each lets test workers share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# On a GPU, tests that compare runs need true float32 and repeatable kernels.
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True


@pytest.fixture(scope="session")
def data_dir():
    if "ACCLIMATE_DATA" not in os.environ:
        pytest.skip("ACCLIMATE_DATA is not set")
    return Path(os.environ["ACCLIMATE_DATA"]).resolve()


@pytest.fixture(scope="session")
def read_images(data_dir):
    """The last images of a stored file, normalised for a classifier, and their labels."""

    def read(classifier, name, count):
        data = np.load(data_dir / name)
        images, labels = data["images"][-count:], data["labels"][-count:]
        return classifier.preprocessing.normalise(images), torch.from_numpy(labels)

    return read


@pytest.fixture(scope="session")
def gn_resnet(data_dir):
    return acclimate.load_model("cifar-resnet26-gn", data_dir / "models/cifar10-resnet26-gn.safetensors")
