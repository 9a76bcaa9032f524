import pytest
from conformance import synthetic
from hypothesis import settings
from support import INSTRUCTION_SETS

from relume.weights import records

settings.register_profile(
    "relume", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("relume")


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    monkeypatch.setenv("RELUME_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def records_71():
    return synthetic.records(1)


@pytest.fixture(scope="session")
def records_31():
    return synthetic.small_records(1)


@pytest.fixture(scope="session")
def model_71(records_71):
    return records.decode(records_71)


@pytest.fixture(scope="session")
def model_31(records_31):
    return records.decode(records_31)
