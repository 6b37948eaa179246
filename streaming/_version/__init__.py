"""The version, and the one module that runs whichever package was installed last.

mosaicml-streaming overwrites our `__init__.py` with one that imports `streaming._version`. A
package wins over its `_version.py`, so the check below still runs.
"""

from streaming._conflict import check_installed_alone

__version__ = "0.1.0"
"""The release of mds-streaming, not of the mosaicml-streaming that it stands in for."""

check_installed_alone()
