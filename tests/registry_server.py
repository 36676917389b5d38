"""A real registry on loopback, with a login or without."""

import base64
import json
import socket
import subprocess
from contextlib import suppress

from tests.support import eventually, free_port

USER, PASSWORD = "tester", "only-for-tests"


class RegistryServer:
    def __init__(self, folder, login=False):
        self.folder, self.host = folder, f"127.0.0.1:{free_port()}"
        self._config = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": self.host},
        }
        if login:
            users = folder / "users"
            subprocess.run(["htpasswd", "-Bbc", users, USER, PASSWORD], check=True)
            self._config["auth"] = {"htpasswd": {"realm": "tests", "path": str(users)}}

    def __enter__(self):
        (self.folder / "config.yml").write_text(json.dumps(self._config))
        command = ["docker-registry", "serve", self.folder / "config.yml"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        assert eventually(self._is_ready, 600)
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def push(self, source, name):
        options = ["--all", "--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"]
        target = f"docker://{self.host}/{name}"
        subprocess.run(
            ["skopeo", "copy", "-q", "--preserve-digests", *options, source, target], check=True
        )
        return f"{self.host}/{name}"

    def blob(self, digest):
        name = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def _is_ready(self):
        with suppress(OSError), socket.create_connection(tuple(self.host.split(":"))):
            return True
        return False


def docker_login(folder, host, password=PASSWORD):
    """Write what `docker login` would."""
    auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {host: {"auth": auth}}}))
