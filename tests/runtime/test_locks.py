"""Locks and leases keep a second job out, also across nodes and without POSIX locks."""

import errno
import fcntl
import os
import signal
import socket
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import megalm
from megalm.files import PARTIAL
from megalm.runtime import locks, outputs
from tests.runtime.output_jobs import contents, forked


@pytest.fixture(params=["none", "local to a node"])
def weak_locks(request, monkeypatch):
    """Imitate a file system on which POSIX locks fail, or succeed without excluding anyone."""

    def lockf(*_):
        if request.param == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", lockf)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 2.0)
    monkeypatch.setattr(locks, "_RENEWAL_SECONDS", 0.1)


@contextmanager
def job_on(host, folder):
    """Yield a process that has claimed `folder`. `finish` lets it move its file in."""

    def work():
        socket.gethostname = lambda: host
        try:
            with outputs.claim_folder(folder, "--to") as output:
                (output.new / "result").write_text(host)
                job_end.send("claimed")
                job_end.recv()
                output.move_in(["result"])
        except megalm.UserError as error:
            job_end.send(str(error))
        else:
            job_end.send("done")

    def finish():
        test_end.send("go on")
        return test_end.recv()

    test_end, job_end = forked.Pipe()
    process = forked.Process(target=work)
    process.start()
    try:
        assert test_end.recv() == "claimed"
        yield SimpleNamespace(pid=process.pid, finish=finish)
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("is_suspended_here", [False, True])
def test_a_second_job_is_refused_without_shared_locks(tmp_path, weak_locks, is_suspended_here):
    host = socket.gethostname() if is_suspended_here else "node2"
    with job_on(host, tmp_path) as job:
        if is_suspended_here:
            os.kill(job.pid, signal.SIGSTOP)
        with (
            pytest.raises(megalm.UserError, match=f"Another job .* on {host}"),
            outputs.claim_folder(tmp_path, "--to"),
        ):
            pass
        os.kill(job.pid, signal.SIGCONT)
        assert job.finish() == "done"
    assert contents(tmp_path) == {"result": host.encode()}


def test_a_silent_job_on_another_node_is_taken_over_and_then_fails(tmp_path, weak_locks):
    with job_on("node2", tmp_path) as job:
        os.kill(job.pid, signal.SIGSTOP)
        with outputs.claim_folder(tmp_path, "--to") as output:
            os.kill(job.pid, signal.SIGCONT)
            assert "another has taken over" in job.finish()
            (output.new / "result").write_text("second")
            output.move_in(["result"])
    assert contents(tmp_path) == {"result": b"second"}


def test_a_job_that_died_long_ago_on_another_node_costs_no_wait(tmp_path, monkeypatch):
    with job_on("node2", tmp_path):
        pass
    os.utime(tmp_path / PARTIAL / "lease", (0, time.time() - 60))
    monkeypatch.setattr(locks, "time", SimpleNamespace(sleep=pytest.fail))
    with outputs.claim_folder(tmp_path, "--to"):
        pass
    assert not contents(tmp_path)


def test_a_killed_job_that_nobody_has_reaped_costs_no_wait(tmp_path, monkeypatch):
    with job_on(socket.gethostname(), tmp_path) as job:
        os.kill(job.pid, signal.SIGKILL)
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(locks, "time", SimpleNamespace(sleep=pytest.fail))
        with outputs.claim_folder(tmp_path, "--to"):
            pass
    assert not contents(tmp_path)


def count_in_turns(folder):
    """Add 10 to the number in a file, one at a time and each under the lock."""
    for _ in range(10):
        with outputs.claim_name(folder / "count", "--to", wait=True):
            count = int((folder / "count").read_text())
            time.sleep(0.002)
            (folder / "count").write_text(str(count + 1))


def assert_turns_are_taken(folder):
    (folder / "count").write_text("0")
    workers = [forked.Process(target=count_in_turns, args=(folder,)) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert contents(folder) == {"count": b"40"}


def test_a_work_folder_that_is_removed_while_it_is_made_is_made_again(tmp_path, monkeypatch):
    mkdir = os.mkdir

    def find_folder_that_then_goes(*_):
        monkeypatch.setattr(os, "mkdir", mkdir)
        raise FileExistsError(errno.EEXIST, "File exists")

    monkeypatch.setattr(os, "mkdir", find_folder_that_then_goes)
    with outputs.claim_name(tmp_path / "count", "--to", wait=True) as claim:
        assert claim.new.is_dir()


def test_jobs_that_wait_take_turns(tmp_path):
    assert_turns_are_taken(tmp_path)


def test_jobs_that_wait_take_turns_without_shared_locks(tmp_path, weak_locks):
    assert_turns_are_taken(tmp_path)
