"""Real llama.cpp, which ./run verify installs. A test module gets the fixture by importing `llama_cpp`."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import BUILD, runner, tool_is_missing

START_SECONDS = 120


class Server:
    """A llama-server on a socket of its own."""

    def __init__(self, path):
        self.path = path

    def request(self, route, body=None):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self.path))
            connection.request("GET" if body is None else "POST", route, body and json.dumps(body))
            response = connection.getresponse()
            text = response.read()
        if response.status != 200:
            raise OSError(f"{route}: {response.status} {text!r}")
        return json.loads(text)

    def tokenize(self, text, add_special=False):
        return self.request("/tokenize", {"content": text, "add_special": add_special})["tokens"]

    def complete(self, prompt, count, **options):
        """Greedy. The prompt is ids or text, and the answer has "tokens" and "content"."""
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
        return self.request("/completion", body | {"cache_prompt": False} | options)


class LlamaCpp:
    def __init__(self, folder):
        self.programs = folder / "bin"

    def run(self, program, *args, stdin=""):
        """Runs llama-PROGRAM to its end."""
        return runner(self.programs / f"llama-{program}")(*args, stdin=stdin)

    @contextmanager
    def serve(self, model, *args, context=512):
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            server = Server(Path(folder) / "llama.sock")
            command = [self.programs / "llama-server", "-m", model, "--host", server.path, "-c", context]
            command += ["-np", 1, "-t", 1, "--no-warmup", "--fit", "off", "--offline"]
            command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", *args]
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
            try:
                deadline = time.monotonic() + START_SECONDS
                while not is_ready(server):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        pytest.fail(f"llama.cpp did not load {model}:\n{log.read().decode(errors='replace')}")
                    time.sleep(0.02)
                yield server
            finally:
                process.kill()
                process.wait()


def is_ready(server):
    try:
        return server.request("/health")["status"] == "ok"
    except OSError:
        return False


@pytest.fixture(scope="session")
def llama_cpp():
    folder = Path(os.environ.get("TEMPER_LLAMA_CPP") or BUILD / "llama.cpp")
    if not (folder / "bin" / "llama-server").exists():
        tool_is_missing(f"no llama.cpp in {folder}: put micromamba on the PATH, or set TEMPER_LLAMA_CPP")
    return LlamaCpp(folder)
