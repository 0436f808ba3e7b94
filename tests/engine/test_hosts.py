"""Workers on two hosts, which are network namespaces, and a link that is cut and restored.

The scheduler and the client are in a third namespace, with the bridge that joins the hosts. None of
the three has a route to any other network, so their addresses can clash with nothing.
"""

import ctypes
import os
import socket
import sys
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from distributed.comm import get_address_host_port
from remote import Midway, command, daemon, from_a_deleted_file, needs_root_and, python_path
from test_faults import PATIENCE, U, until

import ftorch_dask as fd

pytestmark = [pytest.mark.hosts, needs_root_and("ip", "unshare", "hostname")]

ADDRESSES = {"head": "10.0.0.1", "near": "10.0.0.2", "far": "10.0.0.3"}


def enter(namespace):
    """Move this thread to a network namespace, given as an open file."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


class Network:
    """Whatever it makes or starts is removed when `stack` closes."""

    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.names = {host: f"ftorch-{uuid.uuid4().hex[:8]}-{host}" for host in ADDRESSES}
        for host, name in self.names.items():
            try:
                command("ip", "netns", "add", name)
            except AssertionError as error:  # as for root in most containers
                pytest.skip(f"cannot make a network namespace: {error}")
            stack.callback(command, "ip", "netns", "delete", name)
            self.ip(host, "link set lo up")
        self.ip("head", "link add eth0 type bridge")
        for host in ("near", "far"):
            self.ip("head", f"link add {host} type veth peer name eth0 netns {self.names[host]}")
            self.ip("head", f"link set {host} master eth0 up")
        for host, address in ADDRESSES.items():
            self.ip(host, f"address add {address}/24 dev eth0")
            self.ip(host, "link set eth0 up")

    def ip(self, host, arguments):
        command("ip", "-netns", self.names[host], *arguments.split())

    def cut(self, host):
        self.ip("head", f"link set {host} down")

    def restore(self, host):
        self.ip("head", f"link set {host} up")

    @contextmanager
    def on(self, host):
        """Threads that start in this block stay on the host, with the sockets that they open."""
        with (
            Path("/proc/thread-self/ns/net").open() as home,
            Path("/var/run/netns", self.names[host]).open() as there,
        ):
            enter(there)
            try:
                yield
            finally:
                enter(home)

    def connect(self, tcp_timeout):
        """Start a scheduler, and a worker on each host, and give a client."""
        self.stack.enter_context(dask.config.set({"distributed.comm.timeouts.tcp": tcp_timeout}))
        self.environment = [
            f"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP={tcp_timeout}",
            f"PYTHONPATH={python_path()}",
        ]
        with self.on("head"):
            cluster = LocalCluster(n_workers=0, host=ADDRESSES["head"], dashboard_address=None)
            self.scheduler = self.stack.enter_context(cluster).scheduler_address
            client = self.stack.enter_context(Client(cluster))
        self.workers = {host: self.start_worker(host) for host in ("near", "far")}
        client.wait_for_workers(2, PATIENCE)
        return client

    def start_worker(self, host):
        (folder := self.folder / host).mkdir(exist_ok=True)
        arguments = ["ip", "netns", "exec", self.names[host]]
        arguments += ["unshare", "--uts", "sh", "-c", f'hostname {host} && exec "$@"', "sh"]
        arguments += ["env", *self.environment, sys.executable, "-m", "dask", "worker"]
        arguments += [self.scheduler, "--host", ADDRESSES[host], "--nthreads", 1, "--no-dashboard"]
        return self.stack.enter_context(daemon(folder, *arguments, "--local-directory", folder))


@pytest.fixture
def network(tmp_path):
    with ExitStack() as stack:
        yield Network(stack, tmp_path)


def by_host(column):
    return fd.worker_table().reset_index().set_index("host")[column]


def midway(network, param, gate, tcp_timeout):
    """A client and its run, in which both hosts have finished chunks and are holding others."""
    client = network.connect(tcp_timeout)
    running = client.compute(param(gate.data()))
    gate.holding(2)
    assert (by_host("samples") > 0).to_dict() == {"near": True, "far": True}
    return client, running


def test_a_short_cut_keeps_the_worker(network, tmp_path):
    param, gate = from_a_deleted_file(tmp_path), Midway(tmp_path)
    client, running = midway(network, param, gate, tcp_timeout=PATIENCE)
    workers, before, pids = by_host("worker"), by_host("samples"), client.run(os.getpid)

    network.cut("far")
    gate.release(pids[workers.far])
    with network.on("head"), pytest.raises(OSError, match="timed out|No route to host"):
        socket.create_connection(get_address_host_port(workers.far), timeout=2)
    network.restore("far")
    gate.open()

    xr.testing.assert_identical(running.result(PATIENCE), param(U))
    assert by_host("worker").equals(workers)
    assert by_host("samples").far > before.far


def test_a_long_cut_loses_the_worker_and_a_new_one_joins_afterwards(network, tmp_path):
    param, gate = from_a_deleted_file(tmp_path), Midway(tmp_path)
    client, running = midway(network, param, gate, tcp_timeout=11)  # the least that Dask allows
    workers, pids = by_host("worker"), client.run(os.getpid)

    network.cut("far")
    gate.release(pids[workers.far])
    until(lambda: list(client.nthreads()) == [workers.near])
    network.restore("far")
    # Dask's workers do not reconnect.
    until(lambda: network.workers["far"].poll() is not None)
    network.start_worker("far")
    gate.holding(3)
    assert by_host("worker").far != workers.far
    assert by_host("samples").far > 0
    gate.open()

    xr.testing.assert_identical(running.result(PATIENCE), param(U))
