"""What makes a large dataset load quickly changes nothing else."""

import gc
import io
import json
import sys

import pytest

from d2dist.errors import DataError
from d2dist.forking import in_a_fork
from d2dist.loader import coco_files
from d2dist.loader.catalog import dataset_errors_explained
from d2dist.loader.shared_dataset import load_once_per_node


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_pauses_and_gets_its_state_back_after_an_error(was_enabled, request):
    request.addfinalizer(gc.enable)
    gc.enable() if was_enabled else gc.disable()
    with pytest.raises(DataError), dataset_errors_explained():
        with dataset_errors_explained():
            pass
        assert not gc.isenabled()
        assert in_a_fork(gc.isenabled) == was_enabled
        raise FileNotFoundError
    assert gc.isenabled() == was_enabled


def test_the_collector_pauses_until_the_records_are_packed():
    class Record(dict):
        def __reduce__(self):
            return dict, ({"collects": gc.isenabled()},)

    assert list(load_once_per_node(lambda: [Record()])) == [{"collects": False}]
    assert gc.isenabled()


@pytest.mark.parametrize("has_msgspec", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '[1, 1.0, 1E2, -0.0, 0.1, 312.28999999999996, 5e-324, "\\u00e9", {"a": 1, "a": 2}]',
        "[18446744073709551616, 19999999999999999999, -9223372036854775809]",
        '[NaN, Infinity, 1e400, "\\ud800"]',
    ],
)
def test_a_file_is_read_as_json_reads_it(text, encoding, has_msgspec, monkeypatch):
    if has_msgspec:
        pytest.importorskip("msgspec")
    else:
        monkeypatch.setitem(sys.modules, "msgspec", None)
    found = coco_files.read(io.BytesIO(text.encode(encoding)), for_scoring=False)
    assert repr(found) == repr(json.loads(text))
