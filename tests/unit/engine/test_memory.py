"""Every kind of limit on memory is respected, and running out is one clear line and exit 2."""

import errno
import json
import subprocess
import sys

import pytest

from tests.support.served import serve_process
from tests.support.tiny import write_tiny_model
from trueroll import LogitsProcessor
from trueroll.core import ModelError, RequestError
from trueroll.host import resources
from trueroll.host.resources import available_memory, out_of_memory_message

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")

# Runs the command line with only so many MB more than its imports take.
CAPPED = """
import resource, sys
import trueroll.audit.verifier, trueroll.cli, trueroll.collect, trueroll.server
kind, room = sys.argv.pop(1), int(sys.argv.pop(1))
entry = {"RLIMIT_AS": "VmSize:", "RLIMIT_DATA": "VmData:"}[kind]
used = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(entry))
resource.setrlimit(getattr(resource, kind), (used * 1024 + room * 10**6, resource.RLIM_INFINITY))
trueroll.cli.main()
"""


def capped(kind, room, *arguments):
    command = [sys.executable, "-c", CAPPED, kind, str(room), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("membership", "folder", "limit_file", "usage"),
    [
        ("0::/jobs/ours", "", "memory.max", "anon"),
        ("4:cpu:/other\n3:memory:/jobs/ours\n0::/", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_cgroups_above_ours_bound_the_memory(tmp_path, membership, folder, limit_file, usage):
    for name, text in {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n",
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{folder}/other/{limit_file}": "10\n",
        f"sys/fs/cgroup/{folder}/jobs/ours/{limit_file}": "max\n",
        f"sys/fs/cgroup/{folder}/jobs/{limit_file}": "5000000\n",
        f"sys/fs/cgroup/{folder}/jobs/memory.stat": f"file 3000\n{usage} 1000000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == (4_000_000, "the cgroup's limit of 5 MB")
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 2 kB\n")
    assert available_memory(tmp_path) == (2048, "the machine's memory")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model whose KV cache would take 8 GB if nothing bounded it, and tasks for it."""
    folder = tmp_path_factory.mktemp("capped")
    (folder / "model").mkdir()
    model = write_tiny_model(folder / "model", tokenizer=True, max_position_embeddings=131072)
    (folder / "tasks.jsonl").write_text(json.dumps({"prompt": "Hello"}) + "\n")
    return folder, model


@pytest.mark.slow
@linux
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_kv_cache_fits_under_a_ulimit(job, kind):
    folder, model = job
    out, flags = folder / f"{kind}.jsonl", ["--model", model, "--threads", 1]
    collected = capped(kind, 2000, "collect", folder / "tasks.jsonl", "--max-tokens", 3, "--out", out, *flags)
    assert collected.returncode == 0, collected.stderr
    verified = capped(kind, 2000, "verify", out, *flags)
    assert verified.returncode == 0, verified.stderr


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("kind", "threads", "words"),
    [("RLIMIT_DATA", 1, "the weights need"), ("RLIMIT_AS", 1024, "1024 threads cannot start")],
)
def test_running_out_is_one_line_and_exit_2(tmp_path, kind, threads, words):
    model = write_tiny_model(tmp_path, vocab_size=150_000, hidden_size=128, tie_word_embeddings=False)
    result = capped(kind, 50, "serve", model, "--port", 0, "--threads", threads, "--skip-tokenizer-init")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.startswith(f"error: Out of memory ({words}") and "ulimit" in line


class Starves(LogitsProcessor):
    def update_state(self, batch_update):
        pass

    def apply(self, logits):
        raise BaseException from MemoryError()  # An Exception would fail only this request.


def test_a_server_whose_engine_ran_out_says_so_and_exits_with_2(tiny_model):
    flags = ("--skip-tokenizer-init", "--logits-processors", "tests.unit.engine.test_memory:Starves")
    with serve_process(tiny_model, *flags) as (server, http, _):
        reply = http.post("/generate", json={"input_ids": [1]})
        assert reply.status_code == 500 and "Out of memory" in reply.text
        assert "error: The engine has stopped. Out of memory" in server.communicate(timeout=60)[1]
        assert server.returncode == 2


def caused_by(cause):
    error = ModelError("It cannot be loaded.")
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_memory"),
    [
        (MemoryError("std::bad_alloc"), True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True),
        (caused_by(MemoryError()), True),
        (ExceptionGroup("tasks", [ValueError(), MemoryError()]), True),
        (RequestError("The prompt is 'cannot allocate memory'."), False),
        (FileNotFoundError(errno.ENOENT, "No such file", "bad_alloc.jsonl"), False),
        (caused_by(KeyError("x")), False),
    ],
)
def test_running_out_is_known_by_its_type(error, is_memory):
    assert (out_of_memory_message(error) is not None) == is_memory


@pytest.mark.parametrize("error", [RuntimeError("can't start new thread"), ImportError(), BaseException()])
@pytest.mark.parametrize(("free_bytes", "is_memory"), [(2**20, True), (2**30, False)])
def test_an_untyped_failure_counts_only_when_memory_is_used_up(monkeypatch, error, free_bytes, is_memory):
    monkeypatch.setattr(resources, "available_memory", lambda: resources.Room(free_bytes, "the limit"))
    assert (out_of_memory_message(error) is not None) == is_memory


THREADS = """
import resource, threading
from trueroll.host.resources import conserve_address_space
resource.setrlimit(resource.RLIMIT_AS, (2**32, resource.RLIM_INFINITY))
conserve_address_space()
threading.stack_size(2**20)
together = threading.Barrier(9)
size = lambda: int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
before = size()
for _ in range(8):
    threading.Thread(target=lambda: (bytes(4096), together.wait(), together.wait())).start()
together.wait()
print(size() - before)
together.wait()
"""


@linux
def test_under_ulimit_v_a_thread_reserves_no_heap_of_its_own():
    assert int(subprocess.check_output([sys.executable, "-c", THREADS])) < 2**26
