"""Moving files and folders between the host and a guest."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from agentenv_gym.errors import AgentEnvError, on_the_host
from agentenv_gym.guest import trees
from agentenv_gym.guest.parts import Part
from agentenv_gym.host import event_loop
from agentenv_gym.sandbox import arguments
from agentenv_gym.sandbox.any_vm import AnyVm
from agentenv_gym.sandbox.operations.commands import AnyPath
from agentenv_gym.sandbox.operations.folders import TreeWriter
from agentenv_gym.sandbox.vm.client import transfers

DOWNLOAD_BYTES = 16 << 30
"""The most that a download may write, unless its caller allows more."""


async def read_file(vm: AnyVm, path: AnyPath) -> bytes:
    name = arguments.path(path)
    async with vm.awake() as machine:
        return await transfers.read_file(machine, name)


async def write_file(vm: AnyVm, path: AnyPath, data: bytes | str) -> None:
    name, contents = arguments.path(path), arguments.contents(data)
    async with vm.awake() as machine:
        await transfers.write_file(machine, name, contents)


async def upload(vm: AnyVm, source: AnyPath, target: AnyPath) -> None:
    source, target = arguments.path(source), arguments.path(target)
    with _host_files():
        top = await event_loop.in_thread(lambda: trees.resolve(source))
    async with vm.awake() as machine:
        await transfers.upload(machine, _read_tree(top), target)


async def download(
    vm: AnyVm,
    source: AnyPath,
    target: AnyPath,
    exclude: Iterable[str],
    max_bytes: int,
    keep_outside_links: bool,
) -> None:
    source, patterns = arguments.path(source), arguments.patterns(exclude)
    limit = arguments.count(max_bytes, "max_bytes")
    writer = TreeWriter(Path(arguments.path(target)), limit, keep_outside_links)

    def write(part: Part) -> None:
        with _host_files():
            writer.write(part)

    try:
        async with vm.awake() as machine:
            await transfers.download(machine, source, patterns, write)
        with _host_files():
            await event_loop.in_thread(writer.finish)
    finally:
        writer.close()


def _read_tree(top: str) -> Iterator[Part]:
    """Yield a tree of the host. A folder comes again after its contents, which change its time."""
    folders: list[Part] = []
    with _host_files():
        for part in trees.pack(top, ()):
            while folders and folders[-1].path != os.path.dirname(part.path):
                yield folders.pop()
            if stat.S_ISDIR(part.mode):
                folders.append(part)
            yield part
    yield from reversed(folders)


@contextmanager
def _host_files() -> Iterator[None]:
    try:
        yield
    except AgentEnvError:
        raise
    except OSError as error:
        raise on_the_host(error) from error
