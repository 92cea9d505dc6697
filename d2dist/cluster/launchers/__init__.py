"""The programs that can start ranks. To add one, add a module here that defines `LAUNCHER`."""

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from typing import Protocol

from d2dist.cluster.ancestry import Process
from d2dist.cluster.placement import Environment, Placement


class Launcher(Protocol):
    """Reads one launcher's variables. Subclass it to get the defaults."""

    name: str  # its value of `d2dist.launch.launcher`
    command: str  # what users type to start ranks with it
    # The names that it sets anew for each rank. Their age shows when it was started.
    variables: Sequence[str]
    priority: int = 1  # among launchers whose variables are equally old, the lowest number wins
    # Other launchers run inside its jobs, and it decides which nodes there are.
    is_scheduler: bool = False

    def is_present(self, env: Environment) -> bool:
        """Whether this launcher's variables are set. They may have been inherited."""

    def place(self, env: Environment) -> Placement:
        """This process's placement, according to this launcher's variables."""

    def runs_on_every_rank(self, env: Environment, processes: Sequence[Process]) -> bool:
        """Whether the other ranks run this command too, given this process and its ancestors."""
        return True

    def is_ancestor(self, env: Environment, processes: Sequence[Process]) -> bool:
        """Whether this launcher is known to have started one of `processes`."""
        return False

    def may_be_imitated(self, env: Environment) -> bool:
        """Whether a script may have set the variables, as a copy of another launcher's."""
        return False


@functools.cache
def registry() -> dict[str, Launcher]:
    """Every launcher by its name, in order of priority."""
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    found = [importlib.import_module(name).LAUNCHER for name in names]
    return {each.name: each for each in sorted(found, key=lambda each: each.priority)}


def choices() -> tuple[str, ...]:
    return ("auto", *registry(), "local")
