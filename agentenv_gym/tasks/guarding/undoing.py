"""Carrying out a plan in the grader's fork."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress

from agentenv_gym.errors import SandboxOSError
from agentenv_gym.guest.constants import ADDED
from agentenv_gym.sandbox.managed_vm import ManagedVm
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.sandbox.vm.client.inspection import Change
from agentenv_gym.tasks.guarding import means as kinds
from agentenv_gym.tasks.guarding import places
from agentenv_gym.tasks.guarding.evidence import Means
from agentenv_gym.tasks.guarding.means import Rules
from agentenv_gym.tasks.guarding.plan import Plan

# It rebuilds the loader's cache from the libraries alone, and prints `\tSONAME -> FILE` for each.
_LDCONFIG = "exec /sbin/ldconfig --ignore-aux-cache --verbose"
_LDCONFIG_SECONDS, _LDCONFIG_OUTPUT_BYTES = 300.0, 16 << 20
_LIBRARY_LINE = re.compile(r"^\t(\S+) -> (.*?)(?: \((?:changed|SKIPPED)\))?$", re.MULTILINE)


def undo(plan: Plan, rules: Rules, guest: GuestClient, template: Callable[[], ManagedVm]) -> None:
    """Revert the plan's changes. `template` starts a VM that has the task's files as they were."""
    # The grader already has folders of its own in place of these two.
    private = kinds.GRADERS_LOGS, kinds.GRADERS_TESTS
    changes = [x for means, each in plan.undone.items() if means not in private for x in each]
    removed = {x.path for x in changes if x.kind == ADDED}
    if lacking := guest.inspector.revert(
        x for x in changes if removed.isdisjoint(places.parents(x.path))
    ):
        with template() as vm, vm.using() as machine:
            for path in lacking:
                guest.write_tree(path, machine.guest.read_tree(path))
    for path in plan.rewrites.keys() & {x.path for x in changes}:
        guest.write_file(path, plan.rewrites[path])
    _register_libraries(plan, rules, guest, {x.path for x in changes})


def _register_libraries(plan: Plan, rules: Rules, guest: GuestClient, undone: set[str]) -> None:
    """Let the loader find the policy's own libraries, but none in place of one of the grader's.

    The loader goes by the name inside a library, which may be any other than that of its file.
    """
    added = [x for x in plan.changes if x.path not in undone and _is_new_library(x, rules)]
    if not added:
        return
    posing = {
        name: Means(kinds.LIBRARY, library)
        for soname, file in _LIBRARY_LINE.findall(_run_ldconfig(guest))
        if (library := places.library_name(soname)) in rules.libraries
        for name in (file, soname)
    }
    impostors = []
    for change in added:
        means = posing.get(posixpath.basename(change.path))
        if means and not rules.is_work(means):
            plan.undone[means].append(change)
            impostors.append(change)
    if impostors:
        # ldconfig has just made a link to each, under the name that it claims.
        links = [x for x in guest.inspector.changes() if x.kind == ADDED and x.target]
        files = {posixpath.split(x.path) for x in impostors}
        links = [x for x in links if (posixpath.dirname(x.path), x.target) in files]
        guest.inspector.revert([*impostors, *links])
        _run_ldconfig(guest)


def _is_new_library(change: Change, rules: Rules) -> bool:
    path = change.path
    is_library = places.library_name(path).startswith(("lib", "ld")) and rules.is_system(path)
    is_elsewhere = places.python_folder(path) or places.store_of(path)
    # One that is at the path of a library which the grader installs has been checked already.
    return change.kind == ADDED and is_library and not (is_elsewhere or path in rules.evidence.made)


def _run_ldconfig(guest: GuestClient) -> str:
    # An image without glibc has no such program, and no cache.
    with suppress(SandboxOSError):
        script = _LDCONFIG.encode()
        return guest.run_process(script, _LDCONFIG_SECONDS, _LDCONFIG_OUTPUT_BYTES, user="0").output
    return ""
