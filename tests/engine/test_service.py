"""The web service of the deployment guide, on loopback."""

import http.client
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image
from tiny_classifier import CLASSES, MODEL, coloured, colours

import acclimate

TESTS = Path(__file__).parents[1]


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_the_service_resumes_answers_and_saves_when_stopped(tmp_path):
    classifier, state = colours(), tmp_path / "state.safetensors"
    images, _ = coloured(6)
    model = acclimate.adapt(classifier.net)
    model(classifier.preprocessing.normalise(images))
    model.save(state)

    command = [sys.executable, TESTS.parent / "examples/service.py", MODEL, state, "0"]
    with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE, text=True) as service:
        try:
            port = int(service.stdout.readline().rpartition(":")[2])

            def ask(path, body=None):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
                connection.request("POST" if body else "GET", path, body)
                with connection.getresponse() as response:
                    return response.status, json.load(response)

            with ThreadPoolExecutor(3) as pool:
                answers = list(pool.map(lambda image: ask("/predict", png(image)), images))
            assert all(code == 200 and body["label"] in CLASSES for code, body in answers)
            assert (ask("/predict", b"not an image")[0], ask("/elsewhere")[0]) == (400, 404)
            assert ask("/status")[1]["images_seen"] == 12
        finally:
            service.terminate()
    model.load(state)
    assert service.returncode == 0 and model.status.images_seen == 12
