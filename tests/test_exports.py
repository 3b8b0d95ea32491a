"""Catalogs as data set tools, shops and Python programs hand them over."""

import datetime
import enum
import io
import json
import shutil
import subprocess
import sys
import warnings

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image, PngImagePlugin

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.collections import read_labeled, read_unlabeled

COLORS = {"jam": (200, 0, 0), "tea": (0, 120, 0)}
SHOTS = {"IMG_1": "jam", "IMG_2": "tea", "IMG_3": "jam"}
URL = "https://shop.example/media"


def png(product, **options):
    Image.new("RGB", (8, 6), COLORS[product]).save(content := io.BytesIO(), "PNG", **options)
    return content.getvalue()


def shots(pattern="{name}.png"):
    return {pattern.format(name=name, label=label): png(label) for name, label in SHOTS.items()}


def lines(row, *head):
    return "\n".join([*head, *(row.format(name=name, label=label) for name, label in SHOTS.items())])


def studio_choices(name, **choices):
    results = [{"from_name": control, "value": {"choices": [choice]}} for control, choice in choices.items()]
    task = {"data": {"image": f"/data/upload/1/0a1b2c3d-{name}.png"}, "annotations": [{"result": results}]}
    return json.dumps([task])


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["Spring"], ["File", "Label"], *([f"{name}.png", label] for name, label in SHOTS.items())]:
        sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def seen(pictures):
    names = {color: name for name, color in COLORS.items()}
    return [names[picture.decode().getpixel((0, 0))] for picture in pictures]


def read(source):
    with warnings.catch_warnings(record=True, action="always") as said:
        return read_labeled(source), " ".join(str(each.message) for each in said)


STUDIO_COLUMNS = "annotation_id,annotator,brand,lead_time,image"


def studio_row(name, label):
    return {"image": f"s3://shop/{name}.png", "id": 1, "choice": label, "annotator": 1, "annotation_id": 1}


def studio_task(name, label):
    def chosen(label):
        return {"result": [{"value": {"choices": [label]}, "from_name": "bbox", "type": "choices"}]}

    return {
        "annotations": [chosen(label), chosen("rice") | {"was_cancelled": True}],
        "predictions": [chosen("rice")],
        "data": {"shot": f"/data/local-files/?d=my%20images/{name}.png"},
    }


LABEL_FILES = {
    "_classes.csv": ("", "filename, jam, tea\nIMG_1.png, 1, 0\nIMG_2.png, 0, 1\nIMG_3.png, 1, 0"),
    "metadata.jsonl": ("", lines('{{"file_name": "{name}.png", "label": "{label}"}}')),
    "labels.json": ("data/", '{"classes": ["jam", "tea"], "labels": {"IMG_1": 0, "IMG_2": 1, "IMG_3": 0}}'),
    "labels-as-text.json": (
        "",
        '{"classes": ["jam", "tea"], "labels": {"IMG_1": "0", "IMG_2": "1", "IMG_3": 0}}',
    ),
    "floats.csv": ("", "file,jam,tea\nIMG_1.png,1.0,0.0\nIMG_2.png,0.0,1.0\nIMG_3.png,1.0,0.0"),
    "records.json": ("", json.dumps([{"image": f"{name}.png", "class": x} for name, x in SHOTS.items()])),
    "ids.csv": ("train/", lines("{name},{label}", "id,label")),
    "list.txt": ("my images/", lines("my images/{name}.png {label}")),
    "moved.csv": ("images/", lines("C:\\Users\\ann\\{name}.png,{label}", "path,label")),
    "labels.xlsx": ("", workbook()),
    "numbered.txt": ("", "IMG_1.png jam 1\nIMG_2.png tea 2\nIMG_3.png jam 3"),
    "notes-in-a-code-page.csv": ("", lines("{name}.png;{label};Größe", "path;label;Maß").encode("cp1252")),
    "studio.csv": ("", lines("1,1,{label},2.5,/data/upload/1/0a1b2c3d-{name}.png", STUDIO_COLUMNS)),
    "studio-min.json": ("", json.dumps([studio_row(name, label) for name, label in SHOTS.items()])),
    "studio.json": ("my images/", json.dumps([studio_task(name, label) for name, label in SHOTS.items()])),
    "shopify.csv": ("", lines(f"{{label}},,{URL}/{{name}}.png?v=3", "Handle,Title,Image Src") + "\njam,,"),
    "woo.csv": ("", f'ID,Name,Images\n1,jam,"{URL}/IMG_1.png, {URL}/IMG_3.png"\n2,tea,{URL}/IMG_2.png'),
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_a_label_file_is_read_by_name_in_its_folder_and_in_an_archive(tmp_path, name):
    folder, content = LABEL_FILES[name]
    shop = write(tmp_path / "shop", shots(folder + "{name}.png") | {name: content})
    archives = [shutil.make_archive(shop, kind, tmp_path, "shop") for kind in ("zip", "gztar")]
    for source in (shop / name, shop, *archives, f"{archives[0]}/shop/{name}"):
        found, said = read(source)
        assert sorted(found.labels) == ["jam", "jam", "tea"] and seen(found.pictures) == found.labels
        assert (found.origin.removeprefix("shop/"), said) == (name, "")


@pytest.mark.parametrize(
    ("files", "labels", "named"),
    [
        (shots("Train/{label}/{name}.png") | shots("val2017/{label}/{name}.png"), "jam jam tea", "val2017"),
        (
            shots("train/{name}.png")
            | shots("test/{name}.png")
            | dict.fromkeys(["train.csv", "test.csv"], lines("{name},{label}", "id,label")),
            "jam tea jam",
            "not test.csv",
        ),
        (
            {"food/jam/1.png": png("jam"), "food/tea/1.png": png("tea"), "tools/saw/1.png": png("tea")},
            "jam tea saw",
            "categories",
        ),
        (
            {"train/front/1.png": png("jam"), "train/back/1.png": png("jam"), "boat/a/1.png": png("tea")},
            "boat train train",
            "",
        ),
        (
            {"a_12.png": png("jam"), "a_18.png": png("tea"), "p.csv": "id,price\na_12,3\na_18,4"},
            "a_12 a_18",
            "",
        ),
        ({"1234-56.png": png("jam"), "1234-57.png": png("tea")}, "1234-56 1234-57", ""),
        ({"P001.png": png("jam"), "P002.png": png("tea")}, "P001 P002", "a product of its own"),
        (
            {"my jam (1).png": png("jam"), "a.json": studio_choices("my_jam_1", label="jam", light="dim")},
            "jam",
            "",
        ),
        (
            {"1.png": png("jam"), "a.json": json.dumps([studio_row("1", [{"taxonomy": [["food", "jam"]]}])])},
            "food/jam",
            "",
        ),
        ({"1.png": png("jam"), "a.csv": "path,sku,annotator,lead_time,price\n1.png,jam,Jo,2,3"}, "jam", ""),
        (shots("shop/{label}/{name}.png"), "jam jam tea", ""),
        (
            {"jam.png": png("jam"), "tea.png": png("tea"), "classes.json": '["jam"]'},
            "jam tea",
            "classes.json",
        ),
        ({"jam.png": png("jam"), "tea.png": png("tea"), "labels.txt": "jam\ntea"}, "jam tea", "labels.txt"),
        ({"jam.png": png("jam"), "export.csv": "id,name\n"}, "jam", "export.csv is not used: it has no rows"),
        ({"jam.png?v=3": png("jam"), "tea.pdf": "%PDF"}, "jam", "tea.pdf"),
        ({"jam.png": png("jam"), "boxes/jam.json": '{"shapes": []}'}, "jam", "jam.json"),
        (shots() | {"woo.csv": f"Name,Images\njam,{URL}/IMG_1.png\nrice,"}, "jam", "no picture of rice"),
    ],
)
def test_a_layout_gives_its_products_and_names_what_is_doubtful(tmp_path, files, labels, named):
    found, said = read(write(tmp_path, files))
    assert [label.replace(" ", "_") for label in found.labels] == labels.split()
    assert named in said and bool(said) == bool(named)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"a.csv": f"path,label\n{URL}/1.png,jam"}, "a.csv lists addresses"),
        ({"a.csv": "id,label\n1,jam", "x/1.png": "", "y/1.png": ""}, "1 may be x/1.png or y/1.png"),
        ({"a.xlsx": "not a workbook"}, "a.xlsx is not a table"),
        ({"a.json": "[1, 2"}, "a.json is not a table"),
        ({"a.tgz": "not an archive"}, "a.tgz is not a readable archive"),
    ],
)
def test_what_cannot_be_read_in_one_way_is_refused(tmp_path, files, named):
    with pytest.raises(InputError, match=named):
        read_labeled(write(tmp_path, files) / next(iter(files)))


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"jam_1.png": "", "jam (2).png": ""}, r"jam \(2\), jam_1 .* may be shots"),
        ({"jam_front.png": "", "jam_back.png": ""}, "jam_back, jam_front .* may be shots"),
        ({"1.png": "", "a.json": studio_choices("1", brand="jam", light="dim")}, "may be brand or light"),
        ({"front.png": "", "side.png": ""}, "front, side .* may be shots"),
        ({"jam/front/1.png": "", "jam/back/1.png": ""}, "back, front .* one product's views"),
        ({"1.png": "", "2.png": "", "labels.csv": "Bild;Artikel\n1.png;tea"}, "labels.csv is not used"),
        ({"1.png": "", "2.png": "", "train.txt": "1.png 0 9\n2.png 1 4"}, "one label or several fields"),
        ({"1.png": "", "a.csv": "path,label\n1.png,Mąka".encode("cp1250")}, "line 2: .* UTF-8"),
        ({"1.png": "", "a.json": json.dumps([studio_row("1", {"choices": ["a", "b"]})])}, "has a and b"),
    ],
)
def test_a_folder_whose_labels_are_in_doubt_is_refused(tmp_path, files, named):
    with pytest.raises(InputError, match=named):
        read_labeled(write(tmp_path, files))


def test_a_manifest_in_a_zip_whose_names_cannot_be_decoded_is_refused(tmp_path):
    write(tmp_path / "shop", {"M_sli.png": png("jam"), "a.csv": "path,label\nMüsli.png,jam".encode()})
    shutil.make_archive(tmp_path / "shop", "zip", tmp_path / "shop")
    (path := tmp_path / "shop.zip").write_bytes(path.read_bytes().replace(b"M_sli", "Müsli".encode("cp850")))
    with pytest.raises(InputError, match="zip it with names in UTF-8"):
        read_labeled(path)


def test_a_workbooks_label_is_what_its_cell_shows_and_a_date_is_refused(tmp_path):
    (book := openpyxl.Workbook()).active.append(["path", "label", "added"])
    book.active.append(["IMG_1.png", 42, datetime.date(2025, 3, 1)])
    book.active["B2"].number_format = "00000"
    book.save(path := write(tmp_path, shots()) / "a.xlsx")
    assert read_labeled(path).labels == ["00042"]
    book.active["B2"].number_format = "d-mmm"
    book.save(path)
    with pytest.raises(InputError, match=r"line 2: .* is a date"):
        read_labeled(path)


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    write(tmp_path, {"a.csv": "path,label\njam/front.png,jam", "tea/front.png": png("tea")})
    with pytest.raises(InputError, match="No such file"):
        read_labeled(tmp_path / "a.csv").pictures[0].decode()


def test_fit_says_what_it_understood_and_warns_of_one_product(tiny_vit, tmp_path, capsys):
    model = Recognizer(backbone=tiny_vit, size=28)
    model.fit(write(tmp_path, shots("{label}/{name}.png")))
    assert "2 products in 3 pictures, named by folder names" in capsys.readouterr().err
    with pytest.warns(InputWarning, match="only one product, 'tea'"):
        model.fit({tmp_path / "tea": "tea"})


def closing():
    for product in COLORS:
        with Image.open(io.BytesIO(png(product))) as image:
            yield image


def one_buffer(frame, paint):
    for color in COLORS.values():
        paint(frame, color)
        yield frame


def just_written():
    for product in COLORS:
        (file := io.BytesIO()).write(png(product))
        yield file


BATCH = np.stack([np.full((6, 8, 3), color, np.uint8) for color in COLORS.values()])
IN_MEMORY = {
    "a closing generator": closing,
    "one image": lambda: one_buffer(Image.new("RGB", (8, 6)), lambda x, color: x.paste(color, (0, 0, 8, 6))),
    "one array": lambda: one_buffer(BATCH[0].copy(), lambda x, color: np.copyto(x, np.uint8(color))),
    "open files": just_written,
    "bytes": lambda: [*map(png, COLORS)],
    "channels first": lambda: BATCH.transpose(0, 3, 1, 2),
    "tensors with gradients": lambda: (torch.tensor(BATCH).permute(0, 3, 1, 2) / 255).requires_grad_(),
}


@pytest.mark.parametrize("case", IN_MEMORY)
def test_pictures_in_memory_alone_and_together(case):
    assert seen(read_unlabeled(IN_MEMORY[case]())) == ["jam", "tea"]
    assert seen(read_unlabeled(next(iter(items := IN_MEMORY[case]())))) == ["jam"], items


def test_floats_just_over_one_are_white():
    assert read_unlabeled([np.full((2, 2), 1.0000001)])[0].decode().getpixel((0, 0)) == (255, 255, 255)


def test_labels_from_a_dictionary_an_enum_and_floats(tmp_path):
    paths = sorted(write(tmp_path, shots()).iterdir())
    assert read_labeled(dict(zip(paths, "bab", strict=True))).labels == [*"bab"]
    kinds = enum.Enum("Kind", {"A": "a", "B": "b", "C": "c"}, type=str)
    assert [repr(label) for label in read_labeled(paths, kinds).labels] == ["'a'", "'b'", "'c'"]
    with pytest.warns(InputWarning, match="no label: .*IMG_2"):
        assert repr(read_labeled(paths, np.array([1.0, np.nan, 2.0])).labels) == "[1, 2]"
    assert repr(read_labeled(paths, [1, 1.0, 2]).labels) == "[1, 1, 2]"


@pytest.mark.parametrize("twin", ["green\xa0tea", "green  tea", "green tea\u200b", "\u200egreen tea"])
def test_labels_that_differ_only_in_what_cannot_be_seen_are_one_product(twin):
    pictures = [Image.new("RGB", (8, 8), color) for color in ("red", "green", "blue")]
    assert read_labeled(pictures, [twin, "green tea", "greentea"]).labels == [*["green tea"] * 2, "greentea"]
    assert read_labeled(pictures, [twin, twin, "jam"]).labels == [twin, twin, "jam"]


@pytest.mark.parametrize("code", ["7.31E+12", "7,31E+12", "7.310865e+12", "73108650.0", "12.0"])
def test_a_code_that_was_rewritten_as_a_number_is_refused(code):
    pictures = [Image.new("RGB", (8, 8), color) for color in ("red", "green", "blue")]
    with pytest.raises(InputError, match=f"rewritten labels as numbers.*{code[:4]}"):
        read_labeled(pictures, [code, "12", "tea"])
    assert read_labeled(pictures, sizes := ["1.0", "1.5", "2E5"]).labels == sizes


def test_a_data_frame_is_a_manifest(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"Path": sorted(write(tmp_path, shots()).iterdir()), "label": [0, None, 2]})
    found, said = read(frame.assign(x0=0, y0=1, x1=4, y1=5))
    assert repr(found.labels) == "[0, 2]" and "IMG_2" in said and found.pictures[0].box == (0, 1, 4, 5)
    assert seen(read_unlabeled(frame)) == ["jam", "tea", "jam"]


def test_a_png_with_megabytes_of_an_editors_metadata():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Raw profile type 8bim", "00" * 2**21, zip=True)
    notes.add_itxt("XML:com.adobe.xmp", "<rdf:li>xmp.did</rdf:li>" * 2**17, zip=True)
    assert seen(read_unlabeled(png("tea", pnginfo=notes))) == ["tea"]


def test_importing_leaves_pillows_limit_alone():
    limit = "PIL.Image.MAX_IMAGE_PIXELS"
    code = f"import PIL.Image; before = {limit}; import abc_cct.data.images; assert {limit} == before"
    subprocess.run([sys.executable, "-c", code], check=True)
