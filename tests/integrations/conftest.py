"""These tests need the RL libraries: `make test SLOW=1` runs them in .venv/trainers."""

import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")


@pytest.fixture(autouse=True)
def _quiet_ray(offline, tmp_path, monkeypatch):
    """RLlib starts a Ray of its own, which must not ask cloud metadata addresses where it is."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.integrations import tiny_model

    return str(tiny_model.save(tmp_path_factory.mktemp("model")))
