"""What a test needs beyond the package. In CI it must be there; elsewhere the test is left out."""

import importlib
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest


def lacking(what):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"left out: needs {what}", allow_module_level=True)


def module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        lacking(f"the package {name}")


def installed(*names):
    """Require packages, but do not import them: their global state would reach other tests."""
    for name in names:
        if find_spec(name) is None:
            lacking(f"the package {name}")


def program(name):
    return shutil.which(name) or lacking(f"the program {name}")


def public_data(name):
    """Other people's data is never part of the project, so even CI may be without it."""
    path = Path(os.environ.get("SHARDWELL_TEST_DATA", "no-data"), name)
    if not path.exists():
        pytest.skip(f"left out: needs {name} in $SHARDWELL_TEST_DATA")
    return path
