"""Refusals for models that need a newer transformers than the oldest that trueroll installs with."""

from functools import cache
from importlib.metadata import version

from packaging.version import Version

from trueroll.core.errors import ModelError


@cache
def transformers_is_older(release: str) -> bool:
    """A development build counts as the release that it leads to."""
    return Version(Version(version("transformers")).base_version) < Version(release)


def require_transformers(release: str | None, feature: str, way_out: str | None = None) -> None:
    """`way_out` is for those who cannot upgrade, as beside verl, which pins an older release."""
    if release and transformers_is_older(release):
        alternative = f", or {way_out}" if way_out else ""
        raise ModelError(
            f"{feature} needs transformers {release} or newer, and {version('transformers')} is installed. "
            f"Run pip install 'transformers>={release}'{alternative}."
        )
