"""The stand-in's guest agent. Pickling it is the stand-in's snapshot."""

import errno
import os
import posixpath
import stat
import time
from dataclasses import astuple

from agentenv_gym.guest import framing, parts
from agentenv_gym.guest import protocol as wire
from agentenv_gym.guest.output import Capture
from tests.stand_in.shell import Shell, TimeIsUp

FILE = stat.S_IFREG | 0o644


class Guest:
    """It has regular files only, and a folder exists as far as there are files in it."""

    def __init__(self):
        self.files, self.workdir, self.jobs = {}, "/", []
        self.shell = Shell(self)

    def absolute(self, path):
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def answer(self, request, sleep):
        match request:
            case wire.RunInShell():
                return self._run(self.shell, request, sleep)
            case wire.Run(script, timeout=timeout, output_limit=limit):
                ended = self._run(Shell(self), wire.RunInShell(script, timeout, limit), sleep)
                ends, ending = astuple(ended)[:3], (ended.exit_code, ended.timed_out)
                return wire.Finished(*ends, b"", b"", 0, *ending)
            case wire.Ping():
                return wire.Pong(has_commands=False)
            case wire.Launch():
                return Capture(0).take(None)
            case wire.Configure(workdir):
                self.workdir, self.shell = workdir or self.workdir, Shell(self)
            case wire.Rest(longest_sleep):
                return wire.Activity(any(0 < x - time.time() <= longest_sleep for x in self.jobs))
            case wire.Count():
                return wire.Counters()
            case wire.ReadFile(path, offset, count):
                if (data := self.files.get(self.absolute(path))) is None:
                    return wire.Failure(errno.ENOENT, os.strerror(errno.ENOENT))
                return wire.Chunk(data[offset : offset + count], len(data))
            case wire.WriteFile(path, offset, data):
                self._write(path, offset, data)
            case wire.Unpack(top, batch):
                for part in filter(lambda x: stat.S_ISREG(x.mode), parts.decode(batch)):
                    self._write(posixpath.join(top, part.path), part.offset, part.data)
            case wire.Pack(top):
                tree = [parts.Part(name, FILE, x, len(x)) for name, x in self._under(top).items()]
                return wire.Batch(*next(parts.batches(tree)))
            case wire.ListTree(top):
                rows = (f"{FILE} {len(x)} {name}\0" for name, x in self._under(top).items())
                return wire.Listing("".join(rows).encode())
            case wire.Remove(paths) | wire.Seclude(paths):
                for top in paths.split(":"):
                    for name in self._under(top):
                        del self.files[self.absolute(posixpath.join(top, name))]
            case wire.Wake() | wire.Mount() | wire.Limit() | wire.MakeFolder() | wire.SetAside():
                pass
            case wire.InService(_, frame):
                # It has no container to be warmed up in, and only lets a template pretend to one.
                if not isinstance(framing.decode(frame), wire.Mount | wire.Configure):
                    return wire.Failure(errno.ESRCH, "there is no such service")
            case wire.SaveBaseline():
                pass
            case wire.Hold() | wire.Cancel():
                # It answers in turn, so by now no other call is open.
                pass
            case _:
                raise NotImplementedError(request)
        return wire.Done()

    def _run(self, shell, request, sleep):
        deadline, capture = time.monotonic() + request.timeout, Capture(request.output_limit)

        def sleep_within_limit(seconds):
            left = deadline - time.monotonic()
            sleep(max(0, min(seconds, left)))
            if seconds > left:
                raise TimeIsUp

        try:
            shell.run(request.script.decode(errors="replace"), sleep_within_limit)
            status = shell.status
        except TimeIsUp:
            status = None
        capture.add(shell.output)
        return capture.take(status)

    def _write(self, path, offset, data):
        path = self.absolute(path)
        self.files[path] = self.files.get(path, b"")[:offset] + data

    def _under(self, top):
        top = self.absolute(top)
        found = (path for path in sorted(self.files) if f"{path}/".startswith(f"{top}/"))
        return {path[len(top) + 1 :]: self.files[path] for path in found}
