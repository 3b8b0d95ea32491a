"""The CCT-Net paper's data sets, on small files in their official layouts."""

import gzip
import pickle
import shutil
import struct
from hashlib import md5

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from abc_cct.data.datasets import _ARCHIVES, load_categories, split_classes
from abc_cct.runtime.errors import InputError

NAMES = list("abcdefghij")
NUMBERS = np.array([3, 0, 9], np.uint8)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def mnist_files():
    images = struct.pack(">4I", 2051, 3, 28, 28) + noise(3, 784).tobytes()
    labels = struct.pack(">2I", 2049, 3) + NUMBERS.tobytes()
    kinds = {"images-idx3": images, "labels-idx1": labels}
    return {f"{part}-{kind}-ubyte": kinds[kind] for part in ("train", "t10k") for kind in kinds}


def mnist(folder):
    write(folder / "MNIST/raw", mnist_files())
    return datasets.MNIST(folder, train=False), "0123456789"


def cifar(folder):
    records = np.column_stack([NUMBERS, noise(3, 3072)])
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    write(folder / "bin", {f"{name}.bin": records.tobytes() for name in batches})
    write(folder / "bin", {"batches.meta.txt": "\n".join([*NAMES, ""]).encode()})
    pickles = {
        "test_batch": {"data": records[:, 1:], "labels": [*NUMBERS]},
        "batches.meta": {"label_names": NAMES},
    }
    write(folder / "cifar-10-batches-py", {name: pickle.dumps(each) for name, each in pickles.items()})
    return datasets.CIFAR10(folder, train=False), NAMES


def stl(folder):
    kinds = {"X": noise(3, 3 * 96 * 96).tobytes(), "y": (NUMBERS + 1).tobytes()}
    write(
        folder / "stl10_binary",
        {f"{part}_{kind}.bin": kinds[kind] for part in ("train", "test") for kind in kinds},
    )
    write(folder / "stl10_binary", {"class_names.txt": "\n".join(NAMES).encode()})
    return datasets.STL10(folder, "test"), NAMES


def pets(folder):
    lines = b"British_Shorthair_10 1 1 1\nshiba_inu_7 2 2 1\n"
    write(folder / "oxford-iiit-pet/annotations", {"trainval.txt": lines, "test.txt": lines})
    (images := folder / "oxford-iiit-pet/images").mkdir()
    for name, pixels in zip(["British_Shorthair_10", "shiba_inu_7"], noise(2, 8, 8, 3), strict=True):
        Image.fromarray(pixels).save(images / f"{name}.jpg")
    return datasets.OxfordIIITPet(folder, "test"), ["british_shorthair", "shiba_inu"]


@pytest.mark.parametrize(
    ("name", "layout"), [("mnist", mnist), ("cifar-10", cifar), ("stl-10", stl), ("oxford-pets", pets)]
)
def test_a_layout_reads_as_in_torchvision(tmp_path, monkeypatch, name, layout):
    for module in (datasets.cifar, datasets.stl10):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    theirs, names = layout(tmp_path)
    _, ours = load_categories(name, tmp_path)
    assert ours.labels == [names[number] for _, number in theirs] != []
    for picture, (image, _) in zip(ours.pictures, theirs, strict=True):
        assert picture.decode().tobytes() == image.convert("RGB").tobytes()


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ABC_CCT_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def test_a_set_of_several_files_arrives_whole_or_not_at_all(cli, tmp_path, data, monkeypatch):
    files = {f"{name}.gz": gzip.compress(content) for name, content in mnist_files().items()}
    write(mirror := tmp_path / "mirror", files)
    checksums = {f"published/{name}": md5(content).hexdigest() for name, content in files.items()}
    monkeypatch.setitem(_ARCHIVES, "mnist", checksums)

    assert cli("download", "mnist", "--url", mirror.as_uri()).status == 0
    assert load_categories("mnist")[0].labels == ["3", "0", "9"]

    shutil.rmtree(data / "mnist")
    write(mirror, {"t10k-labels-idx1-ubyte.gz": b"changed"})
    assert "does not match" in cli("download", "mnist", "--url", mirror.as_uri()).err
    assert list(data.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "remedy"), [("stl-10", "download stl-10"), ("mini-imagenet", "train/ and test/")]
)
def test_a_missing_set_says_how_to_get_it(data, name, remedy):
    with pytest.raises(InputError, match=remedy):
        load_categories(name)


@pytest.mark.parametrize(("name", "half"), [("mnist", 5), ("cifar-10", 5), ("mini-imagenet", 50)])
def test_the_real_sets_halve(real_data, name, half):
    train, test = load_categories(name)
    assert [*map(len, split_classes(train.labels))] == [half, half] and {*test.labels} == {*train.labels}
