"""Hosts made of Linux namespaces, on a network with no way out. The machine's own network is not touched.

A test first runs itself again in new namespaces, where it owns a bridge. Each host is a further set of namespaces, with
a cable to that bridge and its own name, processes, /tmp, /dev/shm and home folder. All end with the test's process.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.client import wait_until
from tests.support.server import ROOT, is_alive

BRIDGE_ADDRESS = "10.77.0.1"  # the test's own, where it can serve the hosts
_MARK = "TEST_IS_IN_NAMESPACES"
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
_OUTERMOST = [*_UNSHARE, "--map-root-user"]
_TRIAL = "ip link add name bridge0 type bridge && ip link add name near type veth peer name far && command -v nsenter"
# As a namespace's first process, the shell collects the orphans while it waits.
_BOOT = (
    'hostname "$1" && mount --bind "$2" /tmp && mount -t tmpfs shm /dev/shm && echo up && { sleep infinity & wait; }'
)
_INHERITED = ("PATH", "LANG", "LD_LIBRARY_PATH", "OMP_WAIT_POLICY", "PYTHONDONTWRITEBYTECODE")


def passed_in_namespaces(request):
    """Runs the calling test again in new namespaces, and returns True once it has passed. In there it returns False."""
    if os.environ.get(_MARK):
        return False
    trial = subprocess.run(["env", *_OUTERMOST, "sh", "-c", _TRIAL], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"needs namespaces, a bridge and veth: {trial.stderr.strip()}")
    if any(Path(path).resolve().is_relative_to("/tmp") for path in (ROOT, sys.prefix)):
        pytest.skip("each host has a /tmp of its own, which would hide this checkout or its environment")
    options = ["-q", "-s", "--basetemp", request.getfixturevalue("tmp_path") / "inside"]
    command = [*_OUTERMOST, sys.executable, "-m", "pytest", *options, request.node.nodeid]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | {_MARK: "1"}).returncode == 0
    return True


def _run(command):
    subprocess.run(command.split(), check=True)


class Host:
    def __init__(self, name, address, folder):
        self.name, self.address, self.folder = name, address, folder
        # No two hosts have a path in common, so one that travels between them leads nowhere.
        self.home, self.temporary = folder / f"{name}-home", folder / f"{name}-tmp"
        self.home.mkdir(parents=True)
        self.temporary.mkdir()
        self.environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self.environment |= {"HOME": self.path_of(self.home), "TMPDIR": self.path_of(self.temporary)}
        self._started = []
        boot = [*_UNSHARE, "sh", "-c", _BOOT, "-", name, folder]
        self._holder = subprocess.Popen(boot, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        with self._holder.stdout as output:
            assert output.readline() == b"up\n"
        [self._init] = psutil.Process(self._holder.pid).children()
        self._pid_namespace = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        _run(f"ip link add name to-{name} type veth peer name eth0 netns {self._init.pid}")
        _run(f"ip link set to-{name} master bridge0 up")
        self.shell(f"ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up")

    def path_of(self, path):
        """What the host calls a path in its `folder`."""
        return str("/tmp" / path.relative_to(self.folder))

    def start(self, *command, variables=None, **options):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--mount", "--uts", "--ipc", "--pid"]
        at_home = ["sh", "-c", 'cd && exec "$@"', "-"]
        environment = self.environment | (variables or {})
        self._started.append(subprocess.Popen([*enter, *at_home, *map(str, command)], env=environment, **options))
        return self._started[-1]

    def output(self, *command, status=0, variables=None):
        process = self.start(*command, variables=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = process.communicate()[0]
        assert process.returncode == status, output
        return output

    def shell(self, script):
        return self.output("sh", "-c", script)

    def processes(self, title=""):
        """Those that run on it with this in their command lines, by the ids that the test knows them by."""
        found = []
        for process in map(psutil.Process, filter(is_alive, psutil.pids())):
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                is_here = os.readlink(f"/proc/{process.pid}/ns/pid") == self._pid_namespace
                if is_here and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def shared_memory(self):
        return os.listdir(f"/proc/{self._init.pid}/root/dev/shm")

    def attempts_to_leave(self):
        """How often a process has addressed something beyond the network."""
        names, values = (line.split() for line in Path(f"/proc/{self._init.pid}/net/snmp").read_text().split("\n")[:2])
        return int(values[names.index("OutNoRoutes")])

    @property
    def has_power(self):
        return self._holder.poll() is None

    def cut_power(self):
        """The cable goes first, so that no other host hears a connection close."""
        if self.has_power:
            _run(f"ip link set to-{self.name} down")
            self._init.kill()  # and the kernel then kills the rest of its namespace
            for process in (*self._started, self._holder):  # nsenter must live to collect its child, or this would hang
                process.wait(60)
            wait_until(lambda: not self.processes(), f"the processes of {self.name} to end")


class Network(contextlib.AbstractContextManager):
    def __init__(self, scratch):
        assert os.environ.get(_MARK), "call passed_in_namespaces first"
        self.hosts, self._scratch, self._names = [], scratch, scratch / "hosts"
        self._names.write_text(f"127.0.0.1 localhost\n{BRIDGE_ADDRESS} bridge\n")
        (sources := scratch / "nsswitch.conf").write_text("hosts: files\n")  # so that nothing asks a name server
        subprocess.run(["mount", "--bind", self._names, "/etc/hosts"], check=True)
        subprocess.run(["mount", "--bind", sources, "/etc/nsswitch.conf"], check=True)
        _run("ip link set lo up")
        _run("ip link add name bridge0 address 02:00:00:00:00:01 type bridge")  # or it would change with the cables
        _run(f"ip address add {BRIDGE_ADDRESS}/24 dev bridge0")
        _run("ip link set bridge0 up")

    def add_host(self, name):
        address = f"10.77.0.{10 + len(self.hosts)}"
        with self._names.open("a") as names:
            names.write(f"{address} {name}\n")
        self.hosts.append(Host(name, address, self._scratch / name))
        return self.hosts[-1]

    def __exit__(self, *_):
        for host in self.hosts:
            host.cut_power()
