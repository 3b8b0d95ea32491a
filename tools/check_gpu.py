"""Run all tests and benchmarks of the GPU on a real one: `python -m tools.check_gpu`, in the repository.

It needs the library's requirements, pytest and transformers, but no network, data or nbdev.
"""

import subprocess
import sys

import torch

from abc_cct.cli import main

if __name__ == "__main__":
    if not torch.cuda.is_available():  # The tests would pass on the pretend GPU.
        sys.exit("PyTorch finds no CUDA GPU here, so nothing was run")
    tested = subprocess.run([sys.executable, "-m", "pytest", "tests/test_gpu.py"]).returncode
    measured = main(["reproduce", "speed", "--scale", "paper"])
    sys.exit(tested or measured)
