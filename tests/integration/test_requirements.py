"""setup.py has the changelog's version, and its bounds admit only versions that can run."""

import re

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("package", "version", "is_admitted"),
    [
        ("torch", "2.11.0a0+eb65b36914.nv26.2", True),  # as NGC numbers its builds
        ("torch", "2.10.0", False),
        ("pydantic", "2.9.2", False),  # it cannot build the schema of a checkpoint's manifest
    ],
)
def test_a_lower_bound_admits_only_working_versions(package, version, is_admitted):
    (line,) = re.findall(rf'"({package}>=[^"]+)"', (ROOT / "setup.py").read_text())
    assert Requirement(line).specifier.contains(version, prereleases=True) == is_admitted


def test_the_version_is_that_of_the_latest_release_in_the_changelog():
    (version,) = re.findall(r'version="([^"]+)"', (ROOT / "setup.py").read_text())
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == version
    assert headings == sorted(set(headings), key=Version, reverse=True)
