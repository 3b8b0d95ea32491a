"""Ordinary but awkward input, and the limits."""

import io
import json
import os
import shutil
import struct
import sys
import tracemalloc
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import inflate64
import numpy as np
import pytest
from PIL import Image, ImageCms

from abc_cct import Comparator, InputError, InputWarning, Recognizer
from abc_cct.data.collections import read_labeled, read_unlabeled
from abc_cct.data.images import Picture
from abc_cct.data.pixels import decode_pixels
from abc_cct.runtime import defaults


def png(color, size=(8, 8)):
    Image.new("RGB", size, color).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def renamed(path, names):
    """Put raw bytes in place of placeholder names, as a writer does that sets no UTF-8 flag."""
    content = path.read_bytes()
    for placeholder, raw in names.items():
        content = content.replace(placeholder.encode(), raw)
    path.write_bytes(content)
    return path


def zip_of_raw_names(tmp_path, encoding, labels):
    raw = [label.encode(encoding) for label in labels]
    names = {letter * len(each): each for letter, each in zip("QZ", raw, strict=True)}
    files = {f"shop\\{name}\\{view}.png": png("red") for name in names for view in range(3)}
    return renamed(write_zip(tmp_path / "shop.zip", files), names)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("utf-8", ["cafe\u0301", "牛乳"]),
        ("cp932", ["牛乳とお茶", "ソース"]),  # The second has a backslash's byte in it.
    ],
)
def test_zip_names_in_a_systems_own_encoding(tmp_path, encoding, labels):
    found = read_labeled(zip_of_raw_names(tmp_path, encoding, labels))
    assert {*found.labels} == {label.replace("e\u0301", "é") for label in labels}
    assert found.pictures[0].decode().getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(("encoding", "labels"), [("cp850", ["Caffè", "Smør"]), ("cp852", ["Mąka", "Sól"])])
def test_zip_names_of_unknown_encoding_serve_for_photos_but_not_as_labels(tmp_path, encoding, labels):
    path = zip_of_raw_names(tmp_path, encoding, labels)
    assert [each.decode().getpixel((0, 0)) for each in read_unlabeled(path)] == [(255, 0, 0)] * 6
    with pytest.raises(InputError, match=r"shop\.zip.* UTF-8"):
        read_labeled(path)


def test_a_unicode_path_field_wins_over_the_short_name(tmp_path):
    entry, true = zipfile.ZipInfo("__.png"), "电钻.png".encode()
    entry.extra = struct.pack("<HHBI", 0x7075, 5 + len(true), 1, zlib.crc32(b"__.png")) + true
    assert read_labeled(write_zip(tmp_path / "shop.zip", {entry: png("red")})).labels == ["电钻"]


def with_header(path, method=None, crc=None, size=None, flags=None):
    """Overwrite what the directory of a one-file zip says about it."""
    content = bytearray(path.read_bytes())
    for offset, form, value in [(8, "<H", flags), (10, "<H", method), (16, "<I", crc), (24, "<I", size)]:
        if value is not None:
            struct.pack_into(form, content, content.rindex(b"PK\1\2") + offset, value)
    path.write_bytes(content)
    return path


def test_deflate64(tmp_path):
    deflater, content = inflate64.Deflater(), png("blue")
    path = write_zip(
        tmp_path / "a.zip", {"a.png": deflater.deflate(content) + deflater.flush()}, zipfile.ZIP_STORED
    )
    (picture,) = read_unlabeled(with_header(path, 9, zlib.crc32(content), len(content)))
    assert picture.decode().getpixel((0, 0)) == (0, 0, 255)
    with pytest.raises(InputError, match="checksum"):
        read_unlabeled(with_header(path, crc=1))[0].decode()


def test_a_zip_names_what_it_cannot_give(tmp_path):
    with (
        pytest.warns(UserWarning, match="Duplicate"),
        zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive,
    ):
        for name, content in [("tea/a.png", png("red")), ("tea/a.png", png("blue")), ("kettle/", "")]:
            archive.writestr(f"shop/{name}", content)
    with pytest.warns(InputWarning) as said:
        found = read_labeled(path)
    assert found.labels == ["tea"] and found.pictures[0].decode().getpixel((0, 0)) == (0, 0, 255)
    assert "second file" in str(said[0].message) and "kettle" in str(said[1].message)
    with pytest.raises(InputError, match="password"):
        read_unlabeled(with_header(write_zip(path, {"a.png": png("red")}), flags=1))[0].decode()


def layout(root, names, as_zip):
    if as_zip:
        return write_zip(
            root / "all.zip",
            {name: png("red") if name.endswith("png") else text for name, text in names.items()},
        )
    for name, text in names.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png("red") if name.endswith("png") else text)
    return root


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize(
    ("pictures", "others", "labels", "named"),
    [
        ("out/shop/jam/1.png out/shop/tea/1.png", {"out/boxes.json": b"[]"}, ["jam", "tea"], "boxes.json"),
        ("a/1.png b/2.png", {"labels.csv": b"Bild;Artikel\n1.png;tea"}, ["a", "b"], "labels.csv is not used"),
        ("1.png new/2.png", {"labels.txt": "path\tlabel\n1.png\ttea".encode("utf-16")}, ["tea"], "new/2.png"),
        (
            "jam.png tea.png",
            {"more.zip": b"", "IMG_1": b"", "a.orf": b""},
            ["jam", "tea"],
            "IMG_1, a.orf, more.zip",
        ),
    ],
)
def test_nothing_is_dropped_or_relabeled_in_silence(tmp_path, as_zip, pictures, others, labels, named):
    with pytest.warns(InputWarning) as said:
        found = read_labeled(layout(tmp_path, dict.fromkeys(pictures.split()) | others, as_zip))
    assert found.labels == labels and any(named in str(each.message) for each in said)


@pytest.mark.parametrize("as_zip", [False, True])
def test_a_drawing_of_found_products_is_neither_a_photo_nor_a_product(tmp_path, as_zip):
    drawings = {"tea.found.jpg": png("blue"), "drawn/TEA.FOUND.JPG": png("blue")}
    source = layout(tmp_path, {"tea.png": None} | drawings, as_zip)
    with pytest.warns(InputWarning, match="drawings .*tea.found.jpg"):
        assert read_labeled(source).labels == ["tea"] and len(read_unlabeled(source)) == 1


def test_a_raw_photo_keeps_its_row(cli, job, tmp_path):
    result = cli("predict", job / "model", layout(tmp_path, {"1.png": None, "2.dng": png("red")}, False))
    assert [line.endswith("not supported") for line in result.out.splitlines()] == [False, False, True]


def test_a_color_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"xxxx").replace(b"bXYZ", b"rXYZ").replace(b"xxxx", b"bXYZ")
    image = Image.new("RGB", (2, 2), (200, 30, 30))
    for content, shown in [
        (swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be")), (30, 30, 200)),
        (b"?", (200, 30, 30)),
    ]:
        image.info["icc_profile"] = content
        assert Picture.of(image).decode().getpixel((0, 0)) == pytest.approx(shown, abs=2)


def test_a_200_megapixel_photo_passes(cli, job, tmp_path):
    Image.new("L", (16320, 12240), 200).save(tmp_path / "phone.jpg")
    result = cli("predict", job / "model", tmp_path / "phone.jpg")
    assert result.status == 0 and result.err == "" and "product-0" in result.out


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "AVIF", "WEBP", "TIFF", "GIF"])
def test_pillows_limit_neither_refuses_a_picture_nor_stays_changed(monkeypatch, kind):
    Image.new("RGB", (64, 48), "red").save(file := io.BytesIO(), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with ThreadPoolExecutor(4) as threads:
        sizes = {*threads.map(lambda _: Picture.of(file.getvalue()).decode().size, range(40))}
    assert sizes == {(64, 48)} and Image.MAX_IMAGE_PIXELS == 100


def announcing(side):
    def make(folder):
        header = b"IHDR" + struct.pack(">II", side, side) + png("red")[24:29]
        content = png("red")[:12] + header + struct.pack(">I", zlib.crc32(header)) + png("red")[33:]
        (folder / "huge.png").write_bytes(content)
        return folder

    return make


def sparse(name, size):
    def make(folder):
        (folder / name).touch()
        os.truncate(folder / name, size + 1)
        return folder / name

    return make


def deep_folder(folder):
    folder.joinpath(*"a" * (defaults.MAX_DEPTH + 1)).mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (announcing(16_001), "huge.png .* 256 megapixels"),
        (announcing(60_000), "huge.png .* 256 megapixels"),
        (sparse("big.jpg", defaults.MAX_FILE_BYTES), "big.jpg .* 1 GiB"),
        (sparse("big.csv", defaults.MAX_FILE_BYTES), "big.csv.* 1 GiB"),
        (sparse("big.zip", defaults.MAX_ARCHIVE_BYTES), "big.zip .* 256 GiB"),
        (lambda folder: with_header(write_zip(folder / "a.zip", {"a.png": "0"}), size=2**31), "100 times"),
        (lambda folder: with_header(write_zip(folder / "a.zip", {"a.png": bytes(2**26)}), size=9), "a.png"),
        (lambda folder: write_zip(folder / "a.zip", {"a/" * 33 + "a.png": ""}), "32 folders"),
        (deep_folder, "32 folders"),
    ],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_past_a_limit_there_is_a_refusal_in_little_memory(tmp_path, make, named):
    path = make(tmp_path)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=named):
            read_labeled(path).pictures[0].decode()
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_no_room_for_decoded_pixels_is_an_error_and_not_a_crash(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(InputError, match="TMPDIR can move: No space"):
        decode_pixels([Picture.of(Image.new("RGB", (8, 8)))], 8)


def test_evaluate_counts_copies_once_and_warns_of_training_pictures(cli, job, tmp_path):
    for name, copy in [("test/0000.jpg", "a.jpg"), ("test/0000.jpg", "b.jpg"), ("pool/0000.jpg", "c.jpg")]:
        (tmp_path / "product-01").mkdir(exist_ok=True)
        shutil.copy(job / name, tmp_path / "product-01" / copy)
    result = cli("evaluate", job / "model", tmp_path, "--json")
    assert json.loads(result.out)["count"] == 2
    copies, trained = result.err.splitlines()
    assert "b.jpg" in copies and "1 of these pictures were trained on" in trained and "c.jpg" in trained
    assert cli("evaluate", job / "model", job / "test.csv").err == ""


def test_odd_labels_and_names_come_back_from_predictions(cli, job, tiny_vit, tmp_path):
    labels = ["=cmd|'x'!A1", " <b>thé ", "007"]
    for label, picture in zip(labels, sorted((job / "catalog").iterdir()), strict=True):
        (tmp_path / "shop" / label).mkdir(parents=True)
        shutil.copy(picture, tmp_path / "shop" / label / '@a, "b".jpg')
    assert cli("fit", tmp_path / "shop", "-o", tmp_path / "model", "--backbone", tiny_vit).status == 0
    assert cli("predict", tmp_path / "model", tmp_path / "shop", "-o", tmp_path / "shop/out.csv").status == 0
    back = read_labeled(tmp_path / "shop/out.csv")
    assert back.labels == sorted(labels) and all(picture.decode() for picture in back.pictures)
    assert "\n=" not in (text := (tmp_path / "shop/out.csv").read_text(encoding="utf-8")) and ",=" not in text


def noise(count, side=16):
    return list(np.random.default_rng(count).integers(256, size=(count, side, side, 3), dtype=np.uint8))


BLANK = [np.full((side, side, 3), 255, np.uint8) for side in range(4, 34)]
DEGENERATE = {
    "one class": (noise(1), "a", noise(9)),
    "an empty pool": (noise(2), "ab", []),
    "a pool smaller than the class count": (noise(6), "abcdef", noise(2)),
    "a blank pool": (noise(2), "ab", BLANK),
    "nothing but blanks": (BLANK[:2], "ab", BLANK[2:]),
    "a pool of one picture many times": (noise(2), "ab", noise(1) * 30),
    "a pool that is the catalog": (noise(3), "abc", noise(3)),
    "single pixels": (noise(2, 1), "ab", noise(25, 1)),
    "very uneven labels": (noise(101), "a" * 100 + "b", noise(30)),
}


@pytest.mark.filterwarnings("ignore::abc_cct.InputWarning")
@pytest.mark.parametrize("recipe", ["fast", "finetune", "paper"])
@pytest.mark.parametrize("case", DEGENERATE)
def test_a_degenerate_job_gives_a_model_that_can_be_saved_and_used(tiny_vit, tmp_path, case, recipe):
    catalog, labels, pool = DEGENERATE[case]
    training = {} if recipe == "fast" else {"steps": 3, "batch_size": 2}
    model = Recognizer(recipe=recipe, backbone=tiny_vit, size=28, **training)
    model.fit(catalog, [*labels], pool=pool).save(tmp_path)
    probabilities = Recognizer.load(tmp_path).predict_proba([catalog[-1], BLANK[0]])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    if recipe == "fast" and case != "nothing but blanks":
        assert model.classes_[probabilities[0].argmax()] == labels[-1]


@pytest.mark.filterwarnings("ignore::abc_cct.InputWarning")
@pytest.mark.parametrize("pool", [BLANK, noise(4, 1)], ids=["blank", "four pixels"])
def test_a_comparator_survives_a_degenerate_pool(tiny_vit, pool):
    model = Comparator(backbone=tiny_vit, size=28, steps=3, batch_size=2).fit(noise(3), [*"aab"], pool=pool)
    assert np.isfinite(model.compare(pool[:2], pool[:2])).all() and {*model.group(pool, 2)} <= {0, 1}


def test_only_the_start_of_an_unrelated_table_is_read(tmp_path):
    layout(tmp_path, {"jam.png": None, "sales.csv": b"day,amount\n" + b"2024-05-01,3\n" * 10**4}, False)
    os.truncate(tmp_path / "sales.csv", defaults.MAX_FILE_BYTES + 1)
    assert len(read_unlabeled(tmp_path)) == 1 and read_labeled(tmp_path).labels == ["jam"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these names")
def test_names_that_are_not_utf8_or_have_a_backslash_come_back_from_predictions(cli, job, tmp_path):
    names = sorted([os.fsdecode(b"caf\xe9.jpg"), "a\\b.jpg", "thé.jpg"])
    for number, name in enumerate(names):
        shutil.copy(job / f"test/000{number}.jpg", tmp_path / name)
    assert cli("predict", job / "model", tmp_path, "-o", tmp_path / "out.csv").status == 0
    assert "thé.jpg" in (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert [picture.source.name for picture in read_labeled(tmp_path / "out.csv").pictures] == names
    assert cli("fit", tmp_path, "-o", tmp_path / "model").status == 0
    assert "caf\\xe9" in Recognizer.load(tmp_path / "model").classes_


def test_a_pattern_that_the_shell_left_alone_is_expanded(cli, job):
    assert cli("predict", job / "model", job / "test/000[01].j*g").out.count("product-01,") == 2
    assert "*.gif does not exist" in cli("predict", job / "model", job / "test/*.gif").err
