"""Make the best of 25 minutes on a CUDA GPU: `python -m tools.check_gpu`, in the repository.

It needs the library's requirements, pytest and transformers, but no network, pretrained weights or nbdev.
The training needs COIL-100 in ABC_CCT_DATA. Every finished row is stored, and a second call goes on.
"""

import argparse
import subprocess
import sys
import time

import torch

MINUTES = 25
# Each piece's most minutes. One that runs out of time gets another turn after the others, if any is left.
PIECES = {"tests": 5, "benchmarks": 5, "training": 9.5}
TURNS = ["tests", "benchmarks", "training", "training", "benchmarks"]


def command(piece: str, output: str, pretend: bool) -> list[str]:
    if piece == "tests":
        return [sys.executable, "-m", "pytest", "tests/test_gpu.py"]
    real = ["-c", "import sys, abc_cct.cli; sys.exit(abc_cct.cli.main(sys.argv[1:]))"]
    program = ["-m", "tests.pretend_gpu"] if pretend else real
    experiment = "speed" if piece == "benchmarks" else "abc-scratch"
    scale = "smoke" if pretend and piece == "training" else "paper"
    return [sys.executable, *program, "reproduce", experiment, "--scale", scale, "--output", output]


def run(turns: list[str], commands: dict[str, list[str]]) -> dict[str, str]:
    """Run each piece until it ends or the time is up, and return how it ended."""
    endings, deadline = dict.fromkeys(commands, "unfinished"), time.monotonic() + 60 * MINUTES
    for piece in turns:
        if endings[piece] == "unfinished" and (left := deadline - time.monotonic()) > 0:
            try:
                status = subprocess.run(commands[piece], timeout=min(left, 60 * PIECES[piece])).returncode
                endings[piece] = "failed" if status else "done"
            except subprocess.TimeoutExpired:
                print(f"{piece}: out of time", file=sys.stderr)
    return endings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PIECES, help="take one turn of one piece, in under ten minutes")
    parser.add_argument("--output", "-o", help="the folder for results [default: abc_cct/results]")
    parser.add_argument("--pretend", action="store_true", help="rehearse in miniature, on a pretend GPU")
    asked = parser.parse_args()
    if asked.pretend and not asked.output:
        parser.error("a rehearsal's figures mean nothing: give them an --output of their own")
    if not (asked.pretend or torch.cuda.is_available()):  # The tests would pass on the pretend GPU.
        sys.exit("PyTorch finds no CUDA GPU here, so nothing was run")
    turns = [asked.only] if asked.only else TURNS
    endings = run(
        turns, {each: command(each, asked.output or "abc_cct/results", asked.pretend) for each in turns}
    )
    print(*(f"{piece}: {ending}" for piece, ending in endings.items()), sep="\n")
    return int("failed" in endings.values() or endings.get("tests") == "unfinished")


if __name__ == "__main__":
    sys.exit(main())
