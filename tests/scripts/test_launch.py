"""The launch scripts, with stand-ins for gcloud, Slurm, uv and the trainer."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
WORKDIR = "--workdir=gs://bucket/run"
AWKWARD = ["--a=two  words", "it's", '"quoted"', "$HOME `pwd` $(pwd); *", "", "two\nlines", "é\\"]

PROGRAMS = {
    # Each worker is a folder.
    "gcloud": """
        [[ "$1 $2 $3" == "compute tpus tpu-vm" && " $* " == *" --zone=zone "* ]] || exit 64
        workers=0 status=0
        for word; do
          case $word in --worker=all) workers="0 1" ;; --command=*) command=${word#*=} ;; esac
        done
        for worker in $workers; do
          mkdir -p "$ROOT/worker$worker" && cd "$ROOT/worker$worker"
          case "$4 $5 $6" in
            "scp "*" pod:") cp "$5" . ;;
            "ssh pod "*) env -i ROOT="$ROOT" PATH="$PATH" bash -c "$command" ;;
            *) false ;;
          esac || status=$?
        done
        exit $status
    """,
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scancel": '[ "$*" = "--signal=TERM 7" ] && kill "$(cat "$ROOT/pid")"',
    "scontrol": 'echo "$@" >>"$ROOT/scontrol"',
    "dpkg-query": "echo install ok installed",
    "uv": """
        [[ $PWD != */worker1/* || ! -e $ROOT/broken ]] || exit 1
        if [ "$1" = venv ]; then mkdir -p .venv/bin && cp "$ROOT/bin/trainer" .venv/bin/python; exit; fi
        echo "${@: -1}" >>.venv/installs
    """,
    "trainer": """
        trap "${ON_TERM-exit 75}" TERM
        echo $$ >"$ROOT/pid"
        echo "step 1 with key $ACT3D_JUDGE_API_KEY"
        printf '%s\\0' "$@" >>arguments
        while [ -e "$ROOT/hold" ]; do sleep 0.02; done
        exit "${STATUS:-0}"
    """,
}


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name, body in PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    for name in list(os.environ):
        if name.startswith(("GIT_", "SLURM_")) or name in ("HF_TOKEN", "SHARED_WORKDIR"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("ROOT", str(tmp_path))
    monkeypatch.setenv("ACT3D_JUDGE_API_KEY", "a 'key'")

    folder = tmp_path / "my checkout"
    (folder / "scripts").mkdir(parents=True)
    for name in ("launch_slurm.sh", "launch_tpu.sh", "setup.sh"):
        shutil.copy(SCRIPTS / name, folder / "scripts")
    for name in ("requirements.txt", "pyproject.toml", ".python-version", "ignored", "deleted"):
        (folder / name).touch()
    (folder / ".gitignore").write_text("ignored\n")
    monkeypatch.chdir(folder)
    subprocess.run("git init -q && git add deleted && rm deleted", shell=True, check=True)
    yield folder
    (tmp_path / "hold").unlink(missing_ok=True)


@pytest.fixture
def workers(tmp_path):
    return [tmp_path / f"worker{number}" / "act3d_jax" for number in range(2)]


def run(*command, **environment):
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=30)


def launch_tpu(*arguments, **environment):
    return run("scripts/launch_tpu.sh", "pod", "zone", *arguments, **environment)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def trained_once_with(folder, arguments):
    wait_for((folder / "arguments").exists)
    words = (folder / "arguments").read_text().split("\0")
    return words == ["-u", "-m", "act3d_jax.train", *arguments, ""]


def test_every_worker_is_set_up_and_trains_with_the_same_arguments(workers):
    result = launch_tpu(WORKDIR, *AWKWARD)
    assert (result.returncode, result.stdout) == (0, 2 * "step 1 with key a 'key'\n")
    for worker in workers:
        wait_for((worker / "train.status").exists)
        assert trained_once_with(worker, [WORKDIR, *AWKWARD])
        assert (worker / ".venv/installs").read_text() == ".[tpu]\n"
        assert (worker / "train.log").read_text() * 2 == result.stdout
        assert (worker / "train.command").stat().st_mode & 0o077 == 0
        assert not (worker / "ignored").exists()


def test_a_run_outlives_its_connection_and_blocks_a_second_until_it_stops(tmp_path, checkout, workers):
    (tmp_path / "hold").touch()
    command = ["scripts/launch_tpu.sh", "pod", "zone", WORKDIR]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as first:
        assert first.stdout.readline().startswith(b"step 1")
        os.killpg(first.pid, signal.SIGHUP)

    (checkout / "edited").touch()
    second = launch_tpu(WORKDIR)
    assert second.returncode == 1 and second.stderr.count("already running") == 2
    for worker in workers:
        assert trained_once_with(worker, [WORKDIR]) and not (worker / "edited").exists()
        os.kill(int((worker / "train.pid").read_text()), signal.SIGTERM)
        assert run("flock", worker / "train.lock", "cat", worker / "train.status").stdout == "75\n"

    (tmp_path / "hold").unlink()
    assert launch_tpu(WORKDIR).returncode == 0
    assert all((worker / "edited").exists() and (worker / "earlier.log").exists() for worker in workers)


def test_the_launch_ends_with_the_trainers_status(tmp_path):
    (tmp_path / "bin/trainer").write_text("#!/bin/sh\nexit 75\n")
    assert launch_tpu("--workdir", "/mnt/run", SHARED_WORKDIR="1").returncode == 75


def test_no_worker_starts_unless_all_are_set_up(tmp_path, workers):
    (tmp_path / "broken").touch()
    assert launch_tpu("--workdir", "gs://bucket/run").returncode == 1
    assert (workers[0] / ".venv/installs").exists() and not (workers[0] / "train.log").exists()


@pytest.mark.parametrize("arguments", [["--config=c"], ["--workdir=runs/a"], [WORKDIR, "--workdir", "/a"]])
def test_a_workdir_on_each_workers_own_disk_is_refused(workers, arguments):
    result = launch_tpu(*arguments)
    assert result.returncode == 2 and "SHARED_WORKDIR=1" in result.stderr
    assert not workers[0].parent.exists()


def test_help():
    result = run("scripts/launch_tpu.sh", "--help")
    assert result.returncode == 0 and result.stdout.startswith("Usage:")


@pytest.mark.parametrize("status", [0, 1, 75, 143])
def test_slurm_requeues_only_a_run_that_asks_for_it(tmp_path, checkout, status):
    spooled = shutil.copy("scripts/launch_slurm.sh", tmp_path / "slurm_script")
    assert run(spooled, *AWKWARD, SLURM_JOB_ID="7", STATUS=str(status)).returncode == status
    assert trained_once_with(checkout, AWKWARD)
    assert (checkout / ".venv/installs").read_text() == ".[cuda]\n"
    calls = [path.read_text() for path in tmp_path.glob("scontrol")]
    assert calls == (["requeue 7\n"] if status == 75 else [])


@pytest.mark.parametrize(
    ("reaction", "status"), [("exit 75", 75), ("-", 75), ("", 75), ("exit 0", 0), ("exit 1", 1)]
)
def test_at_the_time_limit_slurm_requeues_a_run_that_saves_ends_or_stays_busy(
    tmp_path, checkout, reaction, status
):
    (tmp_path / "hold").touch()
    environment = os.environ | {"SLURM_JOB_ID": "7", "ON_TERM": reaction, "GRACE_SECONDS": "1.5"}
    with subprocess.Popen(["scripts/launch_slurm.sh"], env=environment) as job:
        wait_for((checkout / "arguments").exists)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(30) == status
    assert (tmp_path / "scontrol").exists() == (status == 75)


def test_slurm_says_where_to_submit_from(tmp_path, checkout, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(checkout / "scripts/launch_slurm.sh", SLURM_JOB_ID="7")
    assert result.returncode == 2 and "checkout's root" in result.stderr


def test_setup_installs_each_extra_once_and_refuses_unknown_ones(checkout):
    extras = [[], ["cuda"], ["cuda"], [], ["gpu"]]
    statuses = [run("scripts/setup.sh", "requirements.txt", *extra).returncode for extra in extras]
    assert statuses == [0, 0, 0, 0, 2]
    assert (checkout / ".venv/installs").read_text() == ".\n.[cuda]\n"
