"""A program that follows a released README or guide keeps working. `released.txt` lists what those show."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

LINES = Path(__file__).with_name("released.txt").read_text(encoding="utf-8").splitlines()
NAMES = [line for line in LINES if line.startswith("abc_cct.")]
COMMANDS = [line for line in LINES if line.startswith("abc-cct ")]


def check_calls(function, arguments):
    """Raise `TypeError` unless the shortest and the longest call bind, by place and by name."""
    signature = inspect.signature(function)
    own = ["self"] * ("self" in signature.parameters)
    by_place, _, by_name = (re.findall(r"\w+=?", each) for each in re.split(r"(\*\w*|$)", arguments)[:3])
    signature.bind(*own, **{name: 0 for name in by_place + by_name if not name.endswith("=")})
    by_place, by_name = ([name.rstrip("=") for name in names] for names in (by_place, by_name))
    bound = signature.bind(*own, *by_place, **{name: name for name in by_name}).arguments
    if moved := [name for name, value in bound.items() if name != value]:
        raise TypeError(f"{moved} took the place of another argument")


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0])
def test_a_released_name_remains_with_its_arguments(line):
    name, is_called, arguments = line.partition("(")
    if is_called:
        check_calls(resolve_name(name), arguments)
    else:
        owner, member = resolve_name(name.rpartition(".")[0]), name.rpartition(".")[2]
        is_field = member in getattr(owner, "__dataclass_fields__", ())
        assert hasattr(owner, member) or is_field or f"self.{member} =" in inspect.getsource(owner)


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[1])
def test_a_released_command_remains_with_its_flags(line, cli):
    _, command, *flags = line.split()
    shown = cli(command, "--help")
    listed = " ".join(re.findall(r"^  (-.*?)(?:  |$)", shown.out, re.MULTILINE))
    assert shown.status == 0 and {*flags} <= {*re.findall(r"-[\w-]+", listed)}


@pytest.mark.parametrize(
    "changed",
    [
        lambda labels, photos=0, *, pool=0: 0,
        lambda photos, labels, *, pool=0: 0,
        lambda photos, names=0, *, pool=0: 0,
        lambda photos, new=0, labels=0, *, pool=0: 0,
        lambda photos, labels=0, *, pool=0, new: 0,
        lambda photos, labels=0: 0,
    ],
)
def test_the_check_sees_a_changed_argument(changed):
    check_calls(lambda photos, labels=0, new=0, *, pool=0: 0, "photos, labels=, *, pool=")
    with pytest.raises(TypeError):
        check_calls(changed, "photos, labels=, *, pool=")
