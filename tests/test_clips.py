"""Clips as phones and editors write them, from the decoder to the commands."""

import csv
import io
import struct
import warnings
from fractions import Fraction
from unittest.mock import patch
from zipfile import ZipFile

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.clips import Clip, read_frames, write_clip
from abc_cct.data.turntable import draw_turntable
from abc_cct.fast import self_training

pytestmark = pytest.mark.filterwarnings("error::abc_cct.InputWarning")


def pattern(seed):
    colors = np.random.default_rng(seed).integers(30, 225, (4, 6, 3), np.uint8)
    return Image.fromarray(colors).resize((96, 64), Image.Resampling.NEAREST)


VIEWS = [pattern(seed) for seed in range(12)]


def film(path, images=VIEWS, *, codec="libx264", times=None, prepare=None, muxer=None, **settings):
    """Writes a clip with a key frame at every fourth frame. `times` are in hundredths of a second."""
    options = {"crf": "12", "g": "4", "x265-params": "log-level=none:pools=none"}
    with av.open(str(path), "w", options=muxer or {}) as container:
        video = container.add_stream(codec, 10, options, time_base=Fraction(1, 100))
        for name, value in {"width": images[0].width, "height": images[0].height, **settings}.items():
            setattr(video.cctx, name, value)
        video.cctx.time_base = Fraction(1, 100)
        if prepare:
            prepare(video)
        for image, time in zip(images, times or range(0, 10 * len(images), 10), strict=True):
            matrix = {1: "ITU709", 9: "BT2020"}.get(settings.get("colorspace"), "ITU601")
            frame = av.VideoFrame.from_image(image).reformat(
                format=video.cctx.pix_fmt,
                dst_colorspace=matrix,
                dst_color_range=settings.get("color_range", 1),
            )
            frame.pts, frame.time_base = time, Fraction(1, 100)
            container.mux(video.encode(frame))
        container.mux(video.encode())
    return path


def frames_of(path, **options):
    frames, faults = read_frames([clip := Clip(path.name, path)], **options)
    assert not faults
    return frames[clip]


def shows(frame, view, within=3):
    """Compares the middles of the squares, since a codec smears color across their edges."""
    ours, theirs = (np.asarray(image, float)[8::16, 8::16] for image in (frame.decode(), view))
    return frame.decode().size == view.size and np.abs(ours - theirs).mean() < within


def shows_all(frames, views):
    return len(frames) == len(views) and all(map(shows, frames, views))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.mov", {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        ("hd.mp4", {"colorspace": 1}),
        ("full-range.mp4", {"color_range": 2}),
    ],
)
def test_each_view_is_read_in_its_colors(tmp_path, name, settings):
    assert shows_all(frames_of(film(tmp_path / name, **settings)), VIEWS)


def test_hdr_is_shown_in_ordinary_colors(tmp_path):
    """The signal follows ITU-R BT.2100's HLG, with white at 203 of 1,000 nits as BT.2408 advises."""
    to_wide = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    shown = (np.asarray(VIEWS[0]) / 255) ** 2.4 @ to_wide.T * 0.203
    light = shown * (shown @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
    high = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
    stored = Image.fromarray(np.uint8(255 * np.where(light <= 1 / 12, np.sqrt(3 * light), high)))
    tags = {"pix_fmt": "yuv420p10le", "color_trc": 18, "color_primaries": 9, "colorspace": 9}
    still = [stored] * 3  # With fewer frames, x265 leaves their decoding times unset.
    (frame,) = frames_of(film(tmp_path / "a.mov", still, codec="libx265", **tags))
    assert shows(frame, VIEWS[0], within=9) and not shows(frame, stored, within=18)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_clip_is_turned_upright_exactly_once(tmp_path, degrees, mirrored):
    stored = (ImageOps.mirror(VIEWS[0]) if mirrored else VIEWS[0]).rotate(-degrees, expand=True)
    path = film(
        tmp_path / "a.mov", [stored], prepare=lambda video: video.set_display_rotation(degrees, mirrored)
    )
    assert shows_all([*frames_of(path), Clip(path.name, path)], [VIEWS[0]] * 2)


def test_oblong_pixels_are_made_square(tmp_path):
    stored = VIEWS[0].resize((48, 64), Image.Resampling.NEAREST)
    (frame,) = frames_of(film(tmp_path / "a.mp4", [stored], sample_aspect_ratio=Fraction(2)))
    assert shows(frame, VIEWS[0])


def test_a_header_that_overcounts_frames_repeats_none(tmp_path):
    trimmed = film(tmp_path / "a.mp4", times=range(-30, 90, 10))  # An edit list hides what is before 0.
    with av.open(str(trimmed)) as container:
        assert container.streams.video[0].frames == 12
    assert shows_all(frames_of(trimmed), VIEWS[3:])


def test_a_variable_frame_rate_loses_no_view_and_keeps_the_times(tmp_path):
    times = [0, 1, 2, 3, 100, 400, 402, 404, 500, 900, 901, 902]
    frames = frames_of(film(tmp_path / "a.webm", codec="libvpx-vp9", times=times))
    assert shows_all(frames, VIEWS)
    assert [each.name for each in frames] == [f"a.webm#t={time / 100}" for time in times]


def test_a_long_clip_gives_few_frames_from_end_to_end(tmp_path):
    frames = frames_of(film(tmp_path / "a.mp4", [pattern(seed) for seed in range(100)]), most=8)
    times = [0, *(float(each.name.partition("=")[2]) for each in frames), 10]
    assert 4 <= len(frames) <= 8 and 0 <= min(np.diff(times)) <= max(np.diff(times)) < 3.2


def test_black_frames_and_a_view_that_comes_again_are_left_out(tmp_path):
    black = Image.new("RGB", VIEWS[0].size)
    assert shows_all(frames_of(film(tmp_path / "a.mp4", [black, *VIEWS[:3], VIEWS[0], black])), VIEWS[:3])


@pytest.mark.parametrize(
    ("name", "settings"),
    [("a.mp4", {"muxer": {"movflags": "faststart"}}), ("a.webm", {"codec": "libvpx-vp9"})],
)
def test_a_clip_that_is_cut_short_is_named_and_its_start_is_used(tmp_path, name, settings):
    content = film(path := tmp_path / name, times=range(0, 600, 50), **settings).read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    with pytest.warns(InputWarning, match=f"{name} is damaged or cut short"):
        frames = frames_of(path)
    assert 3 <= len(frames) < 12 and shows_all(frames[:3], VIEWS[:3])


def test_damage_in_the_middle_costs_only_the_frames_that_it_spoils(tmp_path):
    with av.open(str(path := film(tmp_path / "a.mp4", max_b_frames=0))) as container:
        start = list(container.demux())[5].pos
    with path.open("r+b") as file:
        file.seek(start)
        file.write(struct.pack(">I", 2**30))
    with pytest.warns(InputWarning, match="a.mp4 is damaged"):
        frames = frames_of(path)
    assert all(any(shows(frame, view) for view in VIEWS) for frame in frames)
    assert shows_all(frames[:4] + frames[-4:], VIEWS[:4] + VIEWS[-4:])


@pytest.mark.parametrize("filling", [b"\0", b"\x5a", b""], ids=["zeros", "other bytes", "cut out"])
@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [("a.webm", "libvpx", {}), ("live.webm", "libvpx", {"live": "1"}), ("a.mkv", "libx264", {})],
)
def test_holes_are_named_and_no_frame_is_built_on_a_lost_one(tmp_path, name, codec, muxer, filling):
    muxer, path = muxer | {"cluster_time_limit": "1"}, tmp_path / name
    settings = {"times": [*range(6), *range(500, 2300, 300)], "max_b_frames": 0, "bit_rate": 10**7}
    content = bytearray(film(path, codec=codec, muxer=muxer, **settings).read_bytes())
    assert len(whole := frames_of(path)) == 12  # Its pauses are no holes.
    with av.open(str(path)) as container:
        packets = list(container.demux())
    for lost in (packets[5], packets[1]):
        content[lost.pos - 3 : lost.pos + 20] = filling * 23
    path.write_bytes(content)
    with pytest.warns(InputWarning, match=f"{name} is damaged"):
        frames = frames_of(path)
    assert {each.digest for each in frames} == {whole[at].digest for at in (0, 4, 8, 9, 10, 11)}


def test_an_avi_that_lost_one_frame_is_named(tmp_path):
    content = film(path := tmp_path / "a.avi", VIEWS * 3, codec="mjpeg", color_range=2).read_bytes()
    with av.open(str(path)) as container:
        lost = list(container.demux())[5]
    path.write_bytes(content[: lost.pos - 8] + content[lost.pos + lost.size :])
    with pytest.warns(InputWarning, match="a.avi is damaged"):
        frames_of(path)


def test_a_file_that_is_no_clip_is_a_fault_with_its_name(tmp_path):
    whole = film(tmp_path / "whole.mp4").read_bytes()
    contents = {
        "empty": b"",
        "page": b"<html>",
        "cut": whole[:999],
        "list": b"ffconcat version 1.0\nfile whole.mp4",
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    clips = [Clip(f"{name}.mp4", tmp_path / f"{name}.mp4") for name in [*contents, "gone"]]
    frames, faults = read_frames(clips)
    assert not frames and all(clip.name in str(faults[clip]) for clip in clips)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Three drawn products, each with a catalog picture and a clip of its other views."""
    folder, job = tmp_path_factory.mktemp("shop"), draw_turntable(3, views=6)
    for part in ("catalog", "clips"):
        (folder / part).mkdir()
    for picture, label in zip(job.catalog.pictures, job.catalog.labels, strict=True):
        picture.decode().save(folder / f"catalog/{label}.png")
        write_clip(folder / f"clips/{label}.MP4", [each.decode() for each in job.pool.only({label}).pictures])
    return folder


@pytest.fixture
def small(tiny_vit):
    return Recognizer(backbone=tiny_vit, size=28)


def test_a_clip_in_a_catalog_labels_all_its_frames_and_gets_one_row(cli, shop, small, tmp_path):
    small.fit(shop / "clips").save(tmp_path / "model")
    assert [each.label for each in small.record_.catalog] == [
        f"product-0{n}" for n in "123" for _ in range(5)
    ]
    (tmp_path / "bad.mov").write_text("<html>")
    warnings.simplefilter("default", InputWarning)
    result = cli("predict", tmp_path / "model", shop / "clips", tmp_path / "bad.mov", shop / "catalog")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["label"] for row in rows[:4]] == ["product-01", "product-02", "product-03", ""]
    assert len(rows) == 7 and rows[0]["path"].endswith("01.MP4") and "bad.mov" in rows[3]["error"]


def test_a_clip_is_recognized_by_the_mean_of_its_frames(shop, small):
    path = shop / "clips/product-02.MP4"
    each = small.fit(shop / "catalog").predict_proba(frames_of(path))
    np.testing.assert_allclose(small.predict_proba(path), each.mean(axis=0, keepdims=True))
    np.testing.assert_array_equal(small.predict_proba(path.read_bytes()), small.predict_proba(path))


def test_a_zipped_pool_of_clips_is_learned_with_its_links_and_a_damaged_one_is_named(shop, small, tmp_path):
    with ZipFile(tmp_path / "pool.zip", "w") as archive:
        archive.writestr("bad.webm", "<html>")
        for path in (shop / "clips").iterdir():
            archive.write(path, path.name)
    blend = patch.object(self_training, "blend_along", wraps=self_training.blend_along)
    with pytest.warns(InputWarning, match="bad.webm"), blend as blended:
        small.set_params(decide={"pool": True}).fit(shop / "catalog", pool=tmp_path / "pool.zip")
    assert len(small.record_.photos) == 15 and blended.call_args_list[0].args[2].shape == (2, 12)


def test_a_title_that_two_products_share_is_left_out_but_a_shared_clip_is_refused(small, tmp_path):
    paths = [
        film(tmp_path / f"{at}.mp4", [VIEWS[0], VIEWS[at]], codec="mjpeg", color_range=2) for at in (1, 2)
    ]
    assert [each.name for each in small.fit(paths, ["a", "b"]).record_.catalog] == [
        "1.mp4#t=0.1",
        "2.mp4#t=0.1",
    ]
    with pytest.raises(InputError, match="two labels"):
        small.fit(paths[:1] * 2, ["a", "b"])


def test_metadata_that_is_not_utf_8_does_no_harm(tmp_path):
    path = film(tmp_path / "a.mp4", prepare=lambda video: video.metadata.update(handler_name="caf???"))
    content = path.read_bytes()
    assert b"caf???" in content
    path.write_bytes(content.replace(b"caf???", b"caf\xe9\xff\xfe"))
    assert shows_all(frames_of(path), VIEWS)
