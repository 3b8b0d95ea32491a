"""A program that was written against a release keeps working."""

import shutil
import subprocess
from pathlib import Path

import griffe
import pytest

ROOT = Path(__file__).parents[1]
RELEASES = ["2365793"]
# These default to what the comparator's `config` says. Passing `True` or `False` means what it always did.
FOLLOW_THE_CONFIG = {"Comparator.__init__(cross_attention)", "Comparator.__init__(discriminator)"}


def breakages(old, new):
    packages = (griffe.load("abc_cct", search_paths=[each], try_relative_path=False) for each in (old, new))
    return [
        text
        for breakage in griffe.find_breaking_changes(*packages)
        for text in [breakage.explain()]
        if not (
            breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT
            and f"{breakage.obj.parent.name}.{breakage.obj.name}({breakage.old_value.name})"
            in FOLLOW_THE_CONFIG
        )
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_released_names_and_arguments_remain(release, tmp_path):
    subprocess.run(["git", "archive", "-o", tmp_path / "old.zip", release, "abc_cct"], cwd=ROOT, check=True)
    shutil.unpack_archive(tmp_path / "old.zip", tmp_path)
    assert breakages(tmp_path, ROOT) == []


def test_the_check_sees_a_lost_module_and_a_renamed_argument(tmp_path):
    shutil.copytree(ROOT / "abc_cct", tmp_path / "abc_cct")
    (tmp_path / "abc_cct/runtime/memory.py").unlink()
    sets = tmp_path / "abc_cct/distances/sets.py"
    sets.write_text(sets.read_text(encoding="utf-8").replace("wanted", "mask"), encoding="utf-8")
    found = "\n".join(breakages(ROOT, tmp_path))
    assert "memory" in found and "wanted" in found
