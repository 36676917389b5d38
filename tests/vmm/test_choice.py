import pytest

from agentenv_gym import Sandbox, SetupError, vmm
from agentenv_gym.host import cpu
from agentenv_gym.settings import Settings


def test_auto_takes_firecracker_only_where_kvm_works(monkeypatch, caplog):
    settings = Settings.load(backend="auto")
    monkeypatch.setattr(cpu, "kvm_problem", lambda: None)
    assert vmm.backend_name(settings) == "firecracker"
    monkeypatch.setattr(cpu, "kvm_problem", lambda: "it is broken")
    vmm._warn_of_emulation.cache_clear()
    assert [vmm.open_backend(settings).platform()["backend"] for _ in range(2)] == ["qemu"] * 2
    assert caplog.text.count("no hardware boundary") == 1


def test_firecracker_without_kvm_is_an_error(monkeypatch):
    monkeypatch.setattr(cpu, "kvm_problem", lambda: "it is broken")
    with pytest.raises(SetupError, match="cannot start Firecracker: it is broken"):
        Sandbox(backend="firecracker")


def test_missing_qemu_leaves_the_env_usable(make, monkeypatch):
    env = make(backend="qemu")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nowhere")
        with pytest.raises(
            SetupError, match=r"qemu-system-x86_64 is missing. Run: .*qemu-system-x86"
        ):
            env.reset()
    env.reset()
    assert env.step("echo ok")[0] == "ok\n"
