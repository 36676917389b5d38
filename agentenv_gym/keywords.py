"""The settings as keyword arguments, so that editors and type checkers know them."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from agentenv_gym.settings import Network

PathLike = str | os.PathLike[str]


class SettingKeywords(TypedDict, total=False):
    """One key for each field of `Settings`, and `config` for a TOML file of them."""

    config: PathLike | None

    backend: Literal["auto", "firecracker", "qemu"]
    firecracker: PathLike | None
    cache_dir: PathLike
    cache_limit_mib: int
    store: PathLike
    image_map: Mapping[str, str]
    memory_budget_mib: int | None
    outage_timeout: float
    vms_per_actor: int | None
    placement: Literal["local", "cluster"]

    vcpus: int
    memory_mib: int
    disk_mib: int
    shm_mib: int | None
    entrypoint: Literal["init", "service"] | None
    bashrc: bool
    privileged: bool | None
    guest_variables: Mapping[str, str]
    ca_file: PathLike | None
    network: Network
    grader_network: Network | None
    allowed_hosts: Sequence[str]
    step_timeout: float
    max_output_bytes: int
    plain_output: bool
    pause_after: float | None
    suspend_after: float | None

    max_steps: int
    submit_action: str | None
    grading: Literal["plain", "guarded"]
    reward_key: str | None
    private_tests: bool | None
    host_variables: Sequence[str]
    max_artifact_mib: int
    max_artifact_entries: int
    checkpoint_every: int | None
    standby: bool

    builder: Literal["vm", "host"]
    build_network: Literal["none", "public", "allowlist"] | None
    build_args: Mapping[str, str]
    build_timeout: float | None
    build_memory_mib: int
    build_disk_mib: int
