"""The experiments at smoke scale. They share a results folder, so a row that several need runs once."""

import re

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "experiment", [*(f"abc-table{n}" for n in range(2, 7)), "abc-figure5", "abc-figure6", "abc-gap"]
)
def test_each_of_the_papers_experiments_runs_at_smoke_scale(cli, common_folder, experiment):
    result = cli("reproduce", experiment, "-o", common_folder / "results")
    assert result.status == 0 and "not run" not in result.out and "diverged" not in result.out
    assert ("median" if experiment == "abc-figure6" else "| FixMatch |") in result.out


def test_the_default_and_the_published_settings_run_at_smoke_scale(cli, common_folder):
    result = cli("reproduce", "abc-defaults", "-o", common_folder / "results")
    assert result.status == 0 and "not run" not in result.out and '"recolor": true' in result.out


def test_the_whole_abc_paper_runs_by_one_command_at_smoke_scale(cli, common_folder):
    result = cli("reproduce", "abc", "-o", common_folder / "results")
    assert result.status == 0 and "not run" not in result.out
    assert "| Verdict |" in result.out and "(one seed) | too close to tell |" in result.out


@pytest.mark.parametrize(
    "experiment",
    [*(f"cct-table{n}" for n in range(1, 7)), "cct-figure2", "cct-figure3", "cct-claim", "cct", "joining"],
)
def test_each_cct_experiment_runs_at_smoke_scale(cli, common_folder, experiment):
    result = cli("reproduce", experiment, "-o", common_folder / "results")
    assert result.status == 0 and "not run:" not in result.out
    expected = {"joining": " corrected, ", "cct-claim": "| shuffled |", "cct": "| Verdict |"}
    assert expected.get(experiment, "| **CCT-Net (code)** |") in result.out


def test_the_benchmarks_run_at_smoke_scale(cli, tmp_path):
    result = cli("reproduce", "speed", "-o", tmp_path)
    assert result.status == 0 and '"same_order": true' in result.out and "| by two processes" in result.out


def test_a_stored_row_is_printed_as_stored_and_an_outdated_one_is_measured_again(cli, tmp_path):
    def run(*more):
        return re.findall(
            r"\((stored|measured)\):", cli("reproduce", "abc-figure6", "-o", tmp_path, *more).out
        )

    assert [run(), run(), run("--again")] == [["measured"] * 2, ["stored"] * 2, ["measured"] * 2]
    path = tmp_path / "abc-smoke.json"
    path.write_text(path.read_text().replace('"source": "', '"source": "other', 1))
    assert run() == ["measured", "stored"]
