"""Build the conda environment of environment.yml, on a machine that has no conda.

`make setup` runs this, after it has put py-rattler and PyYAML on the path.
"""

import argparse
import asyncio
import re
import shutil
import subprocess
import sys
from pathlib import Path

import rattler
import yaml
from rattler.exceptions import SolverError

ROOT = Path(__file__).resolve().parents[1]

# The versions of torch that conda-forge has compiled detectron2 for. Any other comes from PyPI.
_OLD = {"python": "3.10.*", "numpy": "<2"}
COMPILED_FOR = {
    **dict.fromkeys(["2.1", "2.3", "2.4", "2.5", "2.7", "2.8", "2.9"], _OLD),
    "2.10": {},
}
# That build uses np.bool and Image.LINEAR, yet conda cannot solve it with releases that have them.
PIP_PINS = {"2.1": ["numpy<1.24", "pillow<10"]}
DETECTRON2_NEEDS = ["black", "cloudpickle", "fvcore", "hydra-core", "pycocotools", "tensorboard"]


def main(args: argparse.Namespace) -> None:
    wanted = yaml.safe_load((ROOT / "environment.yml").read_text())
    versions = dict(line.partition(" ")[::2] for line in wanted["dependencies"])
    cuda = "" if args.cuda == "none" or args.torch else args.cuda or driver_version()
    from_pypi = args.torch and args.torch not in COMPILED_FOR
    if from_pypi:
        del versions["detectron2"], versions["pytorch"]
    elif args.torch:
        versions |= {"pytorch": f"{args.torch}.*", **COMPILED_FOR[args.torch]}
    elif cuda:  # there are few such builds, so the driver decides on torch and Python
        versions |= {"detectron2": "==0.6 cuda*", "pytorch": ">=2.1 cuda*", "python": ">=3.10"}
    if args.python:
        versions["python"] = f"{args.python}.*"

    specs = [f"{name} {version}".strip() for name, version in versions.items()]
    asyncio.run(install(wanted["channels"], specs, cuda, args.prefix.resolve()))
    if from_pypi:
        pip_install(args.prefix, f"torch=={args.torch}.*", "torchvision", *DETECTRON2_NEEDS)
        copy_uncompiled_detectron2(ROOT / ".venv", args.prefix)
    elif args.torch in PIP_PINS:
        pip_install(args.prefix, *PIP_PINS[args.torch])


def driver_version() -> str:
    """The newest CUDA that this machine's driver runs, or nothing if it has no driver."""
    found = (each.into_generic() for each in rattler.VirtualPackage.detect())
    return next((str(each.version) for each in found if each.name.normalized == "__cuda"), "")


async def install(channels: list[str], specs: list[str], cuda: str, prefix: Path) -> None:
    driver = rattler.VirtualPackageOverrides(cuda=rattler.Override.string(cuda))
    try:
        packages = await rattler.solve(
            channels, specs, virtual_packages=rattler.VirtualPackage.detect(driver)
        )
    except SolverError as error:
        fix = f" for CUDA {cuda}. `make setup CUDA=none` builds for the CPU" if cuda else ""
        sys.exit(f"{error}\nconda-forge has no set of {', '.join(specs)}{fix}.")
    device = f"CUDA {cuda}" if cuda else "the CPU"
    print(f"Installing {len(packages)} packages into {prefix}, for {device}", flush=True)
    await rattler.install(packages, target_prefix=prefix, show_progress=sys.stderr.isatty())


def pip_install(prefix: Path, *requirements: str) -> None:
    pip = [str(prefix / "bin" / "python"), "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", *requirements], check=True)


def copy_uncompiled_detectron2(source: Path, target: Path) -> None:
    """Its compiled part fits one torch only. Rotated boxes and deformable convolutions need it."""
    copy = site_packages(target) / "detectron2"
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(site_packages(source) / copy.name, copy, ignore=compiled, dirs_exist_ok=True)
    (copy / "_C.py").write_text("get_compiler_version = get_cuda_version = lambda: 'none'\n")
    (copy / "evaluation" / "fast_eval_api.py").write_text(
        "from pycocotools.cocoeval import COCOeval as COCOeval_opt\n"
    )


def site_packages(prefix: Path) -> Path:
    return prefix / "lib" / (prefix / "bin" / "python").resolve().name / "site-packages"


def version(text: str) -> str:
    if text and not re.fullmatch(r"\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a version in two numbers, as in 12.9")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--torch", type=version, help="a version to test on, on the CPU")
    parser.add_argument("--python", type=version)
    parser.add_argument(
        "--cuda",
        type=lambda text: text if text == "none" else version(text),
        help="the GPU nodes' version, as nvidia-smi shows it, or none. By default, this node's",
    )
    main(parser.parse_args())
