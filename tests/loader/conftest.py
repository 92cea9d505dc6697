import json

import pytest


@pytest.fixture
def dicts(datasets):
    images = json.loads((datasets / "tiny" / "annotations.json").read_text())["images"]
    return [
        {**each, "image_id": each["id"], "file_name": str(datasets / "tiny" / each["file_name"])}
        for each in images
    ]
