"""Build the conda environment of environment.yml, on a machine that has no conda.

`make setup` runs this, after it has put py-rattler and PyYAML on the path. Where conda-forge has
not compiled detectron2 for the torch that is wanted, torch comes from PyPI.
"""

import argparse
import asyncio
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import rattler
import yaml
from rattler.exceptions import SolverError

WANTED = yaml.safe_load((Path(__file__).resolve().parents[1] / "environment.yml").read_text())
DEFAULTS = dict(line.partition(" ")[::2] for line in WANTED["dependencies"])

# The versions of torch that conda-forge has compiled detectron2 for, and what else each needs.
# detectron2 0.6 uses np.bool, which NumPy 1.24 removed and 2.0 brought back.
COMPILED_FOR: dict[str, dict[str, str]] = {
    "2.1": {"python": "3.10.*", "numpy": "<2"},
    **{f"2.{minor}": {"python": "3.10.*", "numpy": ">=2"} for minor in (3, 4, 5, 7, 8, 9)},
    "2.10": {},
}
# That build also uses Image.LINEAR, and conda cannot solve it with releases that are old enough.
PIP_PINS = {"2.1": ["numpy<1.24", "pillow<10"]}
# There are few CUDA builds, so the driver decides on torch and Python.
FOR_CUDA = {"detectron2": "==0.6 cuda*", "pytorch": ">=2.1 cuda*", "python": ">=3.10"}
DETECTRON2_NEEDS = ["black", "cloudpickle", "fvcore", "hydra-core", "pycocotools", "tensorboard"]


def main(args: argparse.Namespace) -> None:
    prefix = args.prefix.resolve()
    python = {"python": f"{args.python}.*"} if args.python else {}
    # Remembered, or an update on a login node would turn a CUDA build into one for the CPU.
    record = prefix / ".cuda"
    cuda = args.cuda or (record.read_text() if record.exists() else "") or driver_version()
    if args.torch in COMPILED_FOR:
        torch = {"pytorch": f"{args.torch}.*", **COMPILED_FOR[args.torch]}
        install(solve(DEFAULTS | torch | python), prefix)
        if args.torch in PIP_PINS:
            pip(prefix, "install", *PIP_PINS[args.torch])
    elif args.torch:
        build_with_torch_from_pypi(f"{args.torch}.*", python, prefix)
    elif cuda not in ("", "none"):
        build_for_cuda(cuda, python, prefix)
    else:
        install(solve(DEFAULTS | python), prefix)
        print("This is a CPU build. For GPU nodes, give their version: make setup CUDA=12.9")
    record.write_text(cuda)


def build_for_cuda(cuda: str, python: dict[str, str], prefix: Path) -> None:
    try:
        install(solve(DEFAULTS | FOR_CUDA | python, cuda), prefix)
    except SolverError:
        problem = f"conda-forge has no detectron2 that installs for CUDA {cuda}"
        if float(cuda) < 12:  # which PyPI's torch needs
            sys.exit(f"{problem}. Give PYTHON= an environment of your own, or use CUDA=none.")
        build_with_torch_from_pypi(DEFAULTS["pytorch"], python, prefix)
        print(
            f"{problem}. So torch is PyPI's CUDA build, and detectron2 lacks its compiled part: "
            f"rotated boxes and deformable convolutions will not run."
        )


def build_with_torch_from_pypi(torch: str, python: dict[str, str], prefix: Path) -> None:
    rest = {name: pin for name, pin in DEFAULTS.items() if name not in ("detectron2", "pytorch")}
    install(solve(rest | python), prefix)
    pip(prefix, "install", f"torch=={torch}", "torchvision", *DETECTRON2_NEEDS)

    copy = prefix / "lib" / (prefix / "bin" / "python").resolve().name / "site-packages/detectron2"
    with tempfile.TemporaryDirectory() as folder:
        package = [each for each in solve(DEFAULTS) if each.name.normalized == copy.name]
        asyncio.run(rattler.install(package, target_prefix=folder, show_progress=False))
        source = next(Path(folder).glob("lib/*/site-packages/detectron2"))
        compiled = shutil.ignore_patterns("*.so", "__pycache__")  # which fits one torch only
        shutil.copytree(source, copy, ignore=compiled, dirs_exist_ok=True)
    (copy / "_C.py").write_text("get_compiler_version = get_cuda_version = lambda: 'none'\n")
    (copy / "evaluation" / "fast_eval_api.py").write_text(
        "from pycocotools.cocoeval import COCOeval as COCOeval_opt\n"
    )


def driver_version() -> str:
    """The newest CUDA that this machine's driver runs, or nothing if it has no driver."""
    found = (each.into_generic() for each in rattler.VirtualPackage.detect())
    return next((str(each.version) for each in found if each.name.normalized == "__cuda"), "")


def solve(pins: dict[str, str], cuda: str = "") -> list[rattler.RepoDataRecord]:
    driver = rattler.VirtualPackageOverrides(cuda=rattler.Override.string(cuda))
    machine = rattler.VirtualPackage.detect(driver)
    specs = [f"{name} {pin}".strip() for name, pin in pins.items()]
    return asyncio.run(rattler.solve(WANTED["channels"], specs, virtual_packages=machine))


def install(packages: list[rattler.RepoDataRecord], prefix: Path) -> None:
    (prefix / ".ready").unlink(missing_ok=True)
    if any(each.name.normalized == "pytorch" for each in packages):
        for stub in list(prefix.glob("lib/python3.??/site-packages/detectron2/_C.py")):
            pip(
                prefix, "uninstall", "--yes", "torch", "torchvision"
            )  # an earlier build's, from PyPI
            shutil.rmtree(stub.parent)
    print(f"Installing {len(packages)} packages into {prefix}", flush=True)
    asyncio.run(rattler.install(packages, target_prefix=prefix, show_progress=sys.stderr.isatty()))


def pip(prefix: Path, *arguments: str) -> None:
    subprocess.run([str(prefix / "bin" / "python"), "-m", "pip", "-q", *arguments], check=True)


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
    try:
        main(parser.parse_args())
    except SolverError as error:
        sys.exit(f"{error}\nconda-forge has no such set of packages. Choose another TORCH or PY.")
