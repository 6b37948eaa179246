"""Noticing mosaicml-streaming, which installs its files under the same name."""

import glob
import os
import sys
import warnings

_CURE = (
    "Run `pip uninstall mosaicml-streaming mds-streaming`, then install mds-streaming again. "
    "Uninstalling only one deletes files of the other."
)


def check_installed_alone() -> None:
    """Raise if both packages are in one folder, and warn if the other one is only hidden."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    for folder in [home, *(entry or os.curdir for entry in sys.path)]:
        # The name of its metadata says enough, and importlib.metadata is slow to import.
        if not glob.glob("mosaicml_streaming-*-info", root_dir=folder):
            continue
        if folder == home:
            raise ImportError(
                f"mosaicml-streaming and mds-streaming are both installed in {folder}, and have "
                f"overwritten each other's files. {_CURE}"
            )
        warnings.warn(
            f"mosaicml-streaming is installed in {folder}, and mds-streaming in {home}. Both "
            f"import as `streaming`, so the order of sys.path decides which one runs. {_CURE}",
            stacklevel=2,
        )
        return
