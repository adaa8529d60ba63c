"""The script that `ibstack run` was given, which `--like` and `--retries` start again."""

from dataclasses import dataclass

from ibstack.core.records import read_record
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.spec import Spec
from ibstack.core.submission import Submission
from ibstack.host.container.clients import script_command
from ibstack.host.runs.preparation import prepare


@dataclass(frozen=True)
class Script:
    """script.json. Its paths start from the run's working folder."""

    path: str
    arguments: tuple[str, ...] = ()
    clients: int = 1
    detach: bool = False
    retries: int = 0
    retry: int = 0
    """Which of them this run is. 0 for the first attempt."""
    retry_job: tuple[str, ...] = ()
    """The sbatch command of the job that follows a detached run's scheduler."""

    @property
    def command(self) -> list[str]:
        return script_command(self.path, self.arguments)

    def submission(self, spec: Spec) -> Submission:
        return prepare(spec, client=self.command, clients=self.clients if self.detach else 0)


def script_of(run: RunDirectory) -> Script | None:
    return read_record(run.script_file, Script)
