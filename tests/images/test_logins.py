"""Whatever login lets skopeo pull an image lets us read ranges of it."""

import json
import os

import pytest

from agentenv_gym import HostError
from agentenv_gym.bench.services.proxy import Proxy, refusal
from agentenv_gym.images import catalog, reference, skopeo
from agentenv_gym.settings import Settings
from agentenv_gym.storage.stores import logins
from agentenv_gym.storage.stores.registry import Blobs
from tests import oci
from tests.registry_server import PASSWORD, USER
from tests.support import failing
from tests.token_gate import BASIC, IDENTITY_TOKEN, token_gate

LAYER = oci.layer(oci.entry("file", b"contents"))
RIGHT, WRONG = {"auth": BASIC}, {"auth": "bm86Ym9keQ=="}
HELPERS = {"password": (USER, PASSWORD), "token": ("<token>", IDENTITY_TOKEN)}
CONFIGS = {
    "a password": {"auths": {"HOST": RIGHT}},
    "a URL": {"auths": {"https://HOST/v1/": RIGHT}},
    "an identity token": {"auths": {"HOST": WRONG | {"identitytoken": IDENTITY_TOKEN}}},
    "a namespace": {
        "auths": {"HOST/other": WRONG, "HOST": WRONG, "HOST/te": WRONG, "HOST/team": RIGHT}
    },
    "a helper's password": {"auths": {"HOST": WRONG}, "credHelpers": {"HOST": "password"}},
    "a helper's token": {"credHelpers": {"HOST": "token"}},
}


@pytest.fixture
def host(registry, tmp_path, monkeypatch):
    """A registry that wants a login, on a machine whose ~/.netrc has a wrong one for every host."""
    registry.push(oci.layout(tmp_path / "image", LAYER), "team/app")
    (tmp_path / ".netrc").write_text("default login someone password else\n")
    for name, (user, secret) in HELPERS.items():
        helper = tmp_path / f"docker-credential-{name}"
        helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': user, 'Secret': secret})}'")
        helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with token_gate(registry, is_public=False) as link:
        yield link.address


@pytest.mark.parametrize("login", CONFIGS)
def test_a_login_that_works_for_skopeo_works_for_ranges(host, login, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[login]).replace("HOST", host))
    assert skopeo.config(reference.parse(f"{host}/team/app"))
    blobs = Blobs(f"docker://{host}/team/app")
    assert blobs.get(oci.digest(LAYER), 512, 8) == b"contents"
    assert blobs.get(oci.digest(b""), 0, 1) is None


def test_a_login_for_another_namespace_is_not_sent_and_a_refusal_is_not_waited_out(host, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"auths": {f"{host}/other": RIGHT}}))
    with pytest.raises(HostError, match=f"401. On every node, run: skopeo login {host}$"):
        Blobs(f"docker://{host}/team/app").get(oci.digest(LAYER), 0, 1, outage_seconds=600)


@pytest.mark.parametrize("key", ["https://index.docker.io/v1/", "docker.io", "docker.io/library"])
def test_docker_hub_has_several_names(key, tmp_path, monkeypatch):
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {key: RIGHT}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    assert logins.find("docker.io", "library/debian").basic == BASIC


@pytest.mark.skipif(not oci.HELLO.exists(), reason=f"{oci.HELLO} is absent")
def test_an_overlaybd_image_that_only_skopeo_can_read_is_downloaded_whole(registry, tmp_path):
    registry.push(f"oci:{oci.HELLO}:latest", "hello")
    with Proxy(registry.host) as link:
        link.intercept = failing(999, refusal(403), "Range: ")
        image = catalog.named(Settings.load(store=tmp_path), f"{link.address}/hello").record()
    assert link.intercept.seen and not image.foreign
    assert (tmp_path / "layers" / image.layers[0]).exists()
