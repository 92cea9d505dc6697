"""Build the conda environment of environment.yml, on a machine that has no conda.

`make setup` runs this, after it has put py-rattler and PyYAML on the path.
"""

import asyncio
import sys
from pathlib import Path

import rattler
import yaml


async def build(specification: Path, prefix: Path) -> None:
    wanted = yaml.safe_load(specification.read_text())
    packages = await rattler.solve(
        wanted["channels"], wanted["dependencies"], virtual_packages=rattler.VirtualPackage.detect()
    )
    print(f"Installing {len(packages)} packages into {prefix}", flush=True)
    await rattler.install(packages, target_prefix=prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(build(Path(sys.argv[1]), Path(sys.argv[2]).resolve()))
