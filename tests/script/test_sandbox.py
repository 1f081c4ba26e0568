import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from random_file_operations import plant_tree, run_operations, snapshot

from amp_regress._script.sandbox import LIBRARY, check_folder, preload

# Many short runs are better than a long one, in which nearly everything is soon a copy.
SEEDS, COUNT = range(int(os.environ.get("AMP_REGRESS_SANDBOX_SEEDS", 20))), 60


@pytest.fixture
def in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.parametrize("mode", ["private", "in_memory", "writes"])
def test_random_operations_match_the_real_file_system(
    run, new_sandbox, project, in_memory, tmp_path, monkeypatch, mode
):
    top = in_memory if mode == "in_memory" else project
    expected = []
    for seed in SEEDS:
        for tree in top / str(seed), tmp_path / str(seed):
            plant_tree(tree, random.Random(-seed), large_share=seed % 2 / 2)
        monkeypatch.chdir(tmp_path / str(seed))
        expected.append(json.loads(json.dumps(run_operations(seed, COUNT))))
    monkeypatch.chdir(project)
    code = f"""
        from random_file_operations import run_operations
        for seed in {SEEDS}:
            os.chdir(f"{top}/{{seed}}")
            print(json.dumps(run_operations(seed, {COUNT})))
    """
    first = new_sandbox(writes=mode == "writes")
    found = snapshot(top, with_times=True)
    runs = [run(code, first)]
    if first.writes:
        assert [snapshot(top / str(seed)) for seed in SEEDS] == [each[-1] for each in expected]
        runs += [run(code, new_sandbox(start_from=first)) for _ in range(2)]
    else:
        assert snapshot(top, with_times=True) == found
    for lines in runs:
        for seed, line in zip(SEEDS, lines, strict=True):
            assert json.loads(line) == expected[seed], f"seed {seed}"


def test_a_process_that_has_the_library_enters_when_it_joins(sandbox, project):
    code = f"""if True:
        import os
        from amp_regress._script.sandbox import join
        join()
        open("before", "w")
        os.environ.update({sandbox.environment()})
        join()
        open("after", "w")
        os.system("touch child")
    """
    subprocess.run([sys.executable, "-c", code], env=os.environ | preload(), check=True)
    assert sorted(path.name for path in project.iterdir()) == ["before", "out"]
    assert sandbox.changes().written == [project / "after", project / "child"]


def test_joining_without_the_library_is_an_error(sandbox):
    code = "from amp_regress._script.sandbox import join; join()"
    environment = os.environ | sandbox.environment() | {"LD_PRELOAD": ""}
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert b"cannot protect your files" in child.stderr


def test_no_program_starts_once_its_sandbox_is_gone(sandbox, project):
    environment = os.environ | sandbox.environment()
    sandbox.remove()
    assert subprocess.run(["touch", "new"], env=environment).returncode == 126
    assert not (project / "new").exists()


def test_joining_imports_nothing_heavy(run):
    assert run("print({'torch', 'http', 'tempfile'} & set(sys.modules))") == ["set()"]


def test_a_training_script_reads_back_what_it_wrote(run):
    assert run("""
        import safetensors.torch, torch, torch.distributed as dist
        ones = torch.ones(3)
        torch.save(ones, "out/model.tmp")
        os.replace("out/model.tmp", "out/model.pt")
        print(torch.load("out/model.pt", mmap=True).sum().item())
        os.mkdir("new")
        safetensors.torch.save_file({"w": 2 * ones}, "new/model.safetensors")
        print(safetensors.torch.load_file("new/model.safetensors")["w"].sum().item())
        print(os.listdir("new"))
        print(sum(torch.utils.data.DataLoader(range(5), num_workers=2)).item(), flush=True)

        # Gloo writes to the standard output.
        os.dup2(2, 1)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        rank = int(os.fork() == 0)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        client = dist.TCPStore("127.0.0.1", store.port)
        dist.init_process_group("gloo", store=client, rank=rank, world_size=2)
        dist.all_reduce(ones)
        dist.barrier()
        if rank:
            os._exit(0)
        os.wait()
        assert ones.tolist() == [2, 2, 2]
    """) == ["3.0", "6.0", "['model.safetensors']", "10"]


def test_a_rust_library_saves_after_the_program_has_set_a_crash_handler(run):
    """LLVM does so inside Triton. The sandbox's own handler serves Rust's system calls."""
    assert run("""
        import signal, numpy, safetensors.numpy
        safetensors.numpy.save_file({"w": numpy.ones(3)}, "out/first.safetensors")
        signal.signal(signal.SIGSYS, signal.SIG_DFL)
        safetensors.numpy.save_file({"w": numpy.ones(3)}, "out/second.safetensors")
        print(safetensors.numpy.load_file("out/second.safetensors")["w"].sum())
    """) == ["3.0"]


def test_logging_and_sqlite(run, project):
    sqlite3 = pytest.importorskip("sqlite3")
    database = sqlite3.connect(project / "runs.db")
    database.executescript("create table runs(loss); insert into runs values (1)")
    database.close()
    assert run("""
        import logging, sqlite3
        logging.basicConfig(filename="out/log.txt", format="%(message)s")
        logging.error("second")
        print(Path("out/log.txt").read_text(), end="")
        sqlite3.connect("runs.db").executescript(
            "pragma journal_mode=wal; insert into runs values (2)"
        )
        print(sqlite3.connect("runs.db").execute("select sum(loss) from runs").fetchone())
    """) == ["first", "second", "(3,)"]


def test_children_stay_inside_even_with_an_empty_environment(run, project):
    (project / "deep/a/b/c/d/e/f/g").mkdir(parents=True)
    assert run(r"""
        Path("job.sh").write_text('''#!/bin/sh -e
            echo second >> out/log.txt; sed -i s/first/1st/ out/log.txt
            cp -a out copy; mv copy moved; rm -r out deep; cd moved; /bin/pwd; cat log.txt''')
        os.chmod("job.sh", 0o755)
        subprocess.run(["./job.sh"], env={}, check=True)
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", ": > spawned"], {}), 0)
        os.system("find . -type f | sort")
    """) == [str(project / "moved"), "1st", "second", "./job.sh", "./moved/log.txt", "./spawned"]


def test_overwriting_or_renaming_a_file_does_not_copy_it(run, project):
    for name in "overwritten", "out/renamed":
        (project / name).write_bytes(bytes(1 << 20))
    # With this limit, a copy would fail.
    assert run("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        Path("overwritten").write_text("new")
        os.rename("out/renamed", "out/old")
        os.rename("out", "backup")
        print(os.path.getsize("overwritten"), os.path.getsize("backup/old"))
    """) == [f"3 {1 << 20}"]


def test_ranks_share_one_copy(run, project):
    for index in range(50):
        (project / f"{index}/logs").mkdir(parents=True)
        (project / f"{index}/logs/all").write_text("x")
    assert run("""
        for rank in range(4):
            if os.fork() == 0:
                for index in range(50):
                    with open(f"{index}/logs/all", "a") as file:
                        file.write(str(rank))
                os._exit(0)
        for rank in range(4):
            os.wait()
        print({"".join(sorted(path.read_text())) for path in Path().glob("*/logs/all")})
    """) == ["{'0123x'}"]


def test_a_file_is_safe_by_way_of_its_descriptor(run):
    assert run("""
        descriptor = os.open("out/log.txt", os.O_RDONLY)
        os.utime(descriptor, (1, 2))
        print(os.path.getmtime("out/log.txt"))
        Path(f"/dev/fd/{descriptor}").write_text("again")
        print(Path("out/log.txt").read_text(), flush=True)
        Path("/dev/stdout").write_text("piped")
    """) == ["2.0", "again", "piped"]


def test_permissions_hold_and_an_unlistable_folder_can_be_crossed(run, tmp_path):
    homes = tmp_path / "homes"
    for user in "me", "other":
        (homes / user).mkdir(parents=True)
    (homes / "other/data").write_text("theirs")
    (homes / "other/data").chmod(0o444)
    homes.chmod(0o111)
    # Root is bound by permissions only once it has given up its capabilities.
    before = """
        import ctypes
        assert ctypes.CDLL(None).capset((ctypes.c_uint * 2)(0x20080522, 0), bytes(24)) == 0
    """
    lines = run(
        """
        os.chdir("../homes")
        Path("me/model").write_text("mine")
        print(Path("me/model").read_text(), Path("other/data").read_text())
        try:
            open("other/data", "w")
        except PermissionError:
            print("refused")
        """,
        before=before,
    )
    homes.chmod(0o755)
    assert lines == ["mine theirs", "refused"]
    assert not (homes / "me/model").exists()


def test_programs_and_libraries_that_the_command_made_can_be_used(run, project, build):
    assert run(f"""
        import ctypes
        shutil.copy({str(build.resolve() / "python/amp_regress" / LIBRARY)!r}, "out/kernel.so")
        print(hasattr(ctypes.CDLL("out/kernel.so"), "amp_regress_enter_sandbox"), flush=True)
        os.mkdir("bin")
        shutil.copy("/bin/sh", "bin/shell")
        Path("bin/tool").write_text("#!{project}/bin/shell -e\\necho $0 $1")
        os.chmod("bin/tool", 0o755)
        os.system("env PATH={project}/bin tool word")
    """) == ["True", f"{project}/bin/tool word"]


def test_shared_memory_is_private_and_leaves_nothing(run, sandbox):
    name = f"test_{os.getpid()}"
    assert run(f"""
        import _posixshmem, multiprocessing
        os.write(_posixshmem.shm_open("/{name}", os.O_CREAT | os.O_RDWR, 0o600), b"shared")
        print(subprocess.check_output(["cat", "/dev/shm/{name}"], text=True))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(abs, [-1]))
    """) == ["shared", "[1]"]
    assert not Path("/dev/shm", name).exists()
    assert sandbox.changes().written == []
    assert run.stderr == ""
    copies = f"amp_regress-*/root/{name}"
    assert list(Path("/dev/shm").glob(copies))
    sandbox.remove()
    assert not list(Path("/dev/shm").glob(copies))


def test_the_changes_are_listed_announced_once_and_kept(run, sandbox, project, tmp_path):
    for name in "old", "opened", "moved", "gone/a", "gone/b":
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(name)
    (project / "helper.py").touch()
    run("""
        import helper, tempfile
        Path(tempfile.mkdtemp(), "left").touch()
        open("opened", "r+")
        Path("a\\x1b[2J").write_text("new")
        os.system("echo second >> out/log.txt; rm -r old gone; mv moved out; echo far > ../far")
    """)
    assert run.stderr == (
        "amp_regress: a\\x1b[2J goes to a private copy, and your files stay as they are. "
        "--write lets the command write them.\n"
    )
    changes = sandbox.changes()
    written = ["a\x1b[2J", "out/log.txt", "out/moved"]
    assert changes.written == [tmp_path / "far", *(project / name for name in written)]
    assert changes.removed == [project / name for name in ("gone", "moved", "old")]
    sandbox.keep(tmp_path / "kept")
    kept = [(tmp_path / "kept" / name).read_text() for name in written]
    assert kept == ["new", "first\nsecond\n", "moved"]
    assert (tmp_path / f"kept/elsewhere{tmp_path}/far").read_text() == "far\n"
    assert (project / "moved").stat().st_nlink == 1
    sandbox.keep(project)
    assert (project / "out/log.txt").read_text() == "first\n"


def test_a_command_does_not_see_the_sandboxes(run):
    assert run("print([name for name in os.listdir('/dev/shm') if 'regress-' in name])") == ["[]"]
    assert list(Path("/dev/shm").glob("amp_regress-*"))


def test_a_rerun_is_silent(run, new_sandbox):
    run("Path('model.pt').touch()", new_sandbox(is_rerun=True))
    assert run.stderr == ""


def test_output_that_goes_to_a_file_can_be_opened_again(sandbox, project):
    with (project / "log").open("a") as log:
        command = ["sh", "-c", "echo one; echo two >> /dev/stdout"]
        subprocess.run(command, env=os.environ | sandbox.environment(), stdout=log, check=True)
    assert (project / "log").read_text() == "one\ntwo\n"


def test_caches_last_and_checkpoints_beside_them_do_not(run, sandbox, home):
    (home / ".cache/nanochat").mkdir(parents=True)
    (home / ".cache/nanochat/model.pt").write_text("good")
    run("""
        cache = Path.home() / ".cache"
        (cache / "nanochat/model.pt").write_text("bad")
        (cache / "huggingface/hub/models--a--b").mkdir(parents=True)
        Path("download").write_text("weights")
        os.rename("download", cache / "huggingface/hub/models--a--b/blob")
    """)
    assert sandbox.changes().written == [home / ".cache/nanochat/model.pt"]
    sandbox.remove()
    assert (home / ".cache/nanochat/model.pt").read_text() == "good"
    assert (home / ".cache/huggingface/hub/models--a--b/blob").read_text() == "weights"
    assert not (home / ".triton").exists()


def test_downloads_last_in_a_cache_that_the_command_chooses(run, sandbox, project, tmp_path):
    blob = "models--a--b/blobs/1"
    lasting = [tmp_path / "torch/hub/checkpoints/resnet.pth", tmp_path / "chosen" / blob]
    private = [tmp_path / "chosen/model.pt", project / blob, tmp_path / "torch/model.pt"]
    (project / "torch.py").touch()
    run(f"""
        os.environ["TORCH_HOME"] = "{tmp_path}/torch"
        import torch
        for path in map(Path, {list(map(str, lasting + private))}):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("weights")
    """)
    sandbox.save_downloads()
    assert sandbox.changes().written == private
    sandbox.remove()
    assert [path for path in lasting + private if path.exists()] == lasting


@pytest.mark.parametrize("variable", ["HF_HUB_CACHE", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME"])
def test_a_cache_variable_exposes_none_of_the_users_files(run, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "best.pt").write_text("good")
    assert run("""
        for name in "out/log.txt", "../best.pt":
            Path(name).write_text("bad")
        os.mkdir("../models--a--b")
        print("models--a--b" in os.listdir(".."))
    """) == ["True"]
    assert (tmp_path / "best.pt").read_text() == "good"
    assert (tmp_path / "models--a--b").exists() == (variable == "HF_HUB_CACHE")


def test_an_installed_package_is_compiled_once(run, new_sandbox, project, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (project / "site-packages").mkdir()
    (project / "site-packages/library.py").touch()
    code = """
        sys.path.append(os.path.abspath("site-packages"))
        sys.addaudithook(lambda event, _: event == "compile" and print("compiled"))
        import library
    """
    assert [run(code, new_sandbox()) for _ in range(2)] == [["compiled"], []]


def test_a_static_program_is_refused_and_named(run, sandbox, project, tmp_path):
    if ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) < 3:
        pytest.skip("this kernel has no full Landlock")
    # This ldconfig is static, and would write its cache to the path after -C.
    shutil.copy("/sbin/ldconfig", tmp_path / "static")
    run("subprocess.run(['true'])")
    assert sandbox.weaknesses() == []
    run("subprocess.run(['../static', '-X', '-i', '-C', 'out/log.txt'])")
    assert "Permission denied" in run.stderr
    [weakness] = sandbox.weaknesses()
    assert weakness.startswith("The command ran ../static, which bypasses the C library.")


def test_the_users_preloads_stay_in_front(project, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "first.so second.so")
    *theirs, ours = preload()["LD_PRELOAD"].split(":")
    assert (theirs, Path(ours).name) == (["first.so", "second.so"], LIBRARY)


def test_a_check_avoids_a_temporary_folder_in_memory(in_memory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(in_memory))
    folder = check_folder()
    folder.rmdir()
    assert not folder.is_relative_to("/dev/shm")
