"""A box is a picture, whichever tool wrote it down."""

import json
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import numpy as np
import pytest
from PIL import Image

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data import images
from abc_cct.data.collections import read_labeled, read_unlabeled
from abc_cct.data.pixels import decode_pixels
from abc_cct.learners.training_set import decode_training_set
from abc_cct.nets.embedding import Embedder

pytestmark = pytest.mark.filterwarnings("ignore:each box in")
WIDTH, HEIGHT = 400, 200
BOXES = {"007": (40, 20, 120, 100), "no": (240, 80, 400, 200)}  # YAML would make 7 and False of these.
COLORS = {"007": (200, 0, 0), "no": (0, 0, 200)}
STORED = {5: Image.TRANSPOSE, 6: Image.ROTATE_90, 7: Image.TRANSVERSE, 8: Image.ROTATE_270}


def shelf():
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    for label, box in BOXES.items():
        image.paste(COLORS[label], box)
    return image


def write(root, files, photos=("images/shelf.jpg",), turn=6):
    """The photo is stored on its side, as a phone does."""
    (exif := Image.Exif())[0x0112] = turn
    for name in [*photos, *files]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name in files:
            (root / name).write_text(files[name])
        else:
            shelf().transpose(STORED[turn]).save(root / name, exif=exif, quality=95)
    return root


def table(header, cells, boxes=BOXES):
    rows = [",".join(map(str, ["images/shelf.jpg", label, *cells(*box)])) for label, box in boxes.items()]
    return {"boxes.csv": "\n".join([f"filename,class,{header}", *rows])}


def sized(x0, y0, x1, y1):
    return x0, y0, x1 - x0, y1 - y0


def coco(boxes=BOXES, size=(WIDTH, HEIGHT)):
    """Its ids have gaps and are out of order, and it has a crowd."""
    ids = dict(zip(boxes, [90, 3, 17, 5], strict=False))
    marks = [{"image_id": 7, "category_id": ids[label], "bbox": sized(*box)} for label, box in boxes.items()]
    content = {
        "images": [{"id": 7, "file_name": "shelf.jpg", "width": size[0], "height": size[1]}],
        "categories": [{"id": 0, "name": "all"}, *({"id": n, "name": label} for label, n in ids.items())],
        "annotations": [*marks, {"image_id": 7, "category_id": 3, "bbox": [0, 0, 9, 9], "iscrowd": 1}],
    }
    return {"annotations/instances.json": json.dumps(content)}


def voc(boxes=BOXES, first=1):
    corners = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><part><name>cap</name>{corners.format(1, 1, 2, 2)}</part><name>{label}</name>"
        f"{corners.format(x0 + first, y0 + first, x1, y1)}</object>"
        for label, (x0, y0, x1, y1) in boxes.items()
    )
    return {"Annotations/shelf.xml": f"<annotation><filename>old.jpg</filename>{objects}</annotation>"}


def yolo(boxes=BOXES, name="labels/shelf.txt"):
    shares = (np.array([x0 + x1, y0 + y1, 2 * (x1 - x0), 2 * (y1 - y0)]) for x0, y0, x1, y1 in boxes.values())
    rows = (
        " ".join(map(str, [at, *each / [WIDTH, HEIGHT, WIDTH, HEIGHT] / 2])) for at, each in enumerate(shares)
    )
    return {"data.yaml": f"names: [{', '.join(boxes)}]", name: "\n".join(rows)}


def boxes_of(source):
    found = read_labeled(source)
    return {label: picture.box for picture, label in zip(found.pictures, found.labels, strict=True)}


FORMATS = {
    "xmin beside the picture's width": table(
        "width,height,xmin,ymin,xmax,ymax", lambda *b: (WIDTH, HEIGHT, *b)
    ),
    "x1 to y2": table("x1,y1,x2,y2", lambda *box: box),
    "a size": table("x,y,width,height", sized),
    "a center": table("x_center,y_center,w,h", lambda a, b, c, d: ((a + c) / 2, (b + d) / 2, c - a, d - b)),
    "COCO": coco(),
    "VOC": voc(),
    "YOLO": yolo(),
    "YOLO just over 1": yolo(BOXES | {"no": (240, 80, 403, 201)}),
    "YOLO polygons": yolo() | {"labels/shelf.txt": "0 .1 .1 .3 .1 .2 .5\n1 0.6 0.4 1 0.7 0.8 1"},
}


@pytest.mark.parametrize("case", FORMATS)
def test_each_format_cuts_the_same_products_from_a_turned_photo(tmp_path, case):
    folder = write(tmp_path / "export", FORMATS[case])
    for source in (folder, folder / next(iter(FORMATS[case])), shutil.make_archive(folder, "zip", folder)):
        assert boxes_of(source) == BOXES
        for picture, color in zip(read_unlabeled(source), COLORS.values(), strict=True):
            part = np.asarray(picture.decode(at_least=8))  # The whole photo would be reduced eight times.
            assert part.shape[1::-1] == sized(*picture.box)[2:] and np.abs(part - color).mean() < 3


def test_voc_counted_from_0(tmp_path):
    boxes = BOXES | {"007": (0, 20, 120, 100)}
    assert boxes_of(write(tmp_path, voc(boxes, first=0))) == boxes


@pytest.mark.parametrize("turn", STORED)
def test_boxes_that_were_drawn_on_the_stored_pixels_are_turned(tmp_path, turn):
    stored = np.asarray(shelf().transpose(STORED[turn]))
    drawn = {label: Image.fromarray((stored == color).all(2)).getbbox() for label, color in COLORS.items()}
    with pytest.warns(InputWarning, match="turned upright"):
        assert boxes_of(write(tmp_path, coco(drawn, (HEIGHT, WIDTH)), turn=turn)) == BOXES


def test_boxes_of_a_photo_that_was_shrunk_are_scaled(tmp_path):
    large = {label: [3 * each for each in box] for label, box in BOXES.items()}
    with pytest.warns(InputWarning, match="scaled"):
        assert boxes_of(write(tmp_path, coco(large, (3 * WIDTH, 3 * HEIGHT)))) == BOXES


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}"])
def test_a_split_yolo_export_gives_its_training_part_or_the_part_that_is_named(tmp_path, pattern):
    for split, boxes in [("val", {"007": BOXES["no"]}), ("train", BOXES)]:
        pictures, labels = (pattern.format(split=split, kind=kind) for kind in ("images", "labels"))
        write(tmp_path, yolo(boxes, f"{labels}/shelf.txt"), [f"{pictures}/shelf.jpg"])
    with pytest.warns(InputWarning, match="only its training part"):
        assert boxes_of(tmp_path / "data.yaml") == BOXES
    assert boxes_of(tmp_path / pattern.format(split="val", kind="images")) == {"007": BOXES["no"]}


@pytest.mark.parametrize("written", [coco, voc, yolo, lambda boxes: table("x,y,w,h", sized, boxes)])
def test_a_box_outside_its_picture_and_one_of_no_area_are_named_and_the_rest_is_used(tmp_path, written):
    faulty = {"outside": (420, 20, 480, 60), "flat": (40, 20, 40, 60)}
    pool = read_unlabeled(write(tmp_path, written(BOXES | faulty)))
    with warnings.catch_warnings(record=True, action="always") as said:
        assert len(decode_training_set(read_labeled([shelf()], ["a"]), pool, 8).pool) == 2
    for box, warning in zip(faulty.values(), said, strict=True):
        assert f"{box} holds no pixel of {pool[0].name}" in str(warning.message)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (yolo() | {"labels/shelf.txt": "0 .5 .5 .1 .1\n2 .5 .5 .1 .1"}, "shelf.txt .* a listed class"),
        (yolo() | {"labels/shelf.txt": "0 40 20 80 80"}, "shelf.txt .* shares of the picture"),
        ({"a.json": '{"images": [{"file_name": "a"}]}'}, "a.json .* lacks 'id'"),
        ({"shelf.xml": "<annotation><object>"}, "shelf.xml is not a readable VOC file"),
    ],
)
def test_a_damaged_file_of_boxes_is_named(tmp_path, files, named):
    with pytest.raises(InputError, match=named):
        read_labeled(write(tmp_path, files))


def test_other_json_and_numbers_beside_the_photos_are_not_boxes(tmp_path):
    files = {"products.json": '{"products": [{"images": [{"src": "a.jpg"}]}]}', "sizes.txt": "1 20 30 40 50"}
    assert [picture.box for picture in read_unlabeled(write(tmp_path, files))] == [None]


@pytest.fixture
def mixed_boxes(tmp_path):
    """A manifest that goes round four photos."""
    rows = [f"{photo}.jpg,tea,{left},0,{left + 50},50" for left in range(6) for photo in "abcd"]
    write(tmp_path, {"a.csv": "\n".join(["path,label,x0,y0,x1,y1", *rows])}, [f"{x}.jpg" for x in "abcd"])
    return tmp_path / "a.csv"


@pytest.fixture
def decodings(monkeypatch):
    calls, open_image = [], images.open_image
    monkeypatch.setattr(images, "open_image", lambda content: calls.append(1) or open_image(content))
    return calls


def test_each_photo_is_decoded_once_in_any_order_and_on_many_threads(mixed_boxes, decodings):
    pictures = read_unlabeled(mixed_boxes)
    assert decode_pixels(pictures, 8)[0].pictures == pictures and len(decodings) == 4
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(images.Picture.decode, pictures[::4])) and len(decodings) == 5


def test_embedding_decodes_each_photo_once(tiny_vit, mixed_boxes, decodings):
    pictures = read_unlabeled(mixed_boxes)
    embedded, _ = Embedder(str(tiny_vit), 28).summarize(pictures, keep=False)
    assert embedded.pictures == pictures and len(decodings) == 4


def test_a_prediction_decodes_each_photo_once(tiny_vit, mixed_boxes, decodings):
    model = Recognizer(backbone=tiny_vit, size=28).fit([shelf(), shelf().rotate(180)], ["a", "b"])
    results = model.recognize(mixed_boxes)
    assert [each.name[-5] for each in results] == [*"abcd" * 6] and len(decodings) == 4


def test_a_boxs_digest_is_of_its_file_and_its_corners(mixed_boxes):
    for picture in read_unlabeled(mixed_boxes):
        assert picture.digest == sha256(picture.source.read_bytes() + str(picture.box).encode()).hexdigest()


def test_predictions_of_boxes_read_back(cli, job, tmp_path):
    files = {"a.csv": "path,x,y,w,h\nimages/shelf.jpg,40,20,80,80\nimages/shelf.jpg,,,,"}
    for _ in range(2):  # It replaces its own table.
        assert (
            cli("predict", job / "model", write(tmp_path, files) / "a.csv", "-o", tmp_path / "b.csv").status
            == 0
        )
    assert [picture.box for picture in read_labeled(tmp_path / "b.csv").pictures] == [BOXES["007"], None]
    assert json.loads(cli("evaluate", job / "model", tmp_path / "b.csv", "--json").out)["accuracy"] == 1
