import pytest

from tests.registry_server import RegistryServer


@pytest.fixture(scope="session")
def registry(offline, tmp_path_factory):
    with RegistryServer(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(scope="session")
def private_registry(offline, tmp_path_factory):
    with RegistryServer(tmp_path_factory.mktemp("registry"), login=True) as server:
        yield server
