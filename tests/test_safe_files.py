"""No save loses answers, a later change or a damaged file, and no command replaces a person's work."""

import os
import pickle
import shutil

import pytest
from PIL import Image

from abc_cct import InputError, InputWarning, Recognizer
from abc_cct.data.turntable import draw_turntable, write_turntable
from abc_cct.scenes.finder import FinderConfig

FIT = ["fit", "catalog.csv", "pool", "-o", "model", "--size", 28, "--precision", "float32", "--backbone"]


def small(backbone):
    return Recognizer(backbone=backbone, size=28, device="cpu", precision="float32")


def load(folder="model"):
    return Recognizer.load(folder, device="cpu", precision="float32")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, tiny_vit):
    folder = tmp_path_factory.mktemp("fitted")
    write_turntable(draw_turntable(3, views=4), folder)
    small(tiny_vit).fit(folder / "catalog.csv", pool=folder / "pool").save(folder / "model")
    return folder


@pytest.fixture(autouse=True)
def here(fitted, tmp_path, monkeypatch):
    """A copy of the job and its model, as the working folder."""
    monkeypatch.chdir(shutil.copytree(fitted, tmp_path, dirs_exist_ok=True))
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def answer(photo="pool/0000.jpg"):
    load().update(answers={photo: "product-02"}).save("model")


def test_a_save_never_undoes_a_later_change(here):
    first, pickled = load(), pickle.dumps(load())
    for name in ("jam", "oil"):
        first.add([Image.new("RGB", (32, 32), (len(name), ord(name[0]), 0))], [name])
        first.save("backup")
        first.save(here / "model")
    (here / "link").symlink_to("model")
    for stale, folder in [(pickle.loads(pickled), "model"), (pickle.loads(pickled), "link")]:
        with pytest.raises(InputError, match="load it again"):
            stale.save(folder)
    assert {"jam", "oil"} < {*load().classes_}


def test_a_model_with_answers_is_replaced_only_by_one_that_holds_them(cli, here, tiny_vit, monkeypatch):
    assert cli(*FIT, tiny_vit).status == 0
    refitted = load()
    answer()
    load().save("deployed")
    answer("pool/0001.jpg")
    load().save("deployed")
    before = contents(here / "model")
    next(shutil.copytree("model", here / "shared").glob("memory.*")).unlink()
    for other in (refitted.fit("catalog.csv"), load("shared")):
        with pytest.raises(InputError, match="holds answers"):
            other.save("model")
    monkeypatch.delattr(Recognizer, "fit")  # The command refuses before it fits.
    assert "holds answers" in cli(*FIT, tiny_vit).err and contents(here / "model") == before
    (here / "model/model.json").unlink()
    assert "holds answers" in cli(*FIT, tiny_vit).err


@pytest.mark.parametrize("role", ["memory", "record", "baseline"])
def test_a_damaged_part_stops_every_change_until_it_is_restored_or_deleted(cli, here, tiny_vit, role):
    earlier, part = load(), next(here.glob(f"model/{role}.*"))
    part.write_bytes(part.read_bytes()[:-1] + bytes([part.read_bytes()[-1] ^ 4]))
    before = contents(here / "model")
    assert cli("predict", "model", "pool/0000.jpg").status == 0
    for words in (["add", "model", "test/0000.jpg"], ["update", "model", "test"], [*FIT, tiny_vit]):
        assert (result := cli(*words)).status == 2 and part.name in result.err.splitlines()[-1]
    with pytest.warns(InputWarning, match=part.name):
        damaged = load()
    for model, folder in [(earlier, "model"), (damaged, "elsewhere")]:
        with pytest.raises(InputError, match="restore"):
            model.save(folder)
    assert cli("remove", "model", "product-01").status == 2 and contents(here / "model") == before
    part.unlink()
    assert cli("remove", "model", "product-01").status == 0


def test_a_model_that_has_lost_its_finder_never_learns_a_whole_shelf(cli, here, tiny_vit):
    brief = FinderConfig(composed=4, steps=20)
    model = small(tiny_vit).fit("catalog.csv", pool="pool/0000.jpg", scenes=brief)
    model.save("model")
    next(here.glob("model/finder.*")).unlink()
    for words in (["update", "model", "test"], ["add", "model", "test/0000.jpg"], ["find", "model", "test"]):
        assert (result := cli(*words)).status == 2 and "is missing" in result.err.splitlines()[-1]
    assert cli("predict", "model", "pool/0000.jpg").status == 0


def test_a_save_and_an_output_keep_their_permissions_and_group(cli, here):
    assert cli("predict", "model", "test", "-o", "out.csv").status == 0
    group = os.getgid() + 1 if os.geteuid() == 0 else max(os.getgroups(), default=os.getgid())
    for path in [*here.glob("model/*"), here / "out.csv"]:
        os.chown(path, -1, group)
        path.chmod(0o640)
    answer()
    assert cli("predict", "model", "pool", "-o", "out.csv").status == 0
    found = [path.stat() for path in [*here.glob("model/[!.]*"), here / "out.csv"]]
    assert {(each.st_mode & 0o777, each.st_gid) for each in found} == {(0o640, group)}


@pytest.mark.parametrize("command", ["predict model test -o out/a.csv", "review model -n 2 -o out/a.html"])
def test_an_output_is_replaced_until_it_is_edited(cli, here, command):
    assert cli(*command.split()).status == 0
    answer()
    assert cli(*command.split()).status == 0
    (output,) = (here / "out").iterdir()
    output.write_bytes(edited := output.read_bytes().replace(b"product-0", b"product-9", 1))
    assert "was edited" in cli(*command.split()).err and output.read_bytes() == edited


@pytest.mark.parametrize(("old", "new"), [(",product-0", ",product-9"), (",id\r", ",id,notes\r")])
def test_questions_are_kept_if_more_than_their_learned_answers_was_edited(here, old, new):
    (model := load()).review(2, table := here / "questions.csv")
    text = table.read_bytes().decode().replace(old, new, 1)
    table.write_bytes((text.replace(",,", ",product-01,") if "notes" in new else text).encode())
    if "notes" in new:
        model.update(answers=table)
    with pytest.raises(InputError, match="will not be overwritten"):
        model.review(2, table)


def test_no_page_names_a_folder_above_either_pool(here):
    later = shutil.copytree("test", here / "big_client/march")
    (later / "cut.jpg").touch()
    with pytest.warns(InputWarning, match="cut.jpg"):
        model = load().update(later).add([Image.new("RGB", (32, 32), "red")], ["jam"])
    questions = model.review(len(model.record_.photos), "far/away/questions.html")
    model.report("far/away/report.html")
    pages = [path.read_text(encoding="utf-8") for path in here.glob("far/away/*")]
    for page in [*pages, questions._repr_html_() + repr(questions)]:
        assert "0001.jpg" in page and "big_client" not in page and here.name not in page
