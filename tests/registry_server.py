"""A real registry on loopback, with a login or without."""

import base64
import json
import subprocess

from agentenv_gym.bench.services import servers

USER, PASSWORD = "tester", "only-for-tests"


class RegistryServer(servers.RegistryServer):
    def __init__(self, folder, login=False):
        super().__init__(folder)
        if login:
            users = folder / "users"
            subprocess.run(["htpasswd", "-Bbc", users, USER, PASSWORD], check=True)
            self.config["auth"] = {"htpasswd": {"realm": "tests", "path": str(users)}}

    def push(self, source, name):
        return super().push(source, name, f"--dest-creds={USER}:{PASSWORD}")

    def blob(self, digest):
        name = digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / name[:2] / name / "data"


def docker_login(folder, host, password=PASSWORD):
    """Write what `docker login` would."""
    auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
    (folder / "config.json").write_text(json.dumps({"auths": {host: {"auth": auth}}}))
