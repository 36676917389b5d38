"""Stores keep durable objects under keys, in a folder or in S3."""

import functools
import os
from pathlib import Path

from agentenv_gym.settings import NodeSettings
from agentenv_gym.storage.stores.folder import FolderStore
from agentenv_gym.storage.stores.interface import Store
from agentenv_gym.storage.stores.patient import PatientStore


def store_of(node: NodeSettings) -> PatientStore:
    return open_store(node.store, node.outage_timeout)


def open_store(location: str, outage_seconds: float = 0.0) -> PatientStore:
    return PatientStore(_open(location, os.getpid()), location, outage_seconds)


@functools.cache
def _open(location: str, pid: int) -> Store:
    """Open a store once in each process, since connections must not be shared with a fork."""
    if location.startswith("s3://"):
        from agentenv_gym.storage.stores.s3 import S3Store

        return S3Store(location)
    return FolderStore(Path(location))
