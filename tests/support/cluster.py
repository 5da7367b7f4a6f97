"""Several real processes on loopback, as the hosts of one run."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile

from tests.support.commands import users_environment


class Cluster:
    def __init__(self, processes, logs):
        self.processes, self._logs = processes, logs

    def wait_until(self, happened):
        while not happened():
            assert all(process.poll() is None for process in self.processes), self.printed()
            time.sleep(0.002)

    def kill(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def finish(self, status=0, timeout=400):
        """What each host printed. All must end with `status`, and none with a traceback."""
        deadline = time.monotonic() + timeout
        while None in (statuses := [process.poll() for process in self.processes]):
            if time.monotonic() > deadline or set(statuses) - {None, status}:
                break
            time.sleep(0.1)
        printed = self.printed()
        report = "\n=====\n".join(text[-3000:] for text in printed)
        assert set(statuses) == {status}, f"{statuses}\n{report}"
        assert not any("Traceback" in text for text in printed), report
        return printed

    def printed(self):
        return [os.pread(log.fileno(), 2**24, 0).decode(errors="replace") for log in self._logs]


@contextmanager
def cluster(hosts, devices, module, *arguments, folders=None):
    """Runs `python -m module` on `hosts` hosts of `devices` devices each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    with ExitStack() as stack:
        running = Cluster([], logs := [stack.enter_context(TemporaryFile()) for _ in range(hosts)])
        stack.callback(running.kill)
        for host, log in enumerate(logs):
            env = users_environment() | {"JAX_NUM_CPU_DEVICES": str(devices)}
            if hosts > 1:
                env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
                env |= {"JAX_NUM_PROCESSES": str(hosts), "JAX_PROCESS_ID": str(host)}
            line = [sys.executable, "-m", module, *map(str, arguments)]
            folder = folders[host] if folders else None
            running.processes.append(subprocess.Popen(line, stdout=log, stderr=log, env=env, cwd=folder))
            # Without wake-up preemption, hosts that share two cores take a quarter less time.
            with suppress(OSError):  # Some sandboxes allow one policy only.
                os.sched_setscheduler(running.processes[-1].pid, os.SCHED_BATCH, os.sched_param(0))
        yield running
