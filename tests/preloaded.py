"""What the server of `Forked` imports once, so that no fork imports it again."""

import contextlib
import gc
import importlib

from d2dist.cli import COMMANDS

_MODULES = (
    "d2dist.compat",  # before detectron2
    *(f"d2dist.cli.{command}" for command in COMMANDS),
    "d2dist.script.replacements",
    "hotcoco",
    "hydra.core.override_parser.overrides_parser",
    "msgspec",
    "numpy.ma",
    "PIL.JpegImagePlugin",
    "pygments.formatters.terminal256",
    "pygments.lexers.python",
    "tests.commands",
    "torch._dynamo",
    "torch.utils.cpp_extension",  # for detectron2's report of the environment
    "torch.utils.tensorboard",
)

gc.disable()
for name in _MODULES:
    with contextlib.suppress(ImportError):  # the test that needs it then shows why
        importlib.import_module(name)
gc.freeze()  # a collection in a fork would copy all of this, page by page
gc.enable()
