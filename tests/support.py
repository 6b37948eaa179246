"""Helpers shared by all tests."""

import os

import pytest


def skip_or_fail(reason):
    """Skip for want of a program or package, or fail where MDS_TEST_NO_SKIPS=1."""
    if os.environ.get("MDS_TEST_NO_SKIPS") == "1":
        pytest.fail(f"MDS_TEST_NO_SKIPS=1, but: {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)
