import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from browsers import BROWSERS, launched

from abc_cct.cli import main
from abc_cct.data.turntable import draw_turntable, write_turntable
from abc_cct.nets.embedding import Embedder

# A test that names no precision runs in this one on every processor, and so do the commands that it starts.
os.environ["ABC_CCT_PRECISION"] = "float32"


@pytest.fixture(scope="session")
def common_folder(tmp_path_factory):
    """A folder for this run of the tests, which all of its workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def private_cache(common_folder):
    os.environ.setdefault("ABC_CCT_CACHE", str(common_folder / "cache"))
    os.environ["XDG_STATE_HOME"] = str(common_folder / "state")


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, tmp_path_factory):
    """Headless Chromium, and then Firefox. Without one its tests are skipped, except in CI."""
    if not (program := next(filter(None, map(shutil.which, BROWSERS[request.param])), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {request.param} on the PATH")
    with launched(request.param, program, tmp_path_factory.mktemp("Downloads")) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a file in the browser. A page may raise no error, and fetch nothing."""
    yield browser.visit
    assert browser.reset() == []


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """Three drawn products on disk, with a model of them."""
    folder = tmp_path_factory.mktemp("job")
    write_turntable(draw_turntable(3), folder)
    assert main(["fit", f"{folder}/catalog.csv", f"{folder}/pool.csv", "-o", f"{folder}/model"]) == 0
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ABC_CCT_DATA"):
        pytest.skip("ABC_CCT_DATA is not set, so there is no real data to test on")
    return Path(os.environ["ABC_CCT_DATA"])


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """A folder with a small random DINOv2."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("vit")
    Dinov2Model(Dinov2Config(hidden_size=32, num_hidden_layers=3, num_attention_heads=2)).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def feature_agreement(tiny_vit):
    def lowest_cosine_with_float32(device, precision):
        pictures = draw_turntable(2, views=2).catalog.pictures
        plain, reduced = (
            Embedder(str(tiny_vit), 56, *where).summarize(pictures)[0].summaries.double()
            for where in [("cpu", "float32"), (device, precision)]
        )
        return round(torch.cosine_similarity(plain, reduced).min().item(), 12)

    return lowest_cosine_with_float32


@pytest.fixture
def kill_after_saves():
    """Runs a command that ends in its output folder, and kills it. It and the test use one thread."""

    def run(count, *arguments):
        command, saves = (
            [Path(sys.executable).with_name("abc-cct"), *arguments, "--checkpoint-every", 0],
            set(),
        )
        with subprocess.Popen([*map(str, command)], env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
            while len(saves) < count and process.poll() is None:
                saves |= {path.stat().st_mtime_ns for path in arguments[-1].glob("checkpoint.*")}
                time.sleep(0.001)
            process.kill()

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(before)
