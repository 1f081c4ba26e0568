import http.server
import os
import select
import shutil
import socket
import threading

import pytest

CLIENTS = {
    "urllib.request": "urlopen(Request(url, data, method=method)).read()",
    "urllib3": "urllib3.request(method, url, body=data).data",
    "httpx": "httpx.request(method, url, content=data).content",
    "httpx, asyncio": "asyncio.run(httpx.AsyncClient().request(method, url, content=data)).content",
}


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.requests.append(self.command)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"real")

        do_GET = do_POST = do_PUT = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def was_reached(*servers):
    return bool(select.select(servers, [], [], 0)[0])


@pytest.mark.parametrize("is_rerun", [False, True])
def test_clients_download_and_upload_nothing(run, new_sandbox, server, is_rerun):
    sandbox, host = new_sandbox(is_rerun=is_rerun), server.host
    calls = ", ".join(CLIENTS.values())
    lines = run(
        f"""
        import {", ".join(CLIENTS)}
        from urllib.request import Request, urlopen
        for method, url, data in [
            ("POST", "http://{host}/log?key=secret", b"loss"),
            ("PUT", "https://{host}/hooks/T0123456789abcdefghijklm", b"loss"),
            ("GET", "http://{host}/weights", None),
            ("POST", "http://{host}/api/models/a/b/paths-info/main", b"paths"),
        ]:
            print(*{{answer.decode() for answer in [{calls}]}})
        """,
        sandbox,
    )
    assert lines == ["{}", "{}", "real", "real"]
    assert server.requests == ["GET"] * len(CLIENTS) + ["POST"] * len(CLIENTS)
    assert sandbox.changes().withheld == [
        f"POST http://{host}/log",
        f"PUT https://{host}/hooks/...",
    ]
    assert sandbox.weaknesses() == []


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_downloads_and_uploads_nothing(run, sandbox, server):
    url = f"http://{server.host}/log"
    script = f"""set -e
        curl -sd loss=1 --retry 3 http://me:secret@{server.host}/log
        curl -sXPUT -H 'Accept: */*' {url}
        curl --json=@out/log.txt --url {url}
        curl -sG -d page=1 {url}"""
    assert run(f"subprocess.run({script!r}, shell=True, check=True)") == ["real"]
    assert server.requests == ["GET"]
    assert sandbox.changes().withheld == [f"POST {url}", f"PUT {url}"]
    assert sandbox.weaknesses() == []


def test_with_writes_a_request_is_sent(run, new_sandbox, server):
    code = f"import urllib.request; urllib.request.urlopen('http://{server.host}', b'loss')"
    run(code, new_sandbox(writes=True))
    assert server.requests == ["POST"]


def test_another_connection_of_a_first_run_works_and_is_named(run, sandbox, listener):
    run(f"socket.create_connection({listener.getsockname()})")
    assert was_reached(listener)
    [weakness] = sandbox.weaknesses()
    assert f"connected to 127.0.0.1:{listener.getsockname()[1]} without" in weakness


def test_a_rerun_reaches_no_server_outside(run, new_sandbox, listener, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    abstract = f"\0amp_regress_test_{os.getpid()}"
    with (
        socket.socket(type=socket.SOCK_DGRAM) as datagrams,
        socket.create_server("daemon", family=socket.AF_UNIX) as by_path,
        socket.create_server(abstract, family=socket.AF_UNIX) as by_name,
    ):
        datagrams.bind(("127.0.0.1", 0))
        lines = run(
            f"""
            udp, udp_address = socket.socket(type=socket.SOCK_DGRAM), {datagrams.getsockname()}
            for attempt in [
                lambda: socket.create_connection({listener.getsockname()}),
                lambda: udp.sendto(b"loss", udp_address),
                lambda: udp.sendmsg([b"loss"], [], 0, udp_address),
                lambda: socket.socket(socket.AF_UNIX).connect("daemon"),
                lambda: socket.socket(socket.AF_UNIX).connect({abstract!r}),
            ]:
                try:
                    attempt()
                except ConnectionRefusedError:
                    print("refused")
        """,
            new_sandbox(is_rerun=True),
        )
        assert not was_reached(listener, datagrams, by_path, by_name)
    assert lines == ["refused"] * 5


@pytest.mark.parametrize("is_rerun", [False, True])
def test_the_commands_own_servers_and_the_checks_can_be_reached(run, new_sandbox, is_rerun):
    sandbox = new_sandbox(is_rerun=is_rerun)
    sandbox.shared.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as supervisor:
        # The whole path may be too long for an address.
        folder = os.open(sandbox.shared, os.O_PATH)
        supervisor.bind(f"/proc/self/fd/{folder}/socket")
        os.close(folder)
        supervisor.listen()
        code = """
            import http.client
            socket.socket(socket.AF_UNIX).connect("../check/shared/socket")
            server = socket.create_server("out/socket", family=socket.AF_UNIX)
            socket.socket(socket.AF_UNIX).connect(server.getsockname())
            print(server.getsockname())
            server = socket.create_server(("127.0.0.1", 0))
            http.client.HTTPConnection(*server.getsockname()).request("POST", "/")
            print(server.accept()[0].recv(4).decode())
        """
        assert run(code, sandbox) == ["out/socket", "POST"]
        assert was_reached(supervisor)
    assert sandbox.changes().withheld == sandbox.weaknesses() == []
