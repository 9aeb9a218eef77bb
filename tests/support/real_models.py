"""Makes the zoo's models for the tests."""

import pytest

from tests.support.harness import MODELS as FOLDER
from zoo import export
from zoo.models import EXPORTERS, MODELS


def make_case(name, exporter=EXPORTERS[0]):
    try:
        return export.make(MODELS[name], exporter, FOLDER).parent
    except export.Unavailable as cause:
        pytest.skip(str(cause))
