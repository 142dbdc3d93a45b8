import pytest

from tests.devices.stand_in.device import like

KINDS = {"cuda": {}, "mac": {"float64": False, "forward_rules": False}}


@pytest.fixture(params=KINDS)
def kind(request):
    """The stand-in behaves like each kind of device in turn."""
    with like(**KINDS[request.param]):
        yield request.param
