"""Run a tutorial with noise in place of the pictures that it would download: `without_downloads.py SCRIPT`."""

import io
import runpy
import sys
from unittest import mock

import torchvision


def picture(url, **_):
    torchvision.datasets.FakeData(1)[0][0].save(data := io.BytesIO(), "PNG")
    return mock.Mock(content=data.getvalue())


def cifar(root, transform, **_):
    return torchvision.datasets.FakeData(8, (3, 32, 32), 10, transform)


with mock.patch("requests.get", picture), mock.patch("torchvision.datasets.CIFAR10", cifar):
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
