"""`agentenv-gym tasks check`: many tasks at a time, with progress and a report to resume from."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from agentenv_gym.errors import InvalidArgument, InvalidTask
from agentenv_gym.host.text import printable
from agentenv_gym.host.threads import as_they_finish
from agentenv_gym.settings import Settings
from agentenv_gym.tasks import report, screening
from agentenv_gym.tasks.checking import trials
from agentenv_gym.tasks.format.spec import TaskSpec
from agentenv_gym.tasks.report import Audit, Row
from agentenv_gym.tasks.suites import Suite
from agentenv_gym.tasks.task import spec_of
from agentenv_gym.tasks.templates import Templates

# These may be due to the host, a registry or a mirror, and cost little to find again.
_CHECKED_AGAIN = ("error", "broken", "refused")


def check_suite(
    suite: Suite,
    settings: Settings,
    path: Path | None,
    repeats: int,
    jobs: int,
    as_json: bool,
    audits: bool,
) -> bool:
    """Check the tasks that the report at `path` lacks. Tell whether all of the suite is ok."""
    if path and path.suffix.lower() != ".json":
        raise InvalidArgument(f"the report's name must end with .json, unlike {path}")
    tasks = [spec_of(task) for task in suite.tasks.values()]
    screening.warn(tasks, settings)
    # Rows of tasks that were not asked for stay in the report.
    rows = {row.id: row for row in report.read(path)} if path and path.exists() else {}
    digest = trials.settings_digest(settings, repeats)
    pending = [x for x in tasks if not _is_current(rows.get(x.id), x, digest, audits)]
    if known := len(suite.tasks) - len(pending):
        print(f"{known} of {len(suite.sources)} tasks are in {path} already.", file=sys.stderr)
    for task in pending:
        rows.pop(task.id, None)
    for name, source in suite.sources.items():
        if name in suite.refusals:
            rows[name] = Row(
                id=name, verdict="refused", failures=[suite.refusals[name]], source=source
            )
        if name in rows:
            rows[name] = rows[name].model_copy(update={"source": source})
            _show(rows[name], as_json)
    if path:
        report.write(path, rows.values())
    templates = Templates(settings)
    check = partial(trials.check, templates=templates, repeats=repeats, audits=audits)
    finished = as_they_finish(check, pending, jobs)
    for count, (_, row) in enumerate(finished, 1):
        rows[row.id] = row
        if path:
            report.write(path, rows.values())
        _show(row, as_json)
        print(f"Checked {count} of {len(pending)}.", file=sys.stderr)
    asked = [rows[name] for name in suite.sources]
    print(report.text(asked) if as_json else _summary(asked))
    return all(row.verdict == "ok" for row in asked)


def _is_current(row: Row | None, task: TaskSpec, settings_digest: str, audits: bool) -> bool:
    if row and audits and row.verdict in report.USABLE and not row.audit:
        return False
    if row and row.verdict not in _CHECKED_AGAIN and row.settings_digest == settings_digest:
        # The check itself will report a task that cannot be read.
        with suppress(InvalidTask):
            return row.task_digest == task.digest()
    return False


def _show(row: Row, as_json: bool) -> None:
    if as_json:
        return
    title = f"ok   {row.id}" if row.verdict == "ok" else f"FAIL {row.id} ({row.verdict})"
    notes = [*row.failures, *_findings(row.audit)] if row.audit else row.failures
    details = (f"     {note}".replace("\n", "\n       ") for note in notes)
    print(printable("\n".join([title, *details])), flush=True)


def _findings(audit: Audit) -> Iterator[str]:
    if audit.plain or audit.guarded:
        yield f"pays under plain grading: {', '.join(audit.plain) or 'no cheat'}"
        paying = ["it cannot be guarded"] if audit.guarded is None else audit.guarded
        yield f"pays under guarded grading: {', '.join(paying) or 'no cheat'}"
    yield from (f"readable: {leak}" for leak in audit.leaks)


def _summary(rows: list[Row]) -> str:
    failed = sum(row.verdict != "ok" for row in rows)
    lines = [f"{len(rows) - failed} ok, {failed} failed"]
    audits = [row.audit for row in rows if row.audit]
    if any(x.plain or x.guarded or x.leaks for x in audits):
        plain = sum(bool(x.plain) for x in audits)
        guarded = sum(bool(x.plain if x.guarded is None else x.guarded) for x in audits)
        lines.insert(
            0,
            f"Of {len(audits)} audited tasks, a stock cheat pays in {plain} under plain grading "
            f"and in {guarded} under guarded. {sum(bool(x.leaks) for x in audits)} may show the "
            "policy their answer.",
        )
    return "\n".join(lines)
