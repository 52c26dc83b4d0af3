"""The `cluster` section: where the tasks of a cohort or a sweep run, if not in this process."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, PlainSerializer, model_validator

from spatialdeconv.config.base import ConfigSection, FilePath, OneOrMore, Positive, define_setting


def _validate_directive_value[T](value: T) -> T:
    """Reject the characters that cannot be quoted in a job script's header."""
    if match := re.search(r'[\x00-\x1f\\"]', str(value)):
        raise ValueError(f"{str(value)!r} contains {match[0]!r}, which cannot be quoted in a job script. Remove it")
    return value


DirectiveText = Annotated[str, AfterValidator(_validate_directive_value)]
DirectivePath = Annotated[FilePath, AfterValidator(_validate_directive_value)]
# Copied to the job script verbatim. It may contain credentials, so JSON dumps (run.json, cache keys) omit it.
ScriptLine = Annotated[str, PlainSerializer(lambda line: "<redacted>", return_type=str, when_used="json")]


class TlsSettings(ConfigSection):
    """PEM files used by the client, the scheduler and the workers."""

    ca_file: FilePath = define_setting(..., "Certificate of the certificate authority.")
    cert: FilePath = define_setting(..., "Certificate to present to peers.")
    key: FilePath = define_setting(..., "Private key of `cert`.")


class JobQueueSettings(ConfigSection):
    """Batch jobs submitted through dask-jobqueue. Each has one worker, which runs one task at a time."""

    system: Literal["slurm", "pbs", "lsf", "sge"] = define_setting(..., "Batch system.")
    jobs: int = define_setting(4, "Maximum number of concurrent jobs; at most one per task.", ge=1, le=10_000)
    cores: int = define_setting(4, "CPU cores per job.", ge=1, le=1024)
    memory: str = define_setting("16GB", "Memory per job.", pattern=r"(?i)^\d+(\.\d+)? ?[KMGT]i?B$")
    walltime: DirectiveText | None = define_setting(None, "Time limit, in the system's syntax. Default: four hours.")
    queue: DirectiveText | None = define_setting(None, "Queue or partition.")
    account: DirectiveText | None = define_setting(None, "Account or project to charge.")
    resource_spec: DirectiveText | None = define_setting(None, "The `-l` request of PBS or SGE.")
    directives: OneOrMore[ScriptLine] = define_setting((), "Additional header lines, such as `--qos=low`.")
    prologue: OneOrMore[ScriptLine] = define_setting((), "Bash commands to run first, such as `module load`.")
    interface: str | None = define_setting(None, "Network interface of the scheduler and the workers.")
    host: str | None = define_setting(None, "Address of the scheduler. Default: a non-loopback local address.")
    log_folder: DirectivePath | None = define_setting(None, "Directory of the job logs. Default: the system's.")
    key_folder: FilePath | None = define_setting(None, "Shared directory for temporary files. Default: `.`.")
    encrypt: bool = define_setting(True, "Require TLS, with a temporary certificate unless `cluster.tls` is set.")

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.interface and self.host:
            raise ValueError("`interface` and `host` are mutually exclusive. Remove one")
        if self.resource_spec and self.system not in ("pbs", "sge"):
            raise ValueError(f"`resource_spec` applies to pbs and sge, not {self.system}. Use `directives`")
        return self


class ClusterSettings(ConfigSection):
    """Connection to a running Dask cluster, or the batch jobs of a temporary one."""

    scheduler: str | None = define_setting(None, "Address of a running Dask scheduler; overrides `jobqueue`.")
    jobqueue: JobQueueSettings | None = define_setting(None, "Batch jobs to submit as workers.")
    tls: TlsSettings | None = define_setting(None, "Certificates of the cluster.")
    wait_minutes: Positive = define_setting(240, "Timeout while no worker is connected, in minutes.")

    def is_remote(self) -> bool:
        """Return whether tasks run on Dask workers."""
        return self.scheduler is not None or self.jobqueue is not None
