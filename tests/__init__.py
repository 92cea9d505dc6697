import pytest

pytest.register_assert_rewrite("tests.runs", "tests.support")
