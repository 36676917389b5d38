"""Ray's private parts still do what we use them for. Run these before its version's bound moves."""

import psutil
import pytest
from ray._private import ray_constants, services

from agentenv_gym.cluster import ray_internals
from tests.support import ROOT, printed_by


def test_no_other_module_uses_them():
    users = [x.name for x in ROOT.glob("agentenv_gym/**/*.py") if "ray._" in x.read_text()]
    assert users == ["ray_internals.py"]


def test_the_address_that_ray_start_left_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr(services, "find_gcs_addresses", set)
    assert ray_internals.address_of_last_start() is None
    with pytest.raises(ConnectionError, match="Could not find any running Ray"):
        ray_internals.address_for_auto()
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray/ray_current_cluster").write_text("192.0.2.1:7")
    assert (
        ray_internals.address_of_last_start() == ray_internals.address_for_auto() == "192.0.2.1:7"
    )


@pytest.mark.parametrize("mode", ["token", "disabled"])
def test_a_token_is_made_if_tokens_are_in_use(mode, tmp_path):
    code = "from agentenv_gym.cluster.ray_internals import *; make_token(); print(uses_tokens())"
    printed = printed_by(code, HOME=tmp_path, RAY_AUTH_MODE=mode)
    assert (printed == "True") == (tmp_path / ".ray/auth_token").exists() == (mode == "token")


def test_a_node_gets_the_loopback_address(offline):
    assert hasattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    before = ray_constants.ENABLE_RAY_CLUSTER
    with ray_internals.on_loopback():
        assert services.get_node_ip_address() == "127.0.0.1"
    assert before == ray_constants.ENABLE_RAY_CLUSTER


def test_the_raylet_is_found(ray_running):
    assert psutil.Process(ray_internals.raylet_pid()).name() == "raylet"
