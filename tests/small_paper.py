"""The `abc-cct` command, whose `paper` scale has tiny networks: `small_paper.py VIT_FOLDER ARGUMENTS...`."""

import sys
from dataclasses import replace
from unittest.mock import patch

from abc_cct.cli import main
from abc_cct.experiments import abc_runs, cct_runs, rival_runs
from abc_cct.nets.weights import random_weights


def run(vit, *arguments):
    tiny = {"backbone": vit, "size": 28, "head": (16,)}
    with (
        patch.multiple(abc_runs, PAPER_SIZE=16, find_weights=lambda _: random_weights("test_resnet")),
        patch.dict(cct_runs._SCALED, paper=tiny),
        patch.dict(rival_runs.SCALES, paper=replace(cct_runs.SCALES["paper"], **tiny)),
    ):
        return main([*arguments])


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
