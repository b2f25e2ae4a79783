from contextlib import ExitStack
from functools import partial

import pytest

from protocol.coordinator.stage import Stage


@pytest.fixture
def make_stage():
    with ExitStack() as cleanup:
        yield partial(Stage, cleanup)
