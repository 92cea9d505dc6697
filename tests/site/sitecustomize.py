"""Keeps the garbage collector off what importing torch makes, in each process that a test starts.

Those objects live to the end, and going through them slows every start and every exit.
"""

import gc
import importlib.machinery
import sys


class LargeLibraries:
    def find_spec(self, name, path, target=None):
        if name not in ("torch", "torchvision"):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        import_it = spec.loader.exec_module

        def import_uncollected(module):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                import_it(module)
            finally:
                gc.freeze()
                if was_enabled:
                    gc.enable()

        spec.loader.exec_module = import_uncollected
        return spec


sys.meta_path.insert(0, LargeLibraries())
