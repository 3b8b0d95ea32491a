import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import product
from types import SimpleNamespace

import pytest

from abc_cct.data.datasets import load_dataset, read_layout

VIEWS = [(0, 0), *product([22, 45], range(0, 360, 30)), *product([90], range(0, 352, 22))]


def coil_zip(objects=100):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("coil-100/convertGroupppm2png.pl", "")
        for number in range(1, objects + 1):
            for azimuth in range(0, 360, 5):
                archive.writestr(f"coil-100/obj{number}__{azimuth}.png", "")
    return content.getvalue()


def eth_tgz(extra=()):
    names = [
        f"eth80-cropped256/cow{number}/{name.format(f'cow{number}-{polar:03}-{azimuth:03}')}"
        for number in range(1, 81)
        for polar, azimuth in VIEWS
        for name in ("{}.png", "maps/{}-map.png")
    ]
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        for name in [*names, *extra]:
            archive.addfile(tarfile.TarInfo(name))
    return content.getvalue()


def grocery_zip():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        kinds = ["Fruit/Apple/Pink-Lady", "Packages/Milk/Oat"]
        table = "".join(f"name,0,kind,0,/iconic/{kind}/1.jpg,/text.txt\n" for kind in kinds)
        archive.writestr("Grocery-main/dataset/classes.csv", "Name,ID,Coarse,ID,Iconic,Text\n" + table)
        for part in ("iconic", "train", "val", "test"):
            archive.writestr(
                f"Grocery-main/dataset/{part}.txt", "".join(f"{part}/{k}/1.jpg, 0, 0\n" for k in kinds)
            )
            for kind in kinds:
                archive.writestr(f"Grocery-main/dataset/{part}/{kind}/1.jpg", "")
    return content.getvalue()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server that answers with `body`, and an empty data folder."""
    state = SimpleNamespace(body=b"", status=200, missing=0, requests=0, data=tmp_path / "data")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            self.send_response(state.status)
            self.send_header("Content-Length", str(len(state.body) + state.missing))
            self.end_headers()
            self.wfile.write(state.body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("ABC_CCT_DATA", str(state.data))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/archive"
        state.options = lambda: ["--url", url, "--sha256", hashlib.sha256(state.body).hexdigest()]
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "archive", "sizes", "first"),
    [
        ("coil-100", coil_zip, [100, 3500, 1800], "obj1__0.png"),
        ("eth80", eth_tgz, [80, 1520, 800], "cow1-090-000.png"),
        ("grocery-store", grocery_zip, [1, 1, 1], "iconic/Packages/Milk/Oat/1.jpg"),
    ],
)
def test_a_set_is_downloaded_once_and_loads_by_name(cli, mirror, name, archive, sizes, first):
    mirror.body = archive()
    for _ in range(2):
        assert cli("download", name, *mirror.options()).out == f"{mirror.data / name}\n"
    job = load_dataset(name)
    assert [len(part.labels) for part in (job.catalog, job.pool, job.test)] == sizes
    assert job.catalog.pictures[0].name.endswith(first)
    assert mirror.requests == 1 and [path.name for path in mirror.data.iterdir()] == [name]


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        ("coil-100", lambda: {"status": 404}, "404"),
        ("coil-100", lambda: {"body": coil_zip(1), "missing": 9}, "Connection broken"),
        ("coil-100", lambda: {"body": b"<html>Please sign in"}, "is not an archive of coil-100"),
        ("coil-100", lambda: {"body": coil_zip(2)}, "should hold 100 objects"),
        ("eth80", lambda: {"body": eth_tgz()[:9000]}, "is not an archive of eth80"),
        ("eth80", lambda: {"body": eth_tgz(["../../outside"])}, "points outside it"),
        ("grocery-store", lambda: {"body": coil_zip(1)}, "no classes.csv"),
    ],
)
def test_a_failed_download_leaves_nothing(cli, mirror, name, fault, named):
    vars(mirror).update(fault())
    result = cli("download", name, *mirror.options())
    assert result.status == 2 and named in result.err
    assert list(mirror.data.iterdir()) == []


def test_a_missing_set_says_how_to_get_it(cli, mirror, tmp_path):
    result = cli("reproduce", "abc-table4", "--scale", "cpu", "-o", tmp_path)
    assert result.status == 2 and "abc-cct download coil-100" in result.err


@pytest.mark.parametrize("held_out", ["val", "test"])
@pytest.mark.parametrize("name", ["coil-100", "eth80", "grocery-store"])
def test_our_splits_equal_the_manifests(real_data, name, held_out):
    def rows(job):
        return [
            sorted(
                (each.source.resolve(), label, each.angles)
                for each, label in zip(part.pictures, part.labels, strict=True)
            )
            for part in (job.catalog, job.pool, job.test)
        ]

    if not ((real_data / "splits" / name).is_dir() and (real_data / name).is_dir()):
        pytest.skip(f"needs both {name} and manifests of it")
    assert rows(read_layout(name, real_data / name, held_out)) == rows(load_dataset(name, held_out))


def test_a_tar_unpacks_on_a_python_without_extraction_filters(cli, mirror, monkeypatch):
    unfiltered = tarfile.TarFile.extractall
    monkeypatch.setattr(tarfile.TarFile, "extractall", lambda self, path=".": unfiltered(self, path))
    mirror.body = eth_tgz()
    assert cli("download", "eth80", *mirror.options()).status == 0


def test_a_set_without_a_download_says_why(cli, mirror):
    result = cli("download", "norges")
    assert result.status == 2 and "no terms of use" in result.err and mirror.requests == 0
