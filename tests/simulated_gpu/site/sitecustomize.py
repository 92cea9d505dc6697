"""Installs the simulated GPU as soon as the process has imported torch."""

import importlib.machinery
import sys


class TorchFinder:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        import_torch = spec.loader.exec_module

        def import_with_the_card(module):
            import_torch(module)
            importlib.import_module("tests.simulated_gpu").install()

        spec.loader.exec_module = import_with_the_card
        return spec


sys.meta_path.insert(0, TorchFinder())
