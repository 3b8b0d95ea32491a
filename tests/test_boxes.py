"""A box is a picture, whichever tool wrote it down."""

import csv
import io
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


def coco(boxes=BOXES, size=(WIDTH, HEIGHT), shape=lambda *box: {"bbox": sized(*box)}):
    """Its ids have gaps and are out of order, and it has a crowd."""
    ids = dict(zip(boxes, [90, 3, 17, 5], strict=False))
    marks = [{"image_id": 7, "category_id": ids[label], **shape(*box)} for label, box in boxes.items()]
    content = {
        "images": [{"id": 7, "file_name": "shelf.jpg", "width": size[0], "height": size[1]}],
        "categories": [{"id": 0, "name": "all"}, *({"id": n, "name": label} for label, n in ids.items())],
        "annotations": [*marks, {"image_id": 7, "category_id": 3, "bbox": [0, 0, 9, 9], "iscrowd": 1}],
    }
    return {"annotations/instances.json": json.dumps(content)}


def upended(x0, y0, x1, y1):
    """The box that a quarter turn about its center makes this one."""
    x, y, across, down = (x0 + x1) / 2, (y0 + y1) / 2, (x1 - x0) / 2, (y1 - y0) / 2
    return x - down, y - across, x + down, y + across


def labelme(shapes):
    marks = [{"label": label} | shape for label, box in BOXES.items() for shape in shapes(*box)]
    content = {"flags": {}, "shapes": marks, "imagePath": "..\\images\\shelf.jpg", "imageData": None}
    return {"json/shelf.json": json.dumps(content | {"imageHeight": HEIGHT, "imageWidth": WIDTH})}


def label_studio(form):
    """The second rectangle hangs from its top right corner, turned by a quarter."""
    (x, y, width, height), (left, top, across, down) = (sized(*box) for box in BOXES.values())
    shapes = [(x, y, width, height, 0), (left + across, top, down, across, 90)]
    size, image = {"original_width": WIDTH, "original_height": HEIGHT}, "/data/upload/7/00ff12ab-shelf.jpg"
    keys, scales = ("x", "y", "width", "height", "rotation"), [100 / WIDTH, 100 / HEIGHT] * 2 + [1]
    values = [dict(zip(keys, np.multiply(shape, scales), strict=True)) for shape in shapes]
    regions = [value | size | {"rectanglelabels": [x]} for value, x in zip(values, BOXES, strict=True)]
    if form == "csv":
        rows = [["annotator", "image", "label", "quality"], [1, image, json.dumps(regions), "sharp"]]
        csv.writer(text := io.StringIO()).writerows(rows)
        return {"project.csv": text.getvalue()}
    results = [  # A shape and its label are two results of one id.
        {"id": label, "from_name": "box", "value": value | more} | size
        for value, label in zip(values, BOXES, strict=True)
        for more in ({}, {"labels": [label]})
    ]
    full = {"annotations": [{"result": results}], "data": {"image": image}}
    return {"project.json": json.dumps([full if form == "full" else {"image": image, "box": regions}])}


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


def with_keypoints(points, settings=""):
    files = yolo()
    rows = (f"{row} {points}" for row in files["labels/shelf.txt"].splitlines())
    return {"data.yaml": f"{files['data.yaml']}\n{settings}", "labels/shelf.txt": "\n".join(rows)}


def boxes_of(source):
    found = read_labeled(source).products()
    return {label: picture.box for picture, label in zip(found.pictures, found.labels, strict=True)}


ROTATION = "<attribute><name>rotation</name><value>90.0</value></attribute>"
FORMATS = {
    "xmin beside the picture's width": table(
        "width,height,xmin,ymin,xmax,ymax", lambda *b: (WIDTH, HEIGHT, *b)
    ),
    "x1 to y2": table("x1,y1,x2,y2", lambda *box: box),
    "a size": table("x,y,width,height", sized),
    "a center": table("x_center,y_center,w,h", lambda a, b, c, d: ((a + c) / 2, (b + d) / 2, c - a, d - b)),
    "COCO": coco(),
    "COCO turned": coco(shape=lambda *box: {"bbox": sized(*upended(*box)), "attributes": {"rotation": 90}}),
    "COCO outlines": coco(shape=lambda a, b, c, d: {"bbox": [0] * 4, "segmentation": [[a, b, c, b, a, d]]}),
    "LabelMe": labelme(lambda *box: [{"shape_type": "rectangle", "points": [box[2:], box[:2]]}]),
    "LabelMe in parts": labelme(
        lambda *box: [
            {"group_id": 0, "points": [at, (at[0], 90), (box[0] + 9, 90)]} for at in (box[:2], box[2:])
        ]
    ),
    **{f"Label Studio {form}": label_studio(form) for form in ("csv", "min", "full")},
    "YOLO keypoints": with_keypoints(".2 .3 .7 .8", "kpt_shape: [2, 2]"),
    "YOLO keypoints with visibility": with_keypoints(".2 .3 2 0 0 0"),
    "VOC turned": {
        name: text.replace("</bndbox></object>", f"</bndbox><attributes>{ROTATION}</attributes></object>")
        for name, text in voc({label: upended(*box) for label, box in BOXES.items()}).items()
    },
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


@pytest.mark.parametrize("case", ["COCO", "VOC", "YOLO", "LabelMe"])
def test_the_boxes_of_a_live_photo_are_on_its_still(tmp_path, case):
    write(tmp_path, FORMATS[case] | {"images/shelf.MOV": ""})
    with pytest.warns(InputWarning, match=r"shelf\.MOV"):
        assert boxes_of(tmp_path) == BOXES
    with pytest.warns(InputWarning, match=r"shelf\.MOV"):
        assert [picture.box for picture in read_unlabeled(tmp_path)] == [*BOXES.values()]


def test_a_crowd_is_ignored_and_is_never_a_product(tiny_vit, tmp_path):
    found = read_labeled(write(tmp_path, coco()))
    assert (found.labels[-1], found.pictures[-1].box) == ("_ignore", (0, 0, 9, 9))
    model = Recognizer(backbone=tiny_vit, size=28).fit(tmp_path)
    assert model.classes_.tolist() == [*BOXES] and model.score(tmp_path) == 1


def test_an_annotation_without_a_box_is_named(tmp_path):
    write(tmp_path, coco(shape=lambda *box: {"bbox": sized(*box) if box == BOXES["no"] else []}))
    with pytest.warns(InputWarning, match=r"no box or outline: 007 in shelf\.jpg"):
        assert boxes_of(tmp_path) == {"no": BOXES["no"]}


@pytest.mark.parametrize("kind", ["VOC", "Darknet", "data.yaml"])
def test_split_lists_give_the_training_part_or_the_part_that_is_named(tmp_path, kind):
    held_out = {"007": BOXES["no"]}
    if kind == "VOC":
        lists = {"train": "shelf", "val": "other", "trainval": "shelf\nother", "no_train": "other 1"}
        files = {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()} | voc()
        files["Annotations/other.xml"], sources, val = (
            voc(held_out).popitem()[1],
            [""],
            "ImageSets/Main/val.txt",
        )
    else:
        files = yolo(held_out, "JPEGImages/other.txt") | yolo(BOXES, "JPEGImages/shelf.txt")
        files |= {
            "may.txt": "/home/ann/JPEGImages/shelf.jpg",
            (val := "valid.txt"): "data/JPEGImages/other.jpg",
        }
        files["data.yaml"], sources = files["data.yaml"] + "\ntrain: ../may.txt", ["", "data.yaml"]
    if kind == "Darknet":
        del files["data.yaml"]
        files |= {"coco.names": "person\ncar", "obj.names": "007\nno\n"}
        files["obj.data"], sources = "train = data/may.txt\nnames = data/obj.names", ["", "obj.data"]
    write(tmp_path, files, ["JPEGImages/shelf.jpg", "JPEGImages/other.jpg"])
    for source in sources:
        with pytest.warns(InputWarning, match=r"other\.jpg"):
            assert read_labeled(tmp_path / source).labels == [*BOXES]
    assert boxes_of(tmp_path / val) == held_out
    assert [picture.box for picture in read_unlabeled(tmp_path / val)] == [BOXES["no"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("annotations.xml", '<annotations><image name="shelf.jpg"><box xtl="1"/></image></annotations>'),
        ("export.json", '[{"image": "shelf.jpg", "annotations": [{"coordinates": {"x": 1}}]}]'),
        ("shelf.json", '{"objects": [{"classTitle": "tea"}]}'),
        ("images/shelf.txt", "tea 0 0 0 40 20 120 100"),
        ("wheat.csv", "image_id,bbox\nshelf,[1 2 3 4]"),
        ("images/boxes.csv", "path,x0,y0,x1,y1\nshelf.jpg,1,2,30,40"),
    ],
)
def test_annotations_that_are_not_read_are_named(tmp_path, name, text):
    with pytest.warns(InputWarning, match=name):
        read_unlabeled(write(tmp_path, {name: text}, ["images/shelf.jpg", "loose.jpg"]))


@pytest.mark.filterwarnings("ignore::abc_cct.InputWarning")
@pytest.mark.parametrize("photo", ["shelf.jpg", "images/default/shelf.jpg"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("annotations.xml", '<annotations><image name="shelf.jpg"><box xtl="1"/></image></annotations>'),
        ("export.json", '[{"image": "shelf.jpg", "annotations": [{"coordinates": {"x": 1}}]}]'),
        ("via.json", '{"shelf.jpg9": {"regions": [{"shape_attributes": {"x": 1}}]}}'),
        ("shelf.txt", "tea 0 0 0 40 20 120 100 0 0 0 0 0 0 0"),
    ],
)
def test_names_do_not_stand_in_for_annotations_that_are_not_read(tmp_path, photo, name, text):
    with pytest.raises(InputError, match=f"{name} has boxes in"):
        read_labeled(write(tmp_path, {name: text}, [photo]))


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
        (coco(shape=lambda *box: {"bbox": [*box, 0.5]}), "instances.json .* is turned"),
        (coco(size=(WIDTH, WIDTH)), "400 by 200, not 400 by 400"),
        ({"a.names": "x", "b.names": "y", "shelf.txt": "0 .5 .5 .1 .1"}, "name different classes"),
        ({"shelf.xml": "<annotation><object>"}, "shelf.xml is not a readable VOC file"),
    ],
)
def test_a_damaged_file_of_boxes_is_named(tmp_path, files, named):
    with pytest.raises(InputError, match=named):
        read_labeled(write(tmp_path, files))


def test_other_json_and_numbers_beside_the_photos_are_not_boxes(tmp_path):
    files = {"products.json": '{"products": [{"images": [{"src": "a.jpg"}]}]}', "sizes.txt": "1 20 30 40 50"}
    with pytest.warns(InputWarning, match=r"products\.json$"):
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
