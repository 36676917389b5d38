import os
import secrets
import shlex
import shutil
import signal
import socket
import sys

import gymnasium as gym
import pytest
from hypothesis import HealthCheck, settings

from agentenv_gym import Sandbox, vmm
from agentenv_gym.bench.services.proxy import Proxy
from agentenv_gym.bench.services.servers import S3Server
from agentenv_gym.host import waiting
from agentenv_gym.settings import Settings
from agentenv_gym.storage import stores
from agentenv_gym.tasks.grading import diagnosis
from agentenv_gym.vmm import backend_name
from tests import oci
from tests.ray_cluster import roomy_folder, with_the_guest
from tests.registry_server import RegistryServer
from tests.shared_ray import SharedRay
from tests.stand_in.backend import StandInBackend
from tests.support import ROOT, SHELL, slow, write_task
from tests.template_store import sharing_templates

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A background job inherits an ignored SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_report_header():
    return f"back end: {backend_name(Settings.load())}, gymnasium {gym.__version__}"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Give each worker namespaces of its own, and with them its own ports and file helper."""
    for spec in specs:
        spec.python = shlex.join([str(ROOT / "scripts/offline"), sys.executable])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send all the tests that use the shared Ray to one worker, so that a run starts only one."""
    for item in items:
        if "shared_ray" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """Share the built guest with the user's cache, and none of the user's other settings."""
    with pytest.MonkeyPatch.context() as patch:
        found = Settings.load()
        for name in [name for name in os.environ if name.startswith("AGENTENV_")]:
            if name != "AGENTENV_FIRECRACKER":
                patch.delenv(name)
        patch.setenv("AGENTENV_BACKEND", backend_name(found))
        patch.setenv("AGENTENV_CACHE_DIR", str(found.cache_dir))
        # Only a test that is about time limits may meet one, however slow the machine.
        patch.setenv("AGENTENV_STEP_TIMEOUT", "500")
        # A test that waits out an outage sets its own limit.
        patch.setenv("AGENTENV_OUTAGE_TIMEOUT", "2")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("RAY_ADDRESS", "local")
        with sharing_templates(tmp_path_factory.mktemp("store")) as store:
            patch.setenv("AGENTENV_STORE", str(store))
            yield


@pytest.fixture(autouse=True)
def _fresh_warnings():
    """Some warnings are given once in a process."""
    diagnosis._warned.clear()
    waiting._last_warned.clear()


@pytest.fixture(scope="session")
def offline():
    """Whatever starts Ray asks for this."""
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w", "veth"))]:
        pytest.fail("this test needs its own network namespace: run it with scripts/offline")


@pytest.fixture(scope="session")
def shared_ray(offline):
    ray = SharedRay()
    yield ray
    ray.stop()


@pytest.fixture
def ray_running(shared_ray):
    shared_ray.start()


@pytest.fixture
def stand_in(monkeypatch):
    """Have this process start stand-in machines in place of VMs."""
    for backend in "Qemu", "Firecracker":
        monkeypatch.setattr(vmm, backend, StandInBackend)


@pytest.fixture(params=["stand-in", slow("real")])
def any_machine(request):
    """Run a test on the stand-in, and in the long tier on real VMs too."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")


@pytest.fixture
def box():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """Three tasks, each of which pays for its own name in /app/answer."""
    folder = tmp_path_factory.mktemp("tasks")
    for name in "alpha", "beta", "gamma":
        write_task(folder / name)
    return folder


@pytest.fixture
def closing():
    """Return a function that has envs and sandboxes closed at the end of the test."""
    opened = []
    yield lambda thing: opened.append(thing) or thing
    for thing in opened:
        thing.close()


@pytest.fixture
def make(tasks, closing):
    return lambda **keywords: closing(gym.make(SHELL, **{"tasks": tasks} | keywords))


@pytest.fixture
def make_vec(tasks, closing, ray_running):
    return lambda n, **keywords: closing(gym.make_vec(SHELL, n, **{"tasks": tasks} | keywords))


@pytest.fixture(scope="session")
def registry(offline, tmp_path_factory):
    with RegistryServer(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(scope="session")
def private_registry(offline, tmp_path_factory):
    with RegistryServer(tmp_path_factory.mktemp("registry"), login=True) as server:
        yield server


@pytest.fixture(scope="session")
def image_map(tmp_path_factory):
    """The setting under which `busybox` is the name of an image."""
    base = tmp_path_factory.mktemp("busybox")
    return {"busybox": oci.layout(base, oci.busybox(), Env=["FROM_BASE=yes"], Cmd=["sh"])}


@pytest.fixture(scope="session")
def s3_server(offline, tmp_path_factory):
    import boto3

    folder = tmp_path_factory.mktemp("s3")
    server = S3Server(folder)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        try:
            boto3.Session().client("s3").create_bucket(Bucket="tests")
            yield server
        finally:
            server.stop()
            shutil.rmtree(folder)


@pytest.fixture
def s3(s3_server):
    """An empty store in S3."""
    return f"s3://tests/{secrets.token_hex(4)}"


@pytest.fixture
def proxy(s3, monkeypatch):
    """A link to the S3 server, which the test can spoil."""
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{relay.address}")
        yield relay
    stores._open.cache_clear()


@pytest.fixture(params=["folder", "s3"])
def store(request, roomy):
    return request.getfixturevalue("s3") if request.param == "s3" else str(roomy / "store")


@pytest.fixture
def roomy():
    with roomy_folder() as folder:
        yield folder


@pytest.fixture
def new_cache(roomy):
    return with_the_guest(roomy / "cache")
