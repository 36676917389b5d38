"""Every packet here stays between namespaces and servers that these tests make."""

import http.server
import os
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing
from ipaddress import IPv4Address

import psutil
import pytest

from agentenv_gym import InvalidArgument, Sandbox, SetupError
from agentenv_gym.guest.constants import GUEST_ADDRESS
from agentenv_gym.host import privileges, programs
from agentenv_gym.network import rules
from agentenv_gym.network.namespace import Namespace
from agentenv_gym.network.policy import Policy
from agentenv_gym.settings import Settings
from tests.support import (
    SEPARATE,
    eventually,
    is_running,
    machine_of,
    output,
    pays_if,
    play,
    python,
    vmm_pid,
    write_task,
)

HOST, PORT = "11.0.0.1", 8080
FAR = ["11.0.0.10", "11.0.0.11", "11.0.0.12", "11.0.0.17", "11.0.0.33", "10.9.0.10"]
NAMES = ["allowed.test", "deep.wild.test", "denied.test", "private.test", "host.test"]
ALLOWED = [
    "allowed.test",
    "*.wild.test",
    "private.test",
    "host.test",
    "11.0.0.16/28",
    "11.0.0.0/30",
]


class Greeter(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


def ip(commands, namespace=None):
    inside = ["nsenter", f"--net={namespace.path}"] if namespace else []
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture(scope="module", autouse=True)
def outside(offline):
    """A namespace that plays the internet and a private network, and a server on the host."""

    def listen():
        return http.server.ThreadingHTTPServer(("0.0.0.0", PORT), Greeter)

    with ExitStack() as stack:
        far = stack.enter_context(closing(Namespace()))
        ip([f"link add lab0 type veth peer name lab1 netns {far.path}", "link set lab0 up"])
        stack.callback(ip, ["link del lab0"])
        ip([f"address add {each}/24 dev lab0" for each in (HOST, "10.9.0.1")])
        ip([*(f"address add {each}/24 dev lab1" for each in FAR), "link set lab1 up"], far)
        for server in listen(), far.run(listen):
            stack.enter_context(server)
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(server.shutdown)
        yield far


def reached(box, places=(*NAMES, HOST, *FAR[2:])):
    ask = f"exec 3<>/dev/tcp/$to/{PORT} && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && read -r _ <&3"
    script = f"for to in {' '.join(places)}; do ({ask}) 2>/dev/null && echo $to; done; true"
    return output(box, script).split()


def rules_of(box):
    inside = ["nsenter", f"--net={machine_of(box)._link.namespace.path}"]
    return subprocess.check_output([*inside, programs.locate("nft"), "list", "ruleset"], text=True)


def host_state():
    commands = "ip -o link; ip route; ip netns; nft list ruleset; cat /proc/sys/net/ipv4/ip_forward"
    return subprocess.check_output(commands, shell=True, env={"PATH": "/usr/sbin:/usr/bin"})


@pytest.mark.conformance
def test_by_default_there_is_no_device(box):
    assert output(box, "ls /sys/class/net") == "lo\n"


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"network": "public"}, [*NAMES[:3], "11.0.0.12", "11.0.0.17", "11.0.0.33"]),
        ({"allowed_hosts": ALLOWED}, [*NAMES[:2], "private.test", "11.0.0.17", "10.9.0.10"]),
        ({"allowed_hosts": [HOST]}, [HOST]),
        ({"grader_network": "public"}, []),
    ],
    ids=["public", "allow-list", "the host by its address", "none"],
)
@pytest.mark.slow
def test_what_answers_before_and_after_a_fork(settings, expected):
    with Sandbox(**settings) as box:
        if not expected:
            # With no rules to refuse them, packets are dropped in silence.
            assert box.run(f"exec 3<>/dev/tcp/{FAR[0]}/{PORT}", timeout=3).exit_code != 0
            return
        assert reached(box) == expected
        with box.fork(1)[0] as child:
            assert reached(child) == reached(box) == expected


@pytest.mark.conformance
@pytest.mark.slow
def test_a_vm_does_not_reach_its_sibling():
    with Sandbox(network="public") as box, box.fork(1)[0] as sibling:
        output(sibling, f"python3 -m http.server {PORT} &>/dev/null &")
        assert eventually(lambda: reached(sibling, [GUEST_ADDRESS]), 300)
        # Both have this address, and each is alone on its link.
        assert reached(box, [GUEST_ADDRESS]) == []
        taps = [os.stat(machine_of(each)._link.namespace.path).st_ino for each in (box, sibling)]
        assert len({*taps, os.stat("/proc/self/ns/net").st_ino}) == 3


@pytest.mark.parametrize("settings", [{"network": "public"}, {"allowed_hosts": ["0.0.0.0/0"]}])
def test_link_local_addresses_are_refused_by_the_rules(settings):
    with Sandbox(**settings) as box:
        lines = [line.strip() for line in rules_of(box).splitlines() if "daddr" in line]
    accepted = [number for number, line in enumerate(lines) if line.endswith("accept")]
    (refusal,) = (
        n for n, line in enumerate(lines) if line.startswith("ip daddr 169.254.0.0/16 reject")
    )
    assert lines[accepted[0]] == f"ip daddr {GUEST_ADDRESS} accept" and refusal < accepted[1]


def test_a_name_cannot_open_what_the_rules_guard():
    policy = Policy(Settings.load(allowed_hosts=["localhost", "*.wild.test", "*.test"]))
    assert policy.resolve("deep.wild.test") == [IPv4Address("11.0.0.11")]
    assert policy.resolve("localhost") == policy.resolve("host.test") == []
    assert not policy._passes_guards(IPv4Address("169.254.169.254"))
    assert not any(map(policy._allows_name, ["evil\\.test", "nottest", "test"]))


@pytest.mark.slow
def test_garbage_does_not_stop_the_name_server():
    with Sandbox(allowed_hosts=["allowed.test"]) as box:
        flood = "head -c $((RANDOM % 99 + 1)) /dev/urandom >/dev/udp/169.254.100.1/53"
        output(box, f"for n in {{1..30}}; do {flood}; done")
        assert reached(box, ["allowed.test"]) == ["allowed.test"]


@pytest.mark.parametrize("mode", ["separate", "shared"])
@pytest.mark.slow
def test_a_grader_has_a_network_while_the_policy_has_none(mode, tmp_path, make):
    test = f"curl -sf allowed.test:{PORT}; echo $((!$?)) >/logs/verifier/reward.txt"
    toml = SEPARATE.replace("separate", mode) + '[environment]\nnetwork_mode = "public"'
    env = make(tasks=write_task(tmp_path / "task", toml, test), grader_network="public")
    env.reset()
    assert env.step(f"curl -sf -m 2 {FAR[0]}:{PORT}")[4]["exit_code"] > 0
    assert env.step("submit")[1] == 1.0


def test_a_task_gets_the_network_that_it_asks_for_but_never_more_than_public(tmp_path, make):
    toml = f"""
        [environment]
        network_mode = "no-network"
        [agent]
        network_mode = "allowlist"
        allowed_hosts = {[*ALLOWED, HOST, "10.9.0.0/24"]}
        [verifier]
        network_mode = "public"
    """
    test = pays_if(f"curl -sf denied.test:{PORT}")
    env = make(tasks=write_task(tmp_path / "task", toml, test), network="task")
    env.reset()
    listed = [*NAMES[:2], "11.0.0.17"]
    assert reached(env.unwrapped.sandbox, [*NAMES, HOST, *FAR[2:]]) == listed
    env.reset(options={"snapshot": env.unwrapped.snapshot()})
    assert reached(env.unwrapped.sandbox) == listed
    assert env.step("submit")[1] == 1.0


@pytest.mark.parametrize(
    ("place", "is_refused"), [("denied.test", True), ("11.0.0.12", True), ("allowed.test", False)]
)
@pytest.mark.slow
def test_a_failed_grade_says_if_the_allow_list_stopped_it(place, is_refused, tmp_path, make):
    task = write_task(tmp_path / "task", "", pays_if(f"curl -s {place}:{PORT}; false"))
    grade = play(make(tasks=task, allowed_hosts=["allowed.test"]))
    assert ("set grader_network" in grade.error) == is_refused


@pytest.mark.slow
def test_a_guest_gets_the_users_variables_and_trusts_their_ca(outside, tmp_path, make):
    pem = tmp_path / "with-key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=allowed.test"
    pem.write_bytes(subprocess.check_output(["openssl", *request.split(), "-keyout", "-"]))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with outside.run(lambda: http.server.HTTPServer((FAR[0], 443), Greeter)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        # The greeter answers any request, so it can stand for a proxy too.
        variables = {"http_proxy": f"http://{FAR[0]}:{PORT}"}
        test = pays_if("curl -sf http://packages.test/ && curl -sfI -X GET https://allowed.test/")
        task = write_task(tmp_path / "task", '[environment.env]\nhttp_proxy = "${UNSET}"', test)
        env = make(tasks=task, network="task", guest_variables=variables, ca_file=pem)
        grade = play(env, "! curl -s localhost:9", "! grep -rl PRIVATE $SSL_CERT_FILE /usr/local")
        server.shutdown()
    assert grade.reward == 1.0, grade
    for wrong, message in (task / "task.toml", "holds no PEM"), (task / "none", "cannot read"):
        with pytest.raises(InvalidArgument, match=message):
            make(ca_file=wrong)


@pytest.mark.conformance
def test_nothing_is_left_after_sigkill_or_close():
    before = host_state()
    code = """
        from agentenv_gym import Sandbox
        box = Sandbox(network="public")
        print(box._vm.lifecycle._machine._link.namespace.path)
        input()
    """
    with python(code) as trainer:
        # Linux gives a freed namespace's number to the next one, which may be another test's.
        ours = os.open(trainer.stdout.readline().strip(), os.O_RDONLY)
        namespace = os.readlink(f"/proc/self/fd/{ours}")
        started = psutil.Process(trainer.pid).children()
        assert len(started) == 2 and host_state() == before
        trainer.kill()
    assert eventually(lambda: not any(is_running(each.pid) for each in started))
    held = subprocess.run("ls -l /proc/*/fd /proc/*/task/*/ns", shell=True, capture_output=True)
    os.close(ours)
    assert held.stdout.count(namespace.encode()) == 1
    with Sandbox(network="public") as box:
        pids = vmm_pid(box), machine_of(box)._link._uplink.pid
    assert not any(map(is_running, pids)) and host_state() == before
    assert eventually(lambda: "agentenv-dns" not in [x.name for x in threading.enumerate()])


@pytest.mark.slow
def test_a_killed_uplink_is_our_fault(make):
    env = make(network="public")
    env.reset()
    uplink = machine_of(env.unwrapped.sandbox)._link._uplink
    uplink.kill()
    uplink.wait()
    assert env.step("true")[4]["env_error"]


def test_a_firewall_that_cannot_be_opened_is_our_fault(make, monkeypatch):
    def refuse(addresses):
        raise RuntimeError("the kernel refused")

    env = make(allowed_hosts=["*.example.test"])
    env.reset()
    monkeypatch.setattr(rules, "allow", refuse)
    monkeypatch.setattr(Policy, "resolve", lambda self, name: [IPv4Address("192.0.2.7")])
    _, _, _, truncated, info = env.step(
        "RES_OPTIONS='timeout:1 attempts:1' getent hosts a.example.test"
    )
    assert truncated and info["env_error"] and "the kernel refused" in info["error"]


def test_missing_privileges_and_wrong_lists_are_named(monkeypatch):
    monkeypatch.setattr(privileges, "lacking", lambda *names: [f"CAP_{x}" for x in names])
    with pytest.raises(
        SetupError, match="takes root, or the capabilities CAP_SYS_ADMIN and CAP_NET"
    ):
        Sandbox(network="public")
    for settings, message in [
        ({"allowed_hosts": ["https://a.test"]}, "is not a host name"),
        ({"network": "allowlist"}, "needs the setting allowed_hosts"),
        ({"network": "public", "allowed_hosts": ["a.test"]}, "would have no effect"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            Sandbox(**settings)
