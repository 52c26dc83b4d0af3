"""Sends SIGKILL to a job before each of its file system mutations in turn, and verifies the state and a rerun.

Run as a script by tests/system/test_interruption.py. Each job is forked, so the imports run only once.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from spatialdeconv.cli import invoke
from spatialdeconv.storage import directory_swap
from spatialdeconv.storage.atomic import stage_directory
from spatialdeconv.storage.locking import lock_output


def is_mutation(event, arguments):
    if event == "open":
        return arguments[2] & os.O_CREAT
    if event == "os.mkdir":
        return not os.path.exists(arguments[0])
    if event in ("os.rename", "os.remove", "os.rmdir"):
        return not os.path.isabs(arguments[0]) or os.path.exists(arguments[0])
    return event == "ctypes.dlopen"  # immediately precedes the exchange of directories


def kill_before_mutation(mutation_index, job):
    """Run `job` in a child process, and return whether it reached that mutation and was killed."""
    if (pid := os.fork()) == 0:
        mutation_counter = itertools.count()

        def kill_at_index(event, arguments):
            if is_mutation(event, arguments) and next(mutation_counter) == mutation_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_at_index)
        os._exit(job() or 0)
    exit_status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_status in (0, -signal.SIGKILL), exit_status
    return exit_status != 0


def read_tables(directory):
    paths = (path for path in directory.rglob("*") if path.suffix in (".tsv", ".parquet"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_stub_result(directory, extension):
    """Write a result in which only `common.tsv` has the same name for both extensions."""
    names = ["common.tsv", f"table.{extension}", f"{extension}/table.{extension}"]
    with stage_directory(directory) as staged:
        (staged / extension).mkdir()
        for name in names:
            (staged / name).write_text(extension)
        (staged / "run.json").write_text(json.dumps({"outputs": names}))


def acquire_and_release_lock(directory):
    with lock_output(directory):
        pass


def recover_with_repeated_kills(directory):
    """Let the next writer roll back an interrupted commit, killing it at each mutation until it succeeds."""
    for mutation_index in itertools.count():
        was_killed = kill_before_mutation(mutation_index, partial(acquire_and_release_lock, directory))
        if not was_killed or (directory / "run.json").exists():
            return


def run_fault_injection(mode, output, config_path):
    if mode == "run":
        command = ["run", "-c", config_path, "-o", str(output), "--until", "smooth", "-q", "--threads", "1", "--format"]
        directories, job = [output / "fit", output / "smooth"], lambda extension: invoke([*command, extension])
    else:
        directories, job = [output / "result"], partial(write_stub_result, output / "result")
    if mode == "no exchange":
        directory_swap.exchange_directories = lambda first, second: False
    assert not job("parquet")
    if mode == "user files":
        (directories[0] / "notes.txt").write_text("user data")
    snapshot = shutil.copytree(output, output.with_name("snapshot"))
    old_tables = list(map(read_tables, directories))
    assert not job("tsv")
    expected_paths, new_tables = set(output.rglob("*")), list(map(read_tables, directories))
    observed_states = set()
    for mutation_index in itertools.count():
        shutil.rmtree(output)
        shutil.copytree(snapshot, output)
        if not kill_before_mutation(mutation_index, partial(job, "tsv")):
            break
        for directory, *versions in zip(directories, old_tables, new_tables, strict=True):
            if not (directory / "run.json").exists():
                observed_states.add("incomplete")
                recover_with_repeated_kills(directory)
                assert read_tables(directory) == versions[0], mutation_index
            observed_states.add(("old", "new")[versions.index(read_tables(directory))])
            recorded_names = json.loads((directory / "run.json").read_text())["outputs"]
            assert set(recorded_names) == set(read_tables(directory)), mutation_index
        assert not job("tsv")
        assert list(map(read_tables, directories)) == new_tables, mutation_index
        assert set(output.rglob("*")) == expected_paths, (mutation_index, set(output.rglob("*")) ^ expected_paths)
    print(json.dumps({"mutation_count": mutation_index, "observed_states": sorted(observed_states)}))


if __name__ == "__main__":
    run_fault_injection(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
