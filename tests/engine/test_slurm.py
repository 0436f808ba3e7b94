"""The recipe of docs/clusters.md, on a one-node Slurm that the test starts for itself."""

import os
import socket
from contextlib import ExitStack, suppress

import pytest
import xarray as xr
from distributed import Client
from remote import Midway, command, daemon, from_a_deleted_file, needs_root_and, python_path
from test_faults import PATIENCE, U, until

import ftorch_dask as fd

PROGRAMS = "slurmctld slurmd sbatch scancel sinfo squeue munged mungekey".split()
pytestmark = [pytest.mark.slurm, needs_root_and(*PROGRAMS)]

CONFIGURATION = """\
ClusterName=private
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
KillWait=2
SlurmdParameters=config_overrides
NodeName=node NodeHostname={host} NodeAddr={address} CPUs=2 RealMemory=16000
PartitionName=cpu Nodes=node State=UP
"""


def free_ports(address, count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((address, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def configuration(folder):
    host, address = socket.gethostname(), ""
    with suppress(socket.gaierror):
        address = socket.gethostbyname(host)
    if not address.startswith("127."):
        pytest.skip(f"Slurm would listen on the address of {host}, which is not a loopback one")
    place = {"host": host.partition(".")[0], "address": address, "ports": free_ports(address, 2)}
    return CONFIGURATION.format(folder=folder, **place)


def jobs(states="pending,running,completing"):
    return set(command("squeue", "--noheader", "--format=%i", f"--states={states}").split())


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """Starts the daemons, points Slurm's commands at them, and gives the configuration's path."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "spool").mkdir()
    (conf := folder / "slurm.conf").write_text(configuration(folder))
    # A site's variables can name another cluster, an account or a partition.
    for name in list(os.environ):
        if name.startswith(("SLURM", "SBATCH_", "SCANCEL_", "SINFO_", "SQUEUE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(conf))

    def started(condition, *processes):
        until(lambda: any(each.poll() is not None for each in processes) or condition())
        assert [each.args for each in processes if each.poll() is not None] == []

    command("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    files.append(f"--socket={folder}/munge.socket")
    with ExitStack() as stack:
        # Without --force it refuses a socket that other users cannot reach.
        munged = stack.enter_context(daemon(folder, "munged", "--foreground", "--force", *files))
        started((folder / "munge.socket").exists, munged)
        controller = stack.enter_context(daemon(folder, "slurmctld", "-D", "-f", conf))
        node = stack.enter_context(daemon(folder, "slurmd", "-D", "-f", conf, "-N", "node"))
        started(lambda: command("sinfo", "-h", "--format=%T").strip() == "idle", controller, node)
        yield conf
        # Jobs are not slurmd's descendants, and would outlive it.
        command("scancel", "--partition=cpu")
        until(lambda: not jobs())


@pytest.fixture
def queue(slurm, tmp_path, monkeypatch):
    jobqueue = pytest.importorskip("dask_jobqueue")

    class Job(jobqueue.slurm.SLURMJob):
        # Dask may cancel jobs as late as at exit, when SLURM_CONF is the site's again.
        submit_command = f"env 'SLURM_CONF={slurm}' sbatch"
        cancel_command = f"env 'SLURM_CONF={slurm}' scancel"

    monkeypatch.chdir(tmp_path)
    with jobqueue.SLURMCluster(
        queue="cpu",
        cores=1,
        processes=1,
        memory="4GB",
        walltime="00:10:00",
        job_script_prologue=[f"export 'PYTHONPATH={python_path()}'"],
        job_cls=Job,
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
    ) as cluster:
        yield cluster


def test_one_of_two_jobs_is_cancelled_midway(queue, tmp_path):
    param, gate = from_a_deleted_file(tmp_path), Midway(tmp_path)
    queue.scale(jobs=2)
    with Client(queue) as client:
        client.wait_for_workers(2, PATIENCE)
        job_of = client.run(os.getenv, "SLURM_JOB_ID")
        assert set(job_of.values()) == jobs("running")
        running = client.compute(param(gate.data()))
        gate.holding(2)
        before = fd.worker_table().samples
        lost, kept = before.index
        assert before.min() > 0

        command("scancel", job_of[lost])
        until(lambda: jobs() == {job_of[kept]} and list(client.nthreads()) == [kept])
        assert jobs("cancelled") == {job_of[lost]}
        assert not running.done()
        gate.open()
        result = running.result(PATIENCE)
        # The cancelled job's results went with it, and were computed again.
        assert before[lost] + fd.worker_table().samples[kept] > U.size // U.sizes["lev"]
    xr.testing.assert_identical(result, param(U))
