import pytest


@pytest.fixture(params=["local", "remote"])
def where(request):
    return request.param
