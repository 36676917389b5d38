import os
import time

import psutil

from agentenv_gym import Sandbox
from tests.support import eventually, output, vmm_pid

# pushf; popf; mov eax, 6 << 28; add rax, rax; cmpxchg16b [rdi]; pushf; pop rax; xor ecx, ecx; ret
PROBE = """
import ctypes, mmap
page = mmap.mmap(-1, 8192, prot=7)
page.write(bytes.fromhex("9c 9d b800000060 4801c0 480fc70f 9c 58 31c9 c3"))
page[4096] = 1
start = ctypes.addressof(ctypes.c_char.from_buffer(page))
print(ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p)(start)(start + 4096))
"""


def test_the_kernel_uses_cmpxchg16b_only_where_that_keeps_the_flags_sound(box):
    is_sound = int(output(box, f"python3 -c '{PROBE}'")) < 1 << 16
    assert ("cx16" in output(box, "cat /proc/cpuinfo").split()) == is_sound


def test_programs_get_the_cpu_that_current_wheels_need(box):
    assert "x86-64-v2 (supported" in output(box, "/lib64/ld-linux-x86-64.so.2 --help")


def test_an_idle_vmm_is_not_woken_by_the_interval_timer():
    def wakes_in_a_second():
        before = vmm.num_ctx_switches().voluntary
        time.sleep(1)
        return vmm.num_ctx_switches().voluntary - before

    with Sandbox(pause_after=None) as box:
        vmm = psutil.Process(vmm_pid(box))
        assert eventually(lambda: wakes_in_a_second() < 18, 30)


def test_the_emulator_is_scheduled_as_a_batch_job_and_its_owner_is_not(closing):
    box = closing(Sandbox(backend="qemu"))
    threads = psutil.Process(vmm_pid(box)).threads()
    assert {os.sched_getscheduler(thread.id) for thread in threads[:2]} == {os.SCHED_BATCH}
    assert os.getpriority(os.PRIO_PROCESS, vmm_pid(box)) == os.nice(0)
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
