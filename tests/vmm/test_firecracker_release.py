import functools
import hashlib
import http.server
import io
import os
import tarfile
import threading

import pytest

from agentenv_gym import InvalidArgument, SetupError
from agentenv_gym.settings import Settings
from agentenv_gym.vmm import firecracker_release as release
from agentenv_gym.vmm import jail

PINNED = dict(release._PINNED_SHA256)


def program(version):
    return f"#!/bin/sh\necho Firecracker v{version}\n".encode()


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.delenv("AGENTENV_FIRECRACKER", raising=False)
    return Settings.load(cache_dir=tmp_path / "cache")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serve releases in upstream's layout. Returns the server's address and the archive's path."""
    monkeypatch.setattr(release, "_PINNED_SHA256", {})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def add(version):
        name = f"firecracker-v{version}-x86_64"
        archive = tmp_path / "download" / f"v{version}" / f"{name}.tgz"
        archive.parent.mkdir(parents=True)
        with tarfile.open(archive, "w:gz") as tar:
            for each in "firecracker", "jailer":
                member = tarfile.TarInfo(f"release-v{version}-x86_64/{each}-v{version}-x86_64")
                member.size = len(program(version))
                tar.addfile(member, io.BytesIO(program(version)))
        digest = hashlib.sha256(archive.read_bytes()).hexdigest()
        archive.with_suffix(".tgz.sha256.txt").write_text(f"{digest}  {archive.name}\n")
        return f"http://127.0.0.1:{server.server_port}", archive

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield add
        server.shutdown()


def test_a_release_is_installed_and_then_found(settings, publish):
    url, _ = publish("1.17.0")
    with pytest.raises(SetupError, match=r"firecracker is missing\. Run: agentenv-gym setup"):
        release.require(settings)
    installed = release.install(settings, releases_url=url)
    assert release.require(settings) == installed
    assert installed.read_bytes() == program("1.17.0")
    assert jail.jailer_for(installed) == installed.with_name("jailer")


def test_an_altered_archive_is_not_installed(settings, publish):
    url, archive = publish("1.17.0")
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(SetupError, match="the checksum of"):
        release.install(settings, releases_url=url)
    assert release.locate(settings) is None


def test_a_pinned_release_is_refused_although_its_published_checksum_matches(settings, publish):
    url, _ = publish(release.DEFAULT_VERSION)
    release._PINNED_SHA256.update(PINNED)
    with pytest.raises(SetupError, match=f"not {PINNED['v' + release.DEFAULT_VERSION]}"):
        release.install(settings, releases_url=url)
    assert release.locate(settings) is None


def test_a_release_that_is_not_pinned_is_installed_with_a_warning(settings, publish, caplog):
    url, _ = publish("1.99.0")
    assert release.version(release.install(settings, "1.99.0", releases_url=url)) == "1.99.0"
    assert "No checksum is pinned" in caplog.text


@pytest.mark.parametrize(("version", "can"), [("1.17.0-dev", 0), ("1.17.0", 1), ("1.19.0-dev", 1)])
def test_only_a_version_that_knows_the_field_is_told_not_to_sync(tmp_path, version, can):
    (path := tmp_path / "firecracker").write_bytes(program(version))
    path.chmod(0o755)
    assert release.can_skip_sync(path) == can


def test_the_users_checksum_replaces_the_published_one(settings, publish):
    url, archive = publish("1.18.2")
    with pytest.raises(SetupError, match=f"not {'0' * 64}"):
        release.install(settings, "1.18.2", "0" * 64, url)
    with pytest.raises(InvalidArgument, match="64 hexadecimal digits"):
        release.install(settings, "1.18.2", "", url)
    archive.with_suffix(".tgz.sha256.txt").unlink()
    digest = hashlib.sha256(archive.read_bytes()).hexdigest().upper()
    assert release.version(release.install(settings, "v1.18.2", digest, url)) == "1.18.2"


def test_a_missing_or_old_release_is_explained(settings, publish):
    url, _ = publish("1.16.1")
    with pytest.raises(SetupError, match=r"404.*--firecracker-version"):
        release.install(settings, releases_url=url)
    with pytest.raises(SetupError, match=r"1\.17 or later is needed"):
        release.install(settings, "1.16.1", releases_url=url)
    assert release.locate(settings) is None


def test_the_variable_beats_path_which_beats_our_own(settings, publish, tmp_path, monkeypatch):
    release.install(settings, releases_url=publish("1.17.0")[0])
    on_path = tmp_path / "path" / "firecracker"
    on_path.parent.mkdir()
    on_path.write_bytes(program("1.19.0"))
    os.chmod(on_path, 0o755)
    assert release.locate(settings) == on_path
    monkeypatch.setenv("AGENTENV_FIRECRACKER", "/named/firecracker")
    with pytest.raises(SetupError, match="/named/firecracker"):
        release.require(Settings.load(cache_dir=settings.cache_dir))
