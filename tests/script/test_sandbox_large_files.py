import os
import signal
import sqlite3

import pytest

SIZE = 4 << 20
OPEN = """
    import fcntl, mmap
    file = open("data", "r+b", buffering=0)
    memory = mmap.mmap(file.fileno(), 0)
"""


@pytest.fixture(autouse=True)
def data(project):
    (project / "data").write_bytes(b"." * SIZE)
    return project / "data"


def bytes_held_by(sandbox):
    statuses = [path.lstat() for path in sandbox.folder.rglob("files/*")]
    return sum(status.st_blocks * 512 for status in statuses)


@pytest.mark.parametrize("writes", [False, True])
def test_a_file_that_is_only_read_is_not_copied(run, new_sandbox, writes):
    sandbox = new_sandbox(writes=writes)
    code = f"""
        print(memory[:2], file.read(2), fcntl.fcntl(file, fcntl.F_GETFL) & 3 == os.O_RDWR)
        file.write(b"..")
        file.truncate({SIZE})
        memory.flush()
        print(file.tell())
    """
    assert run(code, sandbox, before=OPEN) == ["b'..' b'..' True", "4"]
    assert bytes_held_by(sandbox) == 0
    assert sandbox.changes().written == []


@pytest.mark.parametrize(
    "write",
    [
        "memory[:1] = b'f'",
        "file.write(b'f')",
        "os.pwritev(file.fileno(), [b'f'], 0)",
        "open('out/log.txt', 'rb', buffering=0).readinto(memoryview(memory)[:1])",
        "os.system('printf f | dd of=data conv=notrunc')",
        "subprocess.run(['cat'], input=b'f', stdout=file)",
    ],
)
def test_a_write_is_seen_by_every_process(run, sandbox, data, write):
    code = f"""
        waits, goes_on = os.pipe()
        if os.fork() == 0:
            os.read(waits, 1)
            print(memory[:2], os.pread(file.fileno(), 2, 0), flush=True)
            memory[1:2] = b"c"
            os._exit(0)
        {write}
        os.write(goes_on, b"!")
        os.wait()
        print(memory[:2], os.pread(file.fileno(), 2, 0), Path("data").read_bytes()[:2])
    """
    assert run(code, before=OPEN) == ["b'f.' b'f.'", "b'fc' b'fc' b'fc'"]
    assert sandbox.changes().written == [data]
    assert sandbox.weaknesses() == []


def test_with_writes_a_store_reaches_the_file_and_not_the_next_run(run, new_sandbox, data):
    first = new_sandbox(writes=True)
    code = "print(memory[:1]); memory[:1] = b'!'"
    assert run(code, first, before=OPEN) == ["b'.'"]
    assert data.read_bytes()[:2] == b"!."
    assert run(code, new_sandbox(start_from=first), before=OPEN) == ["b'.'"]


def test_a_lock_outlasts_the_copy(run):
    code = """
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b"!")
        print(subprocess.run(["flock", "-n", "data", "true"]).returncode)
    """
    assert run(code, before=OPEN) == ["1"]


def test_holes_stay_holes(run, sandbox, data):
    os.truncate(data, 16 * SIZE)
    assert run("memory[-1] = 7; print(memory[0], memory[-2], memory[-1])", before=OPEN) == [
        "46 0 7"
    ]
    assert SIZE <= bytes_held_by(sandbox) < 2 * SIZE


def test_a_real_crash_still_reaches_the_programs_handler(run):
    code = """
        import ctypes, faulthandler, resource
        if os.fork() == 0:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            faulthandler.enable()
            memory[:1] = b"!"
            ctypes.string_at(0)
        print(os.WTERMSIG(os.wait()[1]), memory[:1])
    """
    assert run(code, before=OPEN) == [f"{signal.SIGSEGV.value} b'!'"]
    assert "Segmentation fault" in run.stderr


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_database_is_copied_at_its_first_change(run, sandbox, project, journal):
    database = sqlite3.connect(project / "runs.db")
    database.execute(f"pragma journal_mode={journal}")
    database.executescript(f"create table runs(x); insert into runs values (zeroblob({SIZE}))")
    database.close()
    start = """
        import sqlite3
        count = lambda database: database.execute("select count(*) from runs").fetchone()[0]
        reader, writer = sqlite3.connect("runs.db"), sqlite3.connect("runs.db")
        print(count(reader))
    """
    assert run("reader.close(); writer.close()", before=start) == ["1"]
    assert bytes_held_by(sandbox) == 0
    change = "writer.executescript('insert into runs values (2)'); print(count(reader))"

    assert run(change, before=start) == ["1", "2"]
