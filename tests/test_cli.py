import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from abc_cct.data.collections import read_labeled


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_predict_agrees_with_evaluate(cli, job, tmp_path):
    assert cli("predict", job / "model", job / "test.csv", "-o", tmp_path / "out.csv").status == 0
    rows, truth = read_rows(tmp_path / "out.csv"), read_rows(job / "test.csv")
    assert list(rows[0])[:4] == ["path", "label", "confidence", "known"]
    assert all(float(row["confidence"]) >= float(row["confidence_2"]) for row in rows)
    right = sum(row["label"] == true["label"] for row, true in zip(rows, truth, strict=True))
    result = json.loads(cli("evaluate", job / "model", job / "test.csv", "--json").out)
    assert result["accuracy"] == right / 36 > 0.9
    known = [
        row["label"] == true["label"] for row, true in zip(rows, truth, strict=True) if row["known"] == "true"
    ]
    assert (result["known"], result["right_and_known"]) == (len(known), sum(known))
    assert f"Right and known: {sum(known)} of 36" in cli("evaluate", job / "model", job / "test.csv").out


def test_the_printed_threshold_accepts_the_printed_share_of_the_table(cli, job, tmp_path):
    rows = list(csv.DictReader(cli("predict", job / "model", job / "test").out.splitlines()))
    rows.sort(key=lambda row: -float(row["confidence"]))
    wrong = rows[4]["label_2"]  # So only the four surest are 99% right.
    lines = [f"{row['path']},{wrong if at == 4 else row['label']}" for at, row in enumerate(rows)]
    (tmp_path / "truth.csv").write_text("\n".join(["path,label", *lines]))
    last = cli("evaluate", job / "model", tmp_path / "truth.csv").out.splitlines()[-1]
    threshold = float(last.split()[-1])
    accepted = sum(float(row["confidence"]) >= threshold for row in rows)
    assert accepted <= 4 and f"99% precision: {accepted / 36:.1%} of" in last


def test_products_without_photos_are_counted_past_the_first_ten(cli, job, tmp_path):
    shutil.copytree(job / "test", tmp_path / "catalog")  # Each of the 36 pictures is a product.
    photo = sorted((job / "pool").iterdir())[0]
    last = cli("fit", tmp_path / "catalog", photo, "-o", tmp_path / "model").out.splitlines()[-1]
    assert last.count(",") == 9 and last.endswith((" and 25 more", " and 26 more"))


def test_predictions_read_back_as_a_manifest(cli, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = ["=1+1", "007", 'thé, "vert"']
    Path("catalog").mkdir()
    for number, label in enumerate(labels):
        shutil.copy(job / f"catalog/{number:04}.jpg", f"catalog/{label}.jpg")
    assert cli("fit", "catalog", "-o", "model").status == 0
    Path("far/away").mkdir(parents=True)
    Path("deep").symlink_to("far/away")
    for _ in range(2):
        assert cli("predict", "model", "catalog", "-o", "deep/out.csv").status == 0
    assert "'=1+1" in [row["label"] for row in read_rows(Path("deep/out.csv"))]
    again = read_labeled("deep/out.csv")
    assert sorted(again.labels) == sorted(labels)
    assert all(picture.source.exists() for picture in again.pictures)


def test_a_damaged_photo_keeps_its_row(cli, job, tmp_path):
    (tmp_path / "a.jpg").write_text("<html>")
    shutil.copy(job / "test/0000.jpg", tmp_path / "b.jpg")
    result = cli("predict", job / "model", tmp_path, "-o", tmp_path / "out.csv")
    bad, good = read_rows(tmp_path / "out.csv")
    assert result.status == 0 and "a.jpg" in result.err
    assert (bad["label"], bad["known"], good["label"], good["error"]) == ("", "false", "product-01", "")
    assert "not a picture" in bad["error"]


def test_names_order_angles_and_zips_change_nothing(cli, job, tmp_path):
    (tmp_path / "pool").mkdir()
    for number, photo in enumerate(sorted((job / "pool").iterdir(), reverse=True)):
        shutil.copy(photo, tmp_path / f"pool/product-01_{number}.jpg")
    archive = shutil.make_archive(tmp_path / "pool", "zip", tmp_path / "pool")
    assert cli("fit", job / "catalog.csv", archive, "-o", tmp_path / "model").status == 0
    ours, theirs = (next(folder.glob("model/predictor.*")) for folder in (tmp_path, job))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_model_holds_no_absolute_path(job):
    assert not any(job.name.encode() in path.read_bytes() for path in (job / "model").iterdir())


@pytest.mark.parametrize("distance", ["angle", "local", "global", "patch", "random"])
def test_rank_writes_each_photo_once(cli, job, tmp_path, distance):
    arguments = [job / "catalog.csv", job / "pool.csv", "--distance", distance, "-o", tmp_path / "order.csv"]
    assert cli("rank", *arguments).status == 0
    rows = read_rows(tmp_path / "order.csv")
    assert sorted(Path(row["path"]) for row in rows) == sorted((job / "pool").iterdir())
    assert [int(row["rank"]) for row in rows] == list(range(1, 70))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("fit catalog.csv", "--output"),
        ("fit nowhere -o new", "nowhere"),
        ("fit pool.csv -o new", "pool.csv"),
        ("fit catalog.csv -o pool", "pool exists and is not a recognizer"),
        ("fit catalog.csv -o test.csv", "test.csv"),
        ("fit catalog.csv -o new --recipe slow", "--recipe"),
        ("fit catalog.csv -o new --device tpu", "tpu"),
        ("fit catalog.csv -o new --size 100", "multiple of 14"),
        ("fit catalog.csv -o new --backbone pool", "config.json"),
        ("fit catalog.csv -o new --steps 9", "the fast recipe has no use for steps"),
        ("fit catalog.csv -o new --recipe paper --learning-rate nan", "learning rate"),
        ("fit catalog.csv -o new --recipe paper --no-pretrained --backbone pool", "timm architecture"),
        ("fit catalog pool -o new --recipe paper --no-pretrained --distance angle", "azimuths"),
        ("fit catalog.csv -o new --resume", "no checkpoint"),
        ("fit catalog.csv -o new --recipe paper --no-pretrained --batch-size 1", "at least 2"),
        ("add model nowhere", "nowhere"),
        ("add model catalog", "already a picture of"),
        ("remove model product-1", "the nearest are 'product-01'"),
        ("remove model product-01 product-02 product-03", "every product"),
        ("remove model", "abels"),
        ("report model -o test.csv", ".html"),
        ("reproduce abc-table7", "abc-table6"),
        ("reproduce peers --scale paper", "smoke, cpu"),
        ("reproduce abc-table2 --only nothing", "matches no row"),
        ("predict pool test", "pool is not a recognizer"),
        ("predict model model", "no pictures in model"),
        ("predict model test -o test.csv", "not written by this command"),
        ("predict model test -o test/0000.jpg", ".csv"),
        ("predict model test --backbone resnet18.a1_in1k", "not the one"),
        ("rank catalog pool --distance angle", "azimuths"),
        ("demo -o pool", "not a demo"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(cli, job, monkeypatch, arguments, named):
    monkeypatch.chdir(job)
    before = {path: path.stat().st_mtime_ns for path in job.rglob("*")}
    result = cli(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert named in result.err
    assert {path: path.stat().st_mtime_ns for path in job.rglob("*")} == before


def test_the_installed_command_exits_2():
    result = subprocess.run(
        [Path(sys.executable).with_name("abc-cct"), "fit"], capture_output=True, text=True
    )
    assert result.returncode == 2 and result.stderr.startswith("abc-cct: error: ")


def test_reproduce_stores_its_rows(cli, tmp_path):
    result = cli("reproduce", "accuracy", "--scale", "smoke", "-o", tmp_path)
    stored = json.loads((tmp_path / "accuracy-smoke.json").read_text())
    assert result.status == 0
    assert stored["rows"]["shop"]["command"] == "abc-cct reproduce accuracy --scale smoke"
    printed = [line.partition(":")[0] for line in result.out.splitlines()]
    assert printed == [f"{name} (measured)" for name in stored["rows"]]


@pytest.mark.parametrize("command", ["predict", "review"])
def test_a_quick_command_imports_no_slow_library(job, command):
    arguments = [command, f"{job}/model", *[f"{job}/test/0000.jpg"] * (command == "predict")]
    code = f"import sys; from abc_cct.cli import main; assert main({arguments}) == 0; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in imported
    assert not {"sklearn", "scipy", "torchvision", "timm", "matplotlib", "torch._dynamo"} & {*imported}


def test_a_recognizer_imports_nothing_that_only_training_needs():
    code = "import sys; from abc_cct import Recognizer; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in imported and not {"torchvision", "timm", "matplotlib", "torch._dynamo"} & {*imported}
