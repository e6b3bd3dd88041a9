"""Real Ollama, which ./run verify installs. A test module gets the fixture by importing `ollama`."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest
from conftest import BUILD, runner, tool_is_missing


class Ollama:
    def __init__(self, program, home):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.program = program
        # Without the last, it would ask ollama.com for news.
        self.env = dict(
            HOME=str(home), OLLAMA_MODELS=str(home), OLLAMA_HOST=self.address, OLLAMA_NO_CLOUD="1"
        )

    def post(self, route, **body):
        request = urllib.request.Request(f"http://{self.address}/api/{route}", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as answer:
            return json.load(answer)

    def create(self, name, modelfile):
        runner(self.program)("create", name, "-f", modelfile, env=self.env)

    def prompt(self, name, messages):
        answer = self.post("chat", model=name, messages=messages, stream=False, _debug_render_only=True)
        return answer["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    program = Path(os.environ.get("TEMPER_OLLAMA") or BUILD / "ollama") / "bin" / "ollama"
    if not program.exists():
        tool_is_missing(f"no {program}: put micromamba on the PATH, or set TEMPER_OLLAMA")
    home = tmp_path_factory.mktemp("ollama")
    server = Ollama(program, home)
    with open(home / "log", "w") as log:
        process = subprocess.Popen([program, "serve"], env=os.environ | server.env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while "Listening on" not in (text := (home / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, text
            time.sleep(0.05)
        yield server
    finally:
        process.terminate()
        process.wait()
