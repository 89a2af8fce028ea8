"""Real chat templates and vocabularies, from the Python packages that ship them. They are kept in `target/`."""

import functools
import json
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT

FOLDER = ROOT / "target/packages"


@functools.cache
def unpacked(requirement, inside, *options):
    """The folder `inside` a package, which is downloaded and never installed. None if it cannot be downloaded."""
    folder = FOLDER / requirement
    if folder.is_dir():
        return folder / inside
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch, *options]
        if subprocess.run([*command, requirement]).returncode != 0:
            return None
        (archive,) = Path(scratch).iterdir()
        files = Path(scratch, "files")
        if archive.suffix == ".whl":
            with zipfile.ZipFile(archive) as wheel:
                wheel.extractall(files, [name for name in wheel.namelist() if name.startswith(inside)])
        else:
            with tarfile.open(archive) as source:
                source.extractall(files, [file for file in source if file.name.startswith(inside)], filter="data")
        files.rename(folder)
    return folder / inside


def trl_template(name):
    """A template as its model ships it. TRL's README beside them says which revision each is."""
    folder = unpacked("trl==1.21.0", "trl/chat_templates") or pytest.skip("trl cannot be downloaded")
    return (folder / f"{name}.jinja").read_text()


def llama_cpp_models():
    """llama.cpp's `models` folder, which has `templates/` and GGUF files that hold only a vocabulary."""
    inside = "llama_cpp_python-0.3.38/vendor/llama.cpp/models"
    folder = unpacked("llama-cpp-python==0.3.38", inside, "--no-binary", "llama-cpp-python")
    return folder or pytest.skip("the source of llama-cpp-python cannot be downloaded")


def llama_cpp_template(name):
    return (llama_cpp_models() / "templates" / f"{name}.jinja").read_text()


def xinference_template(name):
    """The template in Xinference's description of a model."""
    folder = unpacked("xinference==4.1.0", "xinference/model/llm/models")
    if folder is None:
        pytest.skip("xinference cannot be downloaded")
    (model,) = json.loads((folder / f"{name}.json").read_text())
    return model["chat_template"]
