"""A registry throttles, breaks off and goes away. That is never the task's fault."""

import math
import os
import secrets
import time

import pytest

from agentenv_gym import HostError
from agentenv_gym.bench.services.proxy import DROP, Proxy, refusal
from agentenv_gym.builds import dockerfile
from agentenv_gym.images import catalog, skopeo
from agentenv_gym.settings import Settings
from agentenv_gym.storage.stores.registry import Blobs
from tests import oci
from tests.support import failing, needs_root, slow, write_files, write_task
from tests.token_gate import token_gate

LAYER = oci.layer(oci.entry("file", os.urandom(1 << 20)))
PLACES = {
    "ping": "GET /v2/ ",
    "token": "GET /token",
    "manifest": "(GET|HEAD) /v2/.*/manifests/",
    "layer": f"GET /v2/.*/blobs/{oci.digest(LAYER)}",
}
REPLIES = {"429": refusal(429, retry_after=0), "503": refusal(503, "<h1>Oh</h1>"), "dropped": DROP}


@pytest.fixture
def name(registry, tmp_path):
    """The name of a new image, without its host."""
    unique = secrets.token_hex(4)
    registry.push(oci.layout(tmp_path / "image", LAYER, Labels={"id": unique}), unique)
    return unique


@pytest.fixture
def link(registry):
    with token_gate(registry, is_public=True) as proxy:
        yield proxy


def pull(link, name, outage_timeout=600):
    settings = Settings.load(outage_timeout=outage_timeout)
    return catalog.named(settings, f"{link.address}/{name}").record()


@pytest.mark.parametrize("reply", ["503", slow("429"), slow("dropped")])
@pytest.mark.parametrize("place", PLACES)
def test_a_pull_waits_for_the_registry(link, name, place, reply, caplog):
    # skopeo repeats some requests by itself, so the fault lasts until we have had to wait.
    fail = failing(math.inf, REPLIES[reply], PLACES[place])
    link.intercept = lambda request: None if "Waiting up to" in caplog.text else fail(request)
    assert pull(link, name).size > 1 << 20
    assert f"for the registry {link.address}" in caplog.text


@pytest.mark.parametrize("place", ["manifest", slow("token")])
def test_a_pull_honours_retry_after(link, name, place):
    link.intercept = failing(2, refusal(503, retry_after=2), PLACES[place])
    pull(link, name)
    # The first request is skopeo's, and the second is ours, which reads the header.
    assert link.intercept.seen[2] - link.intercept.seen[1] >= 2


@pytest.mark.parametrize("reply", REPLIES)
@pytest.mark.parametrize("place", ["token", "layer"])
def test_a_ranged_read_waits_for_the_registry(link, name, place, reply):
    link.intercept = failing(2, REPLIES[reply], PLACES[place])
    blobs = Blobs(f"docker://{link.address}/{name}")
    assert blobs.get(oci.digest(LAYER), 512, 9, outage_seconds=600) == LAYER[512:521]
    assert len(link.intercept.seen) > 2


@pytest.mark.parametrize("fault", ["cut", slow("stalled")])
def test_a_layer_that_breaks_off_or_stalls_is_fetched_again(registry, name, fault, monkeypatch):
    monkeypatch.setattr(skopeo, "_STALL_SECONDS", 5)
    requests = []

    def spoil_the_first(request):
        if oci.digest(LAYER) in request:
            requests.append(request)
            link.cut_after_bytes = 99_999 if fault == "cut" and not requests[1:] else math.inf
            if fault == "stalled" and not requests[1:]:
                time.sleep(60)

    with Proxy(registry.host) as link:
        link.intercept = spoil_the_first
        assert pull(link, name).size > 1 << 20
    assert len(requests) >= 2


@pytest.mark.parametrize("reply", [*REPLIES, "nonsense"])
def test_a_stored_image_needs_no_registry(link, name, reply, monkeypatch, caplog):
    image = pull(link, name)
    monkeypatch.setattr(catalog, "run_id", "a later run")
    link.intercept = lambda request: REPLIES.get(reply, refusal(418, "I am a teapot"))
    assert pull(link, name) == image
    assert "meant last time" in caplog.text and "Waiting" not in caplog.text


@pytest.mark.parametrize("reply", ["503", "dropped"])
def test_past_the_limit_the_task_is_not_blamed(link, name, reply, tmp_path, make):
    toml = f'[environment]\ndocker_image = "{link.address}/{name}"'
    env = make(tasks=write_task(tmp_path / "task", toml), outage_timeout=0.3)
    link.intercept = lambda request: REPLIES[reply]
    with pytest.raises(HostError, match=r"cannot fetch the image.*outage_timeout is 0\.3 s"):
        env.reset()


@pytest.mark.parametrize("absent", ["timeout:503", "unavailable/eof:status-429"])
def test_an_absent_image_is_no_outage_whatever_its_name(link, absent):
    with pytest.raises(ValueError, match="manifest unknown"):
        pull(link, absent)


@needs_root
@pytest.mark.slow
def test_a_build_on_the_host_waits_for_the_registry_of_its_base(link, name, tmp_path, caplog):
    write_files(tmp_path / "app", {"Dockerfile": f"FROM {link.address}/{name}\nENV A=b\n"})
    link.intercept = lambda request: None if "Waiting up to" in caplog.text else REPLIES["503"]
    image_map = {f"{link.address}/": f"{link.address}/"}
    settings = Settings.load(builder="host", outage_timeout=600, image_map=image_map)
    assert dockerfile.image_of(settings, tmp_path / "app").record().startup.env["A"] == "b"
    assert "a base image's registry" in caplog.text
