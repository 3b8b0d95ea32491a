"""Real kills, a full disk, Ctrl-C, rival runs and other people's machines: the old model stays whole."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from torch.overrides import TorchFunctionMode

from abc_cct import InputError, Recognizer
from abc_cct.cli import main
from abc_cct.data.pixels import decode_pixels
from abc_cct.data.turntable import draw_turntable
from abc_cct.distances.keypoints import KeypointDistance
from abc_cct.learners.fixmatch import FixMatch
from abc_cct.nets.embedding import Embedder, _CachedNetwork
from abc_cct.nets.weights import find_weights
from abc_cct.runtime.devices import choose_compute
from abc_cct.toys import toy_trainer

# Runs the command in forks of one warm process, and sends each a signal at its n-th rename or deletion.
DYING = """
import os, signal, sys
from abc_cct.cli import main
import abc_cct.recognizer.recognizer

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
number, folder, *arguments = sys.argv[1:]
for line in sys.stdin:
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    left = [int(line)]

    def die(event, details):
        if event in ("os.rename", "os.remove") and str(details[0]).startswith(folder):
            left[0] -= 1
            if left[0] == 0:
                os.kill(os.getpid(), int(number))

    sys.addaudithook(die)
    sys.stdout = sys.stderr
    os._exit(main(arguments))
"""


@pytest.fixture
def dying(monkeypatch):
    """Gives a function from n to the exit status."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    started = []

    def start(*arguments):
        command = [sys.executable, "-c", DYING, *map(str, arguments)]
        started.append(
            process := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

        def run(count):
            print(count, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        return run

    yield start
    for process in started:
        process.communicate()


@pytest.fixture
def model(job, tiny_vit, tmp_path, monkeypatch):
    """A model of two products, and an empty cache."""
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    small = Recognizer(backbone=tiny_vit, size=28, device="cpu")
    small.fit([job / "catalog/0000.jpg", job / "catalog/0001.jpg"]).save(tmp_path / "model")
    shutil.rmtree(tmp_path / "cache")
    return tmp_path / "model"


@pytest.fixture
def fit(job, tiny_vit, model):
    return [
        "fit",
        job / "catalog",
        job / "test",
        "-o",
        model,
        "--backbone",
        tiny_vit,
        "--size",
        28,
        "--device",
        "cpu",
    ]


def products(model, job):
    loaded = Recognizer.load(model)
    assert loaded.predict(job / "catalog/0000.jpg") == "0000" and loaded.record_ is not None
    return len(loaded.classes_)


@pytest.mark.parametrize("command", ["fit", "add"])
def test_a_kill_at_any_step_of_saving_leaves_the_old_model_or_the_new(job, model, fit, dying, command):
    arguments = fit if command == "fit" else ["add", model, job / "catalog/0002.jpg"]
    run, seen = dying(signal.SIGKILL.value, model, *arguments), []
    old = shutil.copytree(model, model.with_name("old"))
    while (status := run(len(seen) + 1)) == -signal.SIGKILL:
        seen.append(products(model, job))
        shutil.copytree(old, model, dirs_exist_ok=True)  # What the kill left lying around stays.
    assert status == 0 and seen == sorted(seen) and {*seen} == {2, 3} and products(model, job) == 3
    assert not list(model.glob("*.partial")) and len(list(model.glob("predictor.*"))) == 1


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)], ids=["kill", "ctrl-c"]
)
def test_an_interrupted_fit_goes_on_from_the_cache(
    job, model, fit, dying, monkeypatch, capfd, number, status
):
    fit = [*fit, "--decide", "turns=no"]  # So that only the given pictures are embedded.
    assert dying(number.value, model.with_name("cache"), *fit)(160) == status
    said = capfd.readouterr().err
    assert "Traceback" not in said and ("stopped" in said) == (status == 130) and products(model, job) == 2
    embedded, run = [], _CachedNetwork.run
    monkeypatch.setattr(
        _CachedNetwork, "run", lambda self, batch, keep: embedded.extend(batch) or run(self, batch, keep)
    )
    assert main([*map(str, fit)]) == 0 and 0 < len(embedded) < 30
    assert products(model, job) == 3


def abc_cct(*arguments, **options):
    command = [Path(sys.executable).with_name("abc-cct"), *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def test_a_disk_that_takes_no_more_leaves_the_old_model(job, model, fit):
    before = sorted(model.iterdir())
    process = abc_cct(*fit, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)))
    said = process.communicate()[1]
    assert process.returncode == 2 and "without the cache" in said and f"cannot write {model}" in said
    assert sorted(model.iterdir()) == before and products(model, job) == 2


def test_two_adds_at_once_share_a_cache_and_both_count(job, model):
    pictures = job / "catalog/0002.jpg", job / "pool/0040.jpg"
    rivals = [abc_cct("add", model, picture, job / "test") for picture in pictures]
    said = [each.communicate()[1] for each in rivals]
    assert [each.returncode for each in rivals] == [0, 0], said
    assert products(model, job) == 4


def test_damaged_cache_entries_are_computed_again(cli, model, fit):
    assert cli(*fit).status == 0
    header = (model / "model.json").read_bytes()  # It has the checksums of the rest.
    for number, path in enumerate(sorted(model.with_name("cache").glob("*/*/*"))):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-1], content[:-1] + bytes([content[-1] ^ 1])][number % 3])
    assert cli(*fit).status == 0 and (model / "model.json").read_bytes() == header


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_is_cut_off_is_an_error(tmp_path, monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    with (tmp_path / "out").open("w") as out:
        process = abc_cct(
            "fit",
            "--help",
            stdout=out,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)),
        )
    assert process.communicate()[1] == "abc-cct: error: cannot write to standard output: File too large\n"
    assert process.returncode == 2


def test_a_closed_output_is_an_error_but_a_reader_that_has_left_is_not_reported():
    closed = abc_cct("--help", preexec_fn=lambda: os.close(1))
    assert "standard output" in closed.communicate()[1] and closed.returncode == 2
    reader, writer = os.pipe()
    os.close(reader)
    piped = abc_cct("--help", stdout=writer)
    os.close(writer)
    assert piped.communicate()[1] == "" and piped.returncode == 1


# Ctrl-C comes while a library is imported, and the library swallows whatever is raised there.
INTERRUPTED = """
import signal, sys

def interrupt(event, details):
    if event == "open" and f"/{library}/" in str(details[0]):
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            pass

library = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
from abc_cct.cli import main
sys.exit(main())
"""


@pytest.mark.parametrize("library", ["typer", "numpy"])
def test_ctrl_c_stops_a_command_that_is_still_starting(tmp_path, library):
    command = [sys.executable, "-c", INTERRUPTED, library, "predict", tmp_path, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "abc-cct: stopped: nothing that was saved is lost\n")


def test_a_pattern_is_expanded_on_windows(job, model, monkeypatch, capsys):
    monkeypatch.setattr("typer.core.os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr("sys.argv", ["abc-cct", "predict", str(model), str(job / "catalog/*.jpg")])
    assert main() == 0 and len(capsys.readouterr().out.splitlines()) == 4


@pytest.mark.parametrize("header", [{"format": "layers-model"}, [], {}], ids=str)
def test_a_refused_change_leaves_no_lock_in_a_folder_that_is_not_ours(cli, job, tmp_path, header):
    (tmp_path / "model.json").write_text(json.dumps(header))
    assert cli("add", tmp_path, job / "catalog").status == cli("remove", tmp_path, "a").status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU here is usable")
def test_a_gpu_that_is_counted_but_unusable_gives_way_to_the_cpu(cli, job, model, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    result = cli("predict", model, job / "catalog")
    assert result.status == 0 and "warning: device cuda cannot be used" in result.err
    result = cli("predict", model, job / "catalog", "--device", "cuda")
    assert result.status == 2 and "error: device cuda cannot be used" in result.err


def test_running_out_of_gpu_memory_is_one_line(cli, job, model, monkeypatch):
    monkeypatch.setattr(
        _CachedNetwork, "run", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    )
    result = cli("predict", model, job / "catalog")
    assert (result.status, result.err.count("\n")) == (2, 1) and "out of memory" in result.err


def test_training_needs_no_reduction_that_apples_gpus_lack():
    class LikeMPS(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            assert not ("scatter_reduce" in function.__name__ and arguments[0].dtype == torch.int64)
            return function(*arguments, **(options or {}))

    trainer = toy_trainer(FixMatch(0), steps=1)
    with LikeMPS():
        trainer.step(torch.arange(4))
    assert (trainer.pseudo_labels[:4] >= 0).all() and (trainer.pseudo_labels[4:] == -1).all()


@pytest.mark.parametrize("private", ["cpu._is_avx512_bf16_supported", "cpu._is_vnni_supported", "_int_mm"])
def test_a_release_of_torch_may_drop_a_private_function(monkeypatch, private):
    pictures, both = draw_turntable(2, views=2).catalog.pictures, torch.arange(2)
    expected = KeypointDistance(pictures)(both, both)
    monkeypatch.delattr(f"torch.{private}")
    assert choose_compute("cpu").precision == "float32" or "bf16" not in private
    torch.testing.assert_close(KeypointDistance(pictures)(both, both), expected)


@pytest.mark.parametrize("work", ["keypoints", "pixels", "features"])
def test_a_launched_process_decodes_on_its_share_of_the_cores(tiny_vit, monkeypatch, work):
    read = {
        "keypoints": KeypointDistance,
        "pixels": partial(decode_pixels, size=8),
        "features": Embedder(str(tiny_vit), 28).summarize,
    }[work]
    sizes, start = [], ThreadPoolExecutor.__init__
    monkeypatch.setattr(
        ThreadPoolExecutor, "__init__", lambda self, size: sizes.append(size) or start(self, size)
    )
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    monkeypatch.setattr("joblib.cpu_count", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    read(draw_turntable(1, views=2).catalog.pictures)
    assert sizes == [3]


@pytest.mark.parametrize("is_online", [True, False])
def test_a_cached_vit_without_its_preprocessor_is_completed_or_refused(tmp_path, monkeypatch, is_online):
    repository, commit = tmp_path / "models--maker--vit", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "config.json").write_text('{"model_type": "vit"}')
    (snapshot / "model.safetensors").touch()

    def download(name, file, revision, local_files_only):
        if is_online and not local_files_only and not (snapshot / file).exists():
            (snapshot / file).write_text('{"image_mean": [0.4, 0.4, 0.4]}')
        return hf_hub_download(name, file, revision=revision, local_files_only=True)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("abc_cct.nets.weights.hf_hub_download", download)
    if is_online:
        assert find_weights("maker/vit", commit).settings("preprocessor_config.json")
    else:
        with pytest.raises(InputError, match=r"no preprocessor_config\.json"):
            find_weights("maker/vit", commit)
