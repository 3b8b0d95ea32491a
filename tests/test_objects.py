"""Data sets, tables and arrays as Python programs hold them."""

import io
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.collections import read_labeled, read_unlabeled

pytestmark = pytest.mark.filterwarnings("error::abc_cct.InputWarning")
NAMES, COLORS = ["jam", "oil", "tea"], [(255, 0, 0), (0, 0, 255), (0, 255, 0)]
IMAGES = [Image.new("RGB", (12, 8), color) for color in COLORS]
BATCH = torch.stack([*map(transforms.ToTensor(), IMAGES)])


def colors(pictures):
    return [picture.decode().getpixel((0, 0)) for picture in pictures]


def seen(source):
    """A source's colors and labels. As a pool, it must give the same pictures."""
    labeled = read_labeled(source)
    assert colors(read_unlabeled(source)) == colors(labeled.pictures)
    return colors(labeled.pictures), labeled.labels


class Items(Dataset):
    """Like many a data set, it never raises an IndexError."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.make(index % 3)


@pytest.fixture
def shop(tmp_path):
    for name, image in zip(NAMES, IMAGES, strict=True):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "front.png")
    return tmp_path


@pytest.mark.parametrize(
    "source",
    [
        Items(lambda at: (IMAGES[at], NAMES[at])),
        Items(lambda at: {"image": BATCH[at], "label": NAMES[at], "mask": torch.ones(8, 12)}),
        [*zip(IMAGES, NAMES, strict=True)],
        {"img": IMAGES, "id": [7, 8, 9], "label": NAMES},
        {"pixel_values": BATCH, "labels": np.array(NAMES)},
    ],
)
def test_pairs_rows_and_columns_give_their_labels(source):
    assert seen(source) == (COLORS, NAMES)


def test_a_data_set_without_names_gives_its_numbers_or_takes_labels_beside_it():
    numbered = TensorDataset(BATCH, torch.tensor([4, 5, 6]))
    assert seen(numbered) == (COLORS, [4, 5, 6])
    for source in (numbered, TensorDataset(BATCH), Subset(Items(IMAGES.__getitem__), range(3))):
        labeled = read_labeled(source, NAMES)
        assert (colors(labeled.pictures), labeled.labels) == (COLORS, NAMES)


def test_a_data_set_may_draw_each_picture_over_the_last():
    canvas, array = IMAGES[0].copy(), np.zeros((8, 12, 3), np.uint8)
    for make in (
        lambda at: (canvas.paste(IMAGES[at]) or canvas, at),
        lambda at: {"image": np.copyto(array, IMAGES[at]) or array, "label": at},
    ):
        assert seen(Items(make))[0] == COLORS


def test_an_image_folder_gives_its_class_names_through_subsets_and_transforms(shop):
    plain, tensors = ImageFolder(shop), ImageFolder(shop, transforms.ToTensor())
    assert seen(plain) == seen(tensors) == (COLORS, NAMES)
    assert read_unlabeled(plain)[0].name == str(shop / "jam/front.png")
    mixed = ConcatDataset([Subset(Subset(plain, [2, 1, 0]), torch.tensor([0])), Subset(tensors, [0, 1])])
    assert seen(Subset(mixed, [1, 2, 0])) == (COLORS, NAMES)
    assert seen(ImageFolder(shop, target_transform=lambda number: 2 - number))[1] == [2, 1, 0]


def test_columns_of_paths_and_of_images_follow_the_rules_of_a_manifest(shop):
    box = {"x0": [0] * 3, "y0": [0] * 3, "x1": [5] * 3, "y1": [4] * 3, "label": [3, 4, 5]}
    for pictures in (IMAGES, sorted(shop.glob("*/*"))):
        assert seen(columns := {"image": pictures, **box}) == (COLORS, [3, 4, 5])
        assert read_unlabeled(columns)[2].decode().size == (5, 4)
    assert seen({"image": IMAGES[0], "label": "jam"}) == (COLORS[:1], ["jam"])


@dataclass
class Encoded:
    decode: bool = True


class Hub:
    """What is used of a Hugging Face `Dataset`."""

    def __init__(self, labels):
        self.features = {"jpg": Encoded(), "cls": SimpleNamespace(names=NAMES[::-1])}
        self.labels, self.format = labels, {"type": None}

    def with_format(self, _):
        return Hub(self.labels)

    def cast_column(self, column, feature):
        self.features[column] = feature
        return self

    def __getitem__(self, at):
        IMAGES[at].save(file := io.BytesIO(), "PNG")
        picture = IMAGES[at] if self.features["jpg"].decode else {"bytes": file.getvalue(), "path": None}
        return {"jpg": picture, "cls": self.labels[at]}


def test_a_hugging_face_data_set_gives_its_class_names_and_its_files_undecoded():
    assert seen(data := Hub([2, 1, 0])) == (COLORS, NAMES)
    assert seen(Subset(data, [2])) == (COLORS[2:], NAMES[2:])
    assert isinstance(read_unlabeled(data)[0].source, bytes)
    with pytest.warns(InputWarning, match="no label: picture 1"):
        assert read_labeled(Hub([2, -1, 0])).labels == ["jam", "tea"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"train": [1, 2], "test": [1]}, "splits"),
        ({"image": IMAGES, "label": NAMES[:2]}, "one length"),
        ({"image": [*IMAGES[:2], None], "label": NAMES}, "row 2"),
        ({"image": IMAGES, "fine": [1, 2, 3], "coarse": [4, 4, 5]}, "label"),
        (Items(lambda at: (IMAGES[at], at, NAMES[at])), "3 parts"),
        (Items(lambda at: (IMAGES[at], IMAGES[0])), "several pictures"),
        (TensorDataset(BATCH * 2 - 1, torch.arange(3)), "normalized"),
        (DataLoader(TensorDataset(BATCH, torch.arange(3)), 2), "DataLoader"),
    ],
)
def test_what_has_no_one_reading_is_refused_by_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        read_labeled(source)


def test_a_recognizer_takes_data_sets_and_never_reads_the_labels_of_a_pool(shop, tiny_vit):
    pool = Items(lambda at: (IMAGES[at].resize((9, 9)), object()))
    model = Recognizer(backbone=tiny_vit, size=28, decide={"pool": True}).fit(ImageFolder(shop), pool=pool)
    assert model.predict(pool).tolist() == NAMES and len(model.record_.photos) == 3


def test_one_picture_with_alpha_is_told_from_several_gray_ones():
    gray = np.random.default_rng(0).integers(1, 255, (4, 8, 12), np.uint8)
    cutout = np.concatenate([gray[:3], np.full((1, 8, 12), 255, np.uint8)])
    cutout[3, 0] = 0
    tensor, pair = torch.from_numpy(cutout), cutout[2:]
    for one in (tensor, (tensor / 255).bfloat16(), cutout, cutout / 255, pair, pair.transpose(1, 2, 0)):
        assert colors(read_unlabeled(one)) == [(255, 255, 255)]
    assert len(read_unlabeled(torch.from_numpy(gray))) == 1
    for several in (gray, gray[:2], torch.from_numpy(gray[:2]), tensor[:, None], [*cutout]):
        assert len(read_unlabeled(several)) == len(several)
    for several in (tensor, gray[:3]):
        assert len(read_labeled(several, range(len(several))).pictures) == len(several)
