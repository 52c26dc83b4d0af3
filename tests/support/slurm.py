"""A single-node Slurm cluster in a private network namespace. Requires root and Debian's Slurm packages."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.processes import wait_until

_SLURM_CONFIG_TEMPLATE = """\
ClusterName=spatialdeconv
SlurmctldHost={hostname}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={state}/munge.socket
PluginDir={plugins}
PlugStackConfig=/dev/null
MailProg=/bin/true
StateSaveLocation={state}
SlurmdSpoolDir={state}/spool
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/slurmd.pid
# No cgroups, and resources that do not depend on the machine.
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
NodeName={hostname} NodeAddr=127.0.0.1 CPUs=4 RealMemory=32000
PartitionName=batch Nodes=ALL Default=YES
# Accepts jobs and never starts them.
PartitionName=stopped Nodes=ALL State=DOWN
"""


@contextmanager
def enter_network_namespace():
    """Move this thread, and the processes that it starts, to a new namespace whose only interface is loopback."""
    with open("/proc/thread-self/ns/net") as original_namespace:
        os.unshare(os.CLONE_NEWNET)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # Slurm calls getaddrinfo with AI_ADDRCONFIG, which needs an IPv4 address other than 127.0.0.1.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


class SlurmCluster:
    """Starts munged, slurmctld and slurmd from the packages under `prefix`. `exit_stack` stops them.

    Clients need the variables in `environment`.
    """

    def __init__(self, prefix: Path, exit_stack: ExitStack):
        self._exit_stack = exit_stack
        exit_stack.enter_context(enter_network_namespace())
        state = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        state.chmod(0o755)  # munged requires a world-accessible socket directory
        (state / "spool").mkdir()
        (plugins,) = prefix.glob("usr/lib/*/slurm-wlm")
        hostname = socket.gethostname().partition(".")[0]
        (state / "slurm.conf").write_text(
            _SLURM_CONFIG_TEMPLATE.format(hostname=hostname, state=state, plugins=plugins)
        )
        self.environment = {
            "SLURM_CONF": str(state / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "PATH": f"{prefix / 'usr/bin'}:{prefix / 'usr/sbin'}:{os.environ['PATH']}",
        }
        self.run_command("mungekey", "--create", f"--keyfile={state}/munge.key-file")
        file_options = [f"--{name}={state}/munge.{name}" for name in ("key-file", "socket", "pid-file", "seed-file")]
        self._start_daemon(["munged", "--foreground", *file_options], (state / "munge.socket").exists)
        self._start_daemon(["slurmctld-wlm", "-D"], lambda: "UP" in self.run_command("scontrol", "ping", check=False))
        self._start_daemon(
            ["slurmd-wlm", "-D", "-d", prefix / "usr/sbin/slurmstepd-wlm"],
            lambda: self.run_command("sinfo", "--noheader", "--partition=batch", "--format=%T") == "idle",
        )
        exit_stack.callback(self.cancel_all_jobs)

    def run_command(self, *command, check=True):
        """Run a client command and return its standard output."""
        environment = os.environ | self.environment
        return subprocess.run(command, env=environment, check=check, stdout=subprocess.PIPE, text=True).stdout.strip()

    def list_jobs(self, states="pending,running,completing"):
        return self.run_command("squeue", "--noheader", "--format=%i", f"--states={states}").split()

    def cancel_all_jobs(self):
        if job_ids := self.list_jobs():
            self.run_command("scancel", *job_ids, check=False)
        wait_until(lambda: not self.list_jobs())

    def _start_daemon(self, command, is_ready):
        """Start a daemon whose log goes to pytest's captured output, and wait until it is ready."""
        process = self._exit_stack.enter_context(subprocess.Popen(command, env=os.environ | self.environment))
        self._exit_stack.callback(process.terminate)
        wait_until(is_ready, process)
