"""The real clients of trackers, the Hub and data stores, with a server of ours on loopback."""

import http.server
import json
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
from local_data import save_llama

TRAINER = """
import sys, torch, transformers, wandb
wandb.login(key="0" * 40)
wandb.init(project="tiny", mode="online")
model = transformers.AutoModelForCausalLM.from_pretrained("llama")
ids = torch.randint(2, 30, (8, 6))
arguments = transformers.TrainingArguments(
    "tuned", max_steps=2, save_steps=1, logging_steps=1, per_device_train_batch_size=4,
    push_to_hub=True, hub_strategy="checkpoint", report_to=["mlflow", "wandb"],
)
rows = [{"input_ids": row, "labels": row} for row in ids]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train()
trainer.push_to_hub()
model.push_to_hub("another")
"""


@pytest.fixture
def server(recipe):
    """It has one file, and knows one user."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append((self.command, self.path))
            known = {"/api/whoami-v2": {"name": "me"}, "/a/b/resolve/main/config.json": {"size": 1}}
            body = json.dumps(known.get(self.path, {})).encode()
            self.send_response(200 if self.path in known else 404)
            if self.path not in known:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Type", "application/json")
            self.send_header("ETag", '"1"')
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        addresses = dict.fromkeys(
            ["HF_ENDPOINT", "MLFLOW_TRACKING_URI", "WANDB_BASE_URL"], server.url
        )
        recipe.environment |= addresses | {
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_0",
            "NO_PROXY": "*",
        }
        yield server
        server.shutdown()
    assert {method for method, _ in server.requests} <= {"GET", "HEAD"}


@pytest.fixture
def sandboxed(recipe, tmp_path, monkeypatch):
    """Runs code that trains nothing, and returns its lines and its sandbox."""
    monkeypatch.syspath_prepend(recipe.environment["PYTHONPATH"])
    monkeypatch.chdir(recipe.folder)
    made = []

    def run(code, **options):
        for name, value in recipe.environment.items():
            monkeypatch.setenv(name, value)
        from amp_regress._script.sandbox import Sandbox

        made.append(Sandbox(tmp_path / f"check/{len(made)}", tmp_path / "check/shared", **options))
        code = f"from amp_regress._script.sandbox import join; join()\n{textwrap.dedent(code)}"
        environment = os.environ | made[-1].environment()
        output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert made[-1].weaknesses() == []
        return output.splitlines(), made[-1]

    yield run
    for each in made:
        each.remove()


@pytest.mark.parametrize("store", ["server", "local"])
def test_trainer_pushes_and_reports_to_nobody(recipe, server, store):
    if store == "local":
        recipe.environment["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
    save_llama(recipe.folder / "llama")
    recipe.write("train.py", TRAINER)
    verdict = recipe.check_healthy("python train.py", steps=2)
    assert "Weights & Biases" in verdict.stderr
    assert not [path for _, path in server.requests if "mlflow" in path or "graphql" in path]


def test_mlflow_logs_a_whole_run(sandboxed, server):
    lines, sandbox = sandboxed("""
        import mlflow
        class Model(mlflow.pyfunc.PythonModel):
            def predict(self, model_input): return model_input
        mlflow.set_experiment("tiny")
        with mlflow.start_run(run_name="one") as run:
            mlflow.log_params({"rate": 1})
            mlflow.log_metric("loss", 2)
            mlflow.log_text("note", "note.txt")
            mlflow.pyfunc.log_model(name="model", python_model=Model(), pip_requirements=[])
        print("done")
    """)
    assert lines[-1] == "done"
    assert server.requests == []
    assert f"POST {server.url}/api/2.0/mlflow/runs/create" in sandbox.changes().withheld


def test_wandb_never_starts_its_service(sandboxed, server):
    lines, sandbox = sandboxed("""
        import os, psutil, wandb
        os.environ |= {"WANDB_MODE": "online", "WANDB_API_KEY": "0" * 40}
        for options in {}, {"mode": "offline"}, {"settings": wandb.Settings(mode="online")}:
            with wandb.init(project="tiny", **options) as run:
                wandb.log({"loss": 1})
        try:
            wandb.Api().run("me/tiny/one")
        except wandb.Error as error:
            print("--write" in str(error))
        print(psutil.Process().children())
    """)
    assert lines == ["True", "[]"]
    assert server.requests == []
    assert "a run of Weights & Biases" in sandbox.changes().withheld


@pytest.mark.parametrize("is_rerun", [False, True])
def test_the_hub_gives_files_and_takes_none(sandboxed, server, recipe, is_rerun):
    code = """
        import datasets, hf_xet
        from huggingface_hub import delete_repo, hf_hub_download, upload_file
        print(open(hf_hub_download("a/b", "config.json")).read())
        upload_file(path_or_fileobj=b"weights", path_in_repo="model.pt", repo_id="a/b")
        datasets.Dataset.from_dict({"x": [1]}).push_to_hub("me/rows")
        delete_repo("a/b")
        try:
            hf_xet.XetSession().new_upload_commit(endpoint=None)
        except PermissionError:
            print("refused")
    """.replace("None", repr(server.url))
    lines, sandbox = sandboxed(code, is_rerun=is_rerun)
    assert lines == ['{"size": 1}', "refused"]
    assert f"an upload to {server.url}/a/b" in sandbox.changes().withheld
    assert is_rerun or list(recipe.home.glob(".cache/huggingface/hub/models--a--b/blobs/*"))


@pytest.mark.parametrize("is_rerun", [False, True])
def test_other_clients_download_and_upload_nothing(sandboxed, server, is_rerun):
    code = f"""
        import aiohttp, asyncio, httpx2, requests
        url = "{server.url}/api/whoami-v2"
        async def main():
            async with aiohttp.ClientSession() as session, httpx2.AsyncClient() as client:
                for method, data in ("GET", None), ("POST", bytes(1 << 22)), ("GET", None):
                    print(await (await session.request(method, url, data=data)).json())
                    print((await client.request(method, url, content=data)).json())
                    print(httpx2.request(method, url, content=data).json())
                    print(requests.request(method, url, data=data).json())
        asyncio.run(main())
    """
    lines, _ = sandboxed(code, is_rerun=is_rerun)
    assert lines == ["{'name': 'me'}"] * 4 + ["{}"] * 4 + ["{'name': 'me'}"] * 4


@pytest.mark.parametrize("layout", ["earliest", "latest"])
def test_data_stores_are_copied_only_when_written(sandboxed, layout):
    values = np.ones(1 << 22, np.uint8)
    values.tofile("values.bin")
    with h5py.File("values.h5", "w", libver=layout) as file:
        file["values"] = values
    with lmdb.open("values", map_size=1 << 26) as store, store.begin(write=True) as change:
        change.put(b"values", values.tobytes())
    program = """
        import h5py, lmdb, numpy
        mapped = numpy.memmap("values.bin")
        with h5py.File("values.h5", "r+") as file, lmdb.open("values", map_size=1 << 26) as store:
            if WRITES:
                mapped[0] = file["values"][0] = 7
                with store.begin(write=True) as change:
                    change.put(b"values", b"\\7")
            print(mapped[0], file["values"][0], store.begin().get(b"values")[0])
    """
    lines, sandbox = sandboxed(program.replace("WRITES", "False"))
    assert lines == ["1 1 1"]
    assert sum(path.stat().st_size for path in sandbox.folder.rglob("files/*")) < 1 << 20
    lines, sandbox = sandboxed(program.replace("WRITES", "True"))
    assert lines == ["7 7 7"]
    assert {"values.bin", "values.h5", "data.mdb"} <= {
        path.name for path in sandbox.changes().written
    }
    assert sandboxed(program.replace("WRITES", "False"))[0] == ["1 1 1"]
    assert Path("values.bin").read_bytes() == values.tobytes()
