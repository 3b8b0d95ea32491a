"""One picture, stored in each color space and format that cameras and editors write."""

import hashlib
import io
import json
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from abc_cct.data.collections import read_unlabeled
from abc_cct.data.images import Picture
from abc_cct.runtime.cache import ArrayCache, cache_folder

COLORS = np.random.default_rng(0).integers(30, 256, (4, 6, 3), np.uint8)
COLORS[0, :2] = [[255] * 3, [0] * 3]
SHOWN = COLORS.repeat(16, 0).repeat(16, 1)
LIGHT = np.where(SHOWN <= 10, SHOWN / 255 / 12.92, ((SHOWN / 255 + 0.055) / 1.055) ** 2.4)
PRIMARIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    9: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    12: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def to_xyz(primaries):
    corners = np.array([[x, y, 1 - x - y] for x, y in PRIMARIES[primaries]]).T
    return corners * np.linalg.solve(corners, [0.9505, 1, 1.089])


def signal(primaries, curve):
    """The picture in 16 bits, by ITU-R BT.2100 and IEC 61966-2-1. HDR has its white at 203 nits."""
    light = (LIGHT @ np.linalg.solve(to_xyz(primaries), to_xyz(1)).T).clip(1e-9, 1)
    if curve == 16:
        power = (light * 0.0203) ** (1305 / 8192)
        values = ((107 + 2413 * power) / (128 + 2392 * power)) ** (2523 / 32)
    elif curve == 18:
        scene = 0.203 * light * (0.203 * light @ to_xyz(9)[1])[..., None] ** (-1 / 6)
        high = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        values = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    else:
        values = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (65535 * values).round().astype(np.uint16)


def saved(values, kind, **options):
    Image.fromarray(np.uint8(values / 257 + 0.5)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def heic(values, primaries, curve):
    tags = {"color_primaries": primaries, "transfer_characteristics": curve, "matrix_coefficients": 9}
    picture = pillow_heif.from_bytes("RGB;16", values.shape[1::-1], values.astype("<u2").tobytes())
    picture.save(file := io.BytesIO(), quality=95, chroma=444, **tags)
    return file.getvalue()


def avif(values, primaries, curve):
    before, box, after = saved(values, "AVIF", quality=95, subsampling="4:4:4").partition(b"colrnclx")
    return before + box + struct.pack(">HH", primaries, curve) + after[4:]


def png(values, primaries, curve, full_range=1):
    content = cv2.imencode(".png", values[..., [2, 1, 0, 3][: values.shape[2]]])[1].tobytes()
    chunk = b"cICP" + bytes([primaries, curve, 0, full_range])
    return content[:33] + struct.pack(">I8sI", 4, chunk, zlib.crc32(chunk)) + content[33:]


def narrow_png(values, primaries, curve):
    return png(np.uint16(values * (219 / 256) + 4096), primaries, curve, full_range=0)


def error(item):
    (picture,) = read_unlabeled(item)
    return np.abs(np.asarray(picture.decode(), int) - SHOWN).mean()


@pytest.mark.parametrize("write", [heic, avif, png, narrow_png])
@pytest.mark.parametrize(("primaries", "curve"), [(9, 16), (9, 18), (12, 13), (1, 13)])
def test_code_points_are_applied(write, primaries, curve):
    values = signal(primaries, curve)
    assert error(write(values, primaries, curve)) < (4 if write is avif else 3)  # Pillow's AVIF has 8 bits.
    assert primaries == 1 or error(write(values, 2, 2)) > 6


@pytest.mark.parametrize("write", [heic, avif, png])
def test_an_image_that_the_caller_opened_is_converted_once(tmp_path, write):
    (path := tmp_path / "photo").write_bytes(content := write(signal(9, 16), 9, 16))
    with Image.open(path) as loaded:
        loaded.load()
    for image in (loaded, Image.open(io.BytesIO(content))):
        assert max(error(image), error(image), error(iter([image])), error(Picture.of(image).decode())) < 4


def test_what_is_transparent_is_white_in_hdr_too():
    values = np.dstack([signal(9, 16), np.full(SHOWN.shape[:2], 65535, np.uint16)])
    values[:16, :16] = 0
    assert error(png(values, 9, 16)) < 3


def profile(space, **tags):
    """An ICC profile with these tags."""
    table, body = b"", b""
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    rest = SRGB[4:16] + space + SRGB[20:128] + struct.pack(">I", len(tags)) + table + body
    return struct.pack(">I", 4 + len(rest)) + rest


def fixed(values):
    return (np.array(values) * 65536).round().astype(">i4").tobytes()


def rgb_profile(primaries, name, **tags):
    to_d50 = [[1.0479, 0.0229, -0.0502], [0.0296, 0.9905, -0.0171], [-0.0092, 0.0151, 0.7519]]
    for channel, corner in zip("rgb", (to_d50 @ to_xyz(primaries)).T, strict=True):
        tags[f"{channel}XYZ"] = b"XYZ \0\0\0\0" + fixed(corner)
        tags[f"{channel}TRC"] = b"para\0\0\0\0\0\3\0\0" + fixed([2.4, 0.9479, 0.0521, 0.0774, 0.04045])
    text = struct.pack(">4s4xII4sII", b"mluc", 1, 12, b"enUS", 2 * len(name), 28) + name.encode("utf-16-be")
    return profile(b"RGB ", desc=text, **tags)


def test_a_profile_counts_by_its_content_and_not_by_its_name():
    wide, values = rgb_profile(12, "Display P3 Gamut with sRGB Transfer"), signal(12, 13)
    assert error(saved(values, "JPEG", icc_profile=wide, quality=98, subsampling=0)) < 2
    indexed = Image.fromarray(np.uint8(values / 257 + 0.5)).quantize(24)
    indexed.save(file := io.BytesIO(), "PNG", icc_profile=wide)
    assert error(file) < 2
    assert error(saved(signal(1, 13), "PNG", icc_profile=rgb_profile(1, "Office monitor"))) == 0


def test_an_hdr_profile_is_read_by_its_code_points():
    hdr = rgb_profile(9, "Rec. 2100 PQ", cicp=b"cicp\0\0\0\0" + bytes([9, 16, 0, 1]))
    assert error(saved(signal(9, 16), "PNG", icc_profile=hdr)) < 3


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_a_gray_profile_is_applied(mode):
    linear = profile(b"GRAY", kTRC=b"curv" + bytes(8))
    Image.new("L", (2, 2), 55).convert(mode).save(file := io.BytesIO(), "PNG", icc_profile=linear)
    assert Picture.of(file).decode().getpixel((0, 0)) == pytest.approx((128,) * 3, abs=1)


def test_features_that_were_cached_before_colors_were_converted_are_not_served(tmp_path, monkeypatch):
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path))
    (cache := ArrayCache(method := {"kind": "summary"})).put("c0ffee", np.ones(3))
    (entry,) = cache_folder().glob("*/c0/ffee")
    entry.parents[1].rename(tmp_path / hashlib.sha256(json.dumps(method).encode()).hexdigest()[:24])
    assert cache.get("c0ffee") is None
