"""Take execution counts and editors' metadata out of the staged notebooks. Outputs and working files stay."""

import json
import os
import subprocess

from nbdev.clean import clean_nb


def git(*arguments: str, given: bytes | None = None) -> bytes:
    return subprocess.run(["git", *arguments], input=given, stdout=subprocess.PIPE, check=True).stdout


def cleaned(content: bytes) -> bytes:
    clean_nb(notebook := json.loads(content))
    return (json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False) + "\n").encode()


if __name__ == "__main__":
    staged = git("diff", "--cached", "--name-only", "--diff-filter=ACMR", "-z", "--", "*.ipynb")
    for name in map(os.fsdecode, staged.split(b"\0")[:-1]):
        blob = git("hash-object", "-w", "--stdin", given=cleaned(git("show", f":{name}")))
        git("update-index", "--cacheinfo", "100644", blob.decode().strip(), name)
