import random

import pytest

from d2dist.cluster.hostlist import expand_counts, expand_hosts
from d2dist.errors import LaunchError


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("n[010-011]", "n010 n011"),
        ("gpu[7],cpu[1-2]", "gpu7 cpu1 cpu2"),
        ("r[1-2]n[3-4]", "r1n3 r1n4 r2n3 r2n4"),
        ("a-b[9-10,007],c", "a-b9 a-b10 a-b007 c"),
    ],
)
def test_known_traps(hostlist, hosts):
    assert expand_hosts(hostlist) == hosts.split()


@pytest.mark.parametrize(
    "bad", ["n[1-", "n1]", "n[2-1]", "n[a]", "n[]", "a[0-9999]b[0-9999]c[0-9999]"]
)
def test_bad_or_huge_lists_are_refused(bad):
    with pytest.raises(LaunchError, match="Cannot expand the host list"):
        expand_hosts(bad)


def test_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


def test_random_lists_expand_as_scontrol_does(cluster):
    rng = random.Random(0)

    def span():
        low, width = rng.choice([0, 7, 9, 98, 345]), rng.choice([1, 1, 2, 3, 4])
        return f"{low:0{width}d}" + rng.choice(["", f"-{low + rng.randrange(3):0{width}d}"])

    def entry():
        names = rng.sample(["n", "gpu-", "r2c", "x.y", "node_"], rng.randint(1, 4))
        if rng.random() < 0.2:
            return names[0] + str(rng.randrange(200))
        return "".join(
            f"{name}[{','.join(span() for _ in range(rng.randint(1, 2)))}]" for name in names
        )

    lists = [",".join(entry() for _ in range(rng.randint(1, 3))) for _ in range(200)]
    script = 'for each; do scontrol show hostnames "$each" | xargs -s 100000; done'
    real = cluster.ask("bash", "-c", script, "bash", *lists).splitlines()
    assert [" ".join(expand_hosts(each)) for each in lists] == real
