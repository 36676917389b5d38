"""`tasks import swe`: turning a file of rows into task folders, and trying their patches."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from agentenv_gym.errors import HostError, InvalidArgument, InvalidTask
from agentenv_gym.host.threads import as_they_finish
from agentenv_gym.images.image import InvalidImage
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import authoring, load_tasks
from agentenv_gym.tasks.swe import expectation, folders, harness, rows
from agentenv_gym.tasks.swe.rows import BadRow, Row
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates

_PATCH_SECONDS = 600.0


class Outcome(NamedTuple):
    """What became of one row. One that is "unverified" has been imported too."""

    id: str
    state: Literal["imported", "unverified", "refused"]
    reason: str = ""


def import_rows(
    source: Path, target: Path, settings: Settings, *, verifies: bool, jobs: int
) -> Iterator[Outcome]:
    """Write a task for each sound row. `target` appears once the last outcome has been taken."""
    expectation.require_extra()
    with authoring.creating(target) as suite:
        to_verify, count = [], 0
        for name, row in rows.read(source):
            count += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                if (suite / row.instance_id).exists():
                    raise BadRow("an earlier row has the same id")
                folders.write(row, suite / row.instance_id)
            except ValueError as error:
                yield Outcome(name, "refused", str(error))
                continue
            if verifies:
                to_verify.append(row)
            else:
                yield Outcome(name, "imported")
        if not count:
            raise InvalidArgument(f"{source} has no rows")
        for _, outcome in as_they_finish(partial(_verify, suite, settings), to_verify, jobs):
            if outcome.state == "refused":
                shutil.rmtree(suite / outcome.id)
            yield outcome


def _verify(suite: Path, settings: Settings, row: Row) -> Outcome:
    """Build a task's template, and apply its patches there as its solution and its grader will."""
    name, patches = row.instance_id, {"patch": folders.fixing(row)}
    if row.test_patch:
        patches["test_patch"] = harness.piping(row.test_patch, "git apply -")
    try:
        with Templates(settings).start(spec_of(load_tasks(suite / name)[0])) as vm:
            for field, script in patches.items():
                if (result := vm.shell(script, _PATCH_SECONDS)).exit_code:
                    return Outcome(
                        name, "refused", f"{field} does not apply: {result.output[:500]}"
                    )
    except InvalidTask as error:
        is_unavailable = isinstance(error.__cause__, InvalidImage)
        reason = str(error).replace(f"{suite}/{name}/", "")
        return Outcome(name, "unverified" if is_unavailable else "refused", reason)
    except HostError as error:
        return Outcome(name, "unverified", str(error))
    return Outcome(name, "imported")
