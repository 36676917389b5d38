"""A real S3 server on loopback, which a test can stop and start again."""

import os
import secrets
import shutil
import subprocess
import urllib.request
from contextlib import suppress

import pytest

from tests.support import ROOT, eventually, free_port


class S3Server:
    def __init__(self, folder):
        self._folder = folder
        self._program = shutil.which("minio", path=f"{ROOT}/.venv/minio/bin:{os.environ['PATH']}")
        if not self._program:
            pytest.fail("MinIO is missing: `make test` installs it")
        self._address = f"127.0.0.1:{free_port()}"
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def start(self):
        variables = {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": self.variables["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.variables["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        command = [self._program, "server", "--quiet", "--address", self._address, "data"]
        self._process = subprocess.Popen(command, cwd=self._folder, env=variables)
        assert eventually(self._is_ready, 600)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        url = f"http://{self._address}/minio/health/cluster"
        with suppress(OSError), urllib.request.urlopen(url, timeout=60):
            return True
        return False
