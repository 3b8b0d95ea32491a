"""Package metadata comes from settings.ini, which nbdev reads too."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
onnx = settings["onnx_requirements"].split()
dev = settings["dev_requirements"].split() + onnx

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["abc_cct", "abc_cct.*"]),
    package_data={"abc_cct": ["py.typed", "results/*.json"], "abc_cct.pages": ["templates/*"]},
    install_requires=settings["requirements"].split(),
    extras_require={
        "dev": dev,
        "lab": dev + settings["lab_requirements"].split(),
        "onnx": onnx,
        "peers": settings["peer_requirements"].split() + onnx,
    },
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
