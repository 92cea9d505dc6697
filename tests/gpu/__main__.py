"""`make test-gpu`: all that one GPU can show. It uses unittest, and so installs nothing."""

import argparse
import sys
import unittest

import torch

from tests import simulated_gpu

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cpu", action="store_true", help="try the checks on a simulated GPU")
args, for_unittest = parser.parse_known_args()

if args.cpu and simulated_gpu.WHY_UNAVAILABLE:
    print(f"SKIPPED: {simulated_gpu.WHY_UNAVAILABLE}")
elif args.cpu or torch.cuda.is_available():
    case = "OnTheSimulatedGpu" if args.cpu else "OnOneGpu"
    argv = [sys.argv[0], "-v", *for_unittest]
    unittest.main("tests.gpu.checks", case, argv, warnings="ignore")
else:
    print(f"SKIPPED: {sys.executable} sees no GPU. ARGS=--cpu tries the checks on a simulated one.")
