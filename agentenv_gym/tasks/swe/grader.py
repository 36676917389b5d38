"""Grading an imported task: the patch goes to a fresh VM, and the log is read on the host."""

from contextlib import suppress

from pydantic import ValidationError

from agentenv_gym.errors import InvalidTask, LimitExceeded
from agentenv_gym.guest.constants import ADDED, DELETED
from agentenv_gym.guest.parts import Part
from agentenv_gym.sandbox.vm.client import GuestClient
from agentenv_gym.tasks import runners
from agentenv_gym.tasks.config import LOGS, Artifact
from agentenv_gym.tasks.format.folders import Folder
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.grade import Grade, from_rewards
from agentenv_gym.tasks.grading import logs
from agentenv_gym.tasks.grading.grader import Grader
from agentenv_gym.tasks.swe import expectation, parsers
from agentenv_gym.tasks.swe.expectation import END, REPOSITORY, START, Expectation
from agentenv_gym.tasks.swe.patch import PatchFilter
from agentenv_gym.tasks.templates import Templates

_MAX_LOG_BYTES = 128 << 20


def is_imported(task: TaskSpec) -> bool:
    return task.config.verifier.is_separate and task.tests.find(expectation.FILE) is not None


class SweGrader(Grader):
    """A separate grader whose artifacts are the policy's patch, and whose reward is "resolved"."""

    def __init__(self, task: TaskSpec, templates: Templates) -> None:
        expectation.require_extra()
        super().__init__(task, templates)
        # A malformed file is refused before an episode is played.
        self._expected()

    def _artifacts(self, guest: GuestClient) -> list[Artifact]:
        keeps = PatchFilter(self._expected()).keeps
        patch = list(filter(keeps, guest.inspector.changes(REPOSITORY)))
        most_entries, most_mib = (
            self._settings.max_artifact_entries,
            self._settings.max_artifact_mib,
        )
        size = sum(change.size for change in patch if change.kind != DELETED)
        if len(patch) > most_entries or size > most_mib << 20:
            raise LimitExceeded(
                f"the patch has {len(patch)} files of {size} bytes, past max_artifact_entries="
                f"{most_entries} or max_artifact_mib={most_mib}"
            )
        # A process may yet turn a file into a folder, whose contents have not been filtered.
        return [Artifact.model_construct(source=change.path, exclude=["*"]) for change in patch]

    def _after_delivery(self, guest: GuestClient) -> None:
        """Take the patch's edits to the test run out of files such as pyproject.toml."""
        fixed = {f"{REPOSITORY}/{path}" for path in self._expected().fixed_files}
        for change in guest.inspector.changes(REPOSITORY):
            path, limit = change.path, runners.MAX_SETTINGS_BYTES
            if not runners.has_test_sections(path) or path in fixed:
                continue
            mended = None
            if change.kind != DELETED and change.is_file:
                with suppress(LimitExceeded):
                    old = b"" if change.kind == ADDED else guest.inspector.original(path, limit)
                    new = guest.read_file(path, limit)
                    mended = runners.with_original_test_sections(path, old or b"", new)
            if mended is None:
                guest.inspector.revert([change])
            else:
                guest.write_file(path, mended)

    def _is_for_the_guest(self, part: Part) -> bool:
        return part.path != expectation.FILE

    def _read_grade(self, guest: GuestClient) -> Grade:
        expected, log = self._expected(), guest.read_file(f"{LOGS}/{logs.STDOUT}", _MAX_LOG_BYTES)
        tests, is_whole, _ = log.partition(START.encode())[2].rpartition(END.encode())
        if not is_whole:
            return Grade(error="the script that runs the tests ended early")
        statuses = parsers.statuses(expected.parser, expected.instance_id, tests)
        return from_rewards(expected.rewards(statuses), self._settings.reward_key)

    def _expected(self) -> Expectation:
        """Read the file anew each time, since it can name many thousands of tests."""
        own = Folder(tuple(filter(None, [self.task.tests.find(expectation.FILE)])))
        folder = self.task.folder / "tests"
        try:
            text = b"".join(part.data for part in own.parts(folder, self.templates.cache))
            return Expectation.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            is_newer = problem["loc"] == ("format",)
            reason = "upgrade agentenv-gym" if is_newer else f"{problem['loc']} {problem['msg']}"
            raise InvalidTask(f"cannot read {folder / expectation.FILE}: {reason}") from None
