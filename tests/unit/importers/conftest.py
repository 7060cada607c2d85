import functools

import pytest

from support.profiles import saved


@pytest.fixture
def save(tmp_path):
    return functools.partial(saved, tmp_path)
