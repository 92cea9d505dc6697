from d2dist.cluster import launchers
from d2dist.cluster.detect import detect

JSRUN = """
from d2dist.cluster.launchers import Launcher
from d2dist.cluster.placement import Placement, read_int

class Jsrun(Launcher):
    name = command = "jsrun"
    variables = ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")

    def is_present(self, env):
        return self.variables[0] in env

    def place(self, env):
        return Placement(self.name, "a run", *(read_int(env, name) for name in self.variables))

LAUNCHER = Jsrun()
"""


def test_a_new_launcher_is_one_new_file(tmp_path, monkeypatch):
    (tmp_path / "jsrun.py").write_text(JSRUN)
    monkeypatch.setattr(launchers, "__path__", [*launchers.__path__, str(tmp_path)])
    monkeypatch.setattr(launchers, "registry", launchers.registry.__wrapped__)
    for wanted in ("auto", "jsrun"):
        found = detect({"JSM_NAMESPACE_RANK": "2", "JSM_NAMESPACE_SIZE": "3"}, wanted)
        assert (found.launcher, found.rank, found.world_size) == ("jsrun", 2, 3)
