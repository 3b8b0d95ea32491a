"""The cache's limit and its command."""

import os
import subprocess
import sys

import numpy as np
import pytest

from abc_cct import InputWarning, Recognizer
from abc_cct.runtime.cache import ArrayCache

FILL = """
import sys, numpy
from abc_cct.runtime.cache import ArrayCache
cache = ArrayCache({"writer": sys.argv[1]})
for number in range(300):
    cache.put(f"00{number}", numpy.zeros(1000))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ABC_CCT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*/*"))


def fill(count):
    """Store so many entries of 8 KB, as a run of long ago."""
    cache = ArrayCache({})
    for number in range(count):
        cache.put(f"00{number}", np.zeros(1000))
        os.utime(cache._path(f"00{number}"), (number, number))


def test_processes_that_share_a_cache_share_its_limit(folder, monkeypatch):
    monkeypatch.setenv("ABC_CCT_CACHE_GB", "0.003")  # More than any one of them stores.
    writers = [subprocess.Popen([sys.executable, "-c", FILL, name], stderr=subprocess.PIPE) for name in "abc"]
    assert not any(b"without the cache" in writer.communicate()[1] or writer.returncode for writer in writers)
    ArrayCache({}).put("0000", np.zeros(1))  # The last entries may have come during another's eviction.
    assert 2e6 < size(folder) <= 3e6


@pytest.mark.filterwarnings("error")
def test_a_cache_from_before_the_limit_shrinks_at_the_first_new_entry(folder, monkeypatch):
    fill(50)
    (folder / "abc-cct.tally").unlink()
    monkeypatch.setenv("ABC_CCT_CACHE_GB", "0.0001")
    (cache := ArrayCache({})).put("ffff", np.zeros(1000))
    assert [number for number in range(50) if cache.get(f"00{number}") is not None] == [*range(41, 50)]


def test_a_cache_below_its_limit_is_not_listed(folder, monkeypatch):
    fill(1)
    monkeypatch.setattr("abc_cct.runtime.cache._entries", lambda: pytest.fail("the cache was listed"))
    fill(20)


def test_a_fit_that_outgrows_the_cache_says_so_and_gives_the_same_model(job, tiny_vit, folder, monkeypatch):
    def fit():
        model = Recognizer(backbone=tiny_vit, size=28).fit(job / "catalog.csv", pool=job / "pool.csv")
        return model.predict_proba(job / "test.csv")

    monkeypatch.setenv("ABC_CCT_CACHE_GB", "0")
    without = fit()
    assert size(folder) == 0
    monkeypatch.setenv("ABC_CCT_CACHE_GB", "0.0001")
    with pytest.warns(InputWarning, match="raise ABC_CCT_CACHE_GB"):
        np.testing.assert_allclose(fit(), without, atol=0.02)
    assert 0 < size(folder) <= 1e5


def test_the_command_shows_the_cache_and_clears_only_what_is_ours(cli, folder):
    assert "Entries  0" in cli("cache", "--clear").out and not folder.exists()
    fill(250)
    (theirs := folder / "photos/01/cafe.jpg").parent.mkdir(parents=True)
    theirs.write_text("a user's own")
    assert cli("cache").out == f"Folder   {folder}\nEntries  250\nSize     0.002 GB, of at most 20\n"
    assert "Entries  0" in cli("cache", "--clear").out and [*folder.glob("*/*/*")] == [theirs]


@pytest.mark.parametrize("setting", ["20 GB", "-1", "nan"])
def test_a_wrong_limit_is_named(cli, folder, monkeypatch, setting):
    monkeypatch.setenv("ABC_CCT_CACHE_GB", setting)
    result = cli("cache")
    assert result.status == 2 and "ABC_CCT_CACHE_GB must be a number" in result.err
