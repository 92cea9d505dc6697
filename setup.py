"""Says which files are packaged. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # configs/ ships inside the package, so that `--config-file demo` works outside a checkout.
    packages=[*find_packages(include=["d2dist*"]), "d2dist.configs"],
    package_dir={"d2dist": "d2dist", "d2dist.configs": "configs"},
    package_data={"d2dist": ["py.typed"]},
)
