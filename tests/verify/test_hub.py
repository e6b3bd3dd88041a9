"""Temper and huggingface_hub share one cache, and Temper honours the certificate variables."""

import json
import os
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "One cache, two programs."
FILES = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
}
CERTIFICATE_VARIABLES = ["SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"]


def cache_in(home, **others):
    """Temper takes an empty variable for one that is not set."""
    return {"HF_HOME": str(home), "HF_HUB_CACHE": "", "HUGGINGFACE_HUB_CACHE": "", **others}


def tokenize(temper, env):
    return temper("tokenize", MODEL, "--json", env=env, stdin=TEXT)


def assert_same_ids(result, tokenizer_file):
    wanted = Tokenizer.from_file(str(tokenizer_file)).encode(TEXT, add_special_tokens=False).ids
    assert json.loads(result.stdout)["ids"] == wanted


@pytest.fixture(scope="module")
def python_home(tmp_path_factory):
    """An HF_HOME that only huggingface_hub has written to."""
    home = tmp_path_factory.mktemp("python_home")
    for name in FILES:
        hf_hub_download(MODEL, name, cache_dir=home / "hub")
    return home


def snapshot_in(home):
    return Path(hf_hub_download(MODEL, "config.json", cache_dir=home / "hub", local_files_only=True)).parent


def test_huggingface_hub_finds_offline_what_temper_downloaded(temper, tmp_path, python_home):
    result = tokenize(temper, cache_in(tmp_path))
    ours, theirs = snapshot_in(tmp_path), snapshot_in(python_home)
    assert_same_ids(result, ours / "tokenizer.json")
    assert ours.name == theirs.name
    for name in FILES:
        assert os.readlink(ours / name) == os.readlink(theirs / name)
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()

    scan = scan_cache_dir(tmp_path / "hub")
    assert not scan.warnings
    (repository,) = scan.repos
    assert {file.file_name for file in repository.refs["main"].files} == FILES

    load = f"import transformers; transformers.AutoTokenizer.from_pretrained({MODEL!r})"
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", load], env=os.environ | offline, check=True)


@pytest.mark.parametrize("offline", ["1", "0"])
def test_temper_uses_what_huggingface_hub_downloaded(temper, python_home, offline):
    result = tokenize(temper, cache_in(python_home, HF_HUB_OFFLINE=offline))
    assert_same_ids(result, snapshot_in(python_home) / "tokenizer.json")
    assert "downloaded" not in result.stderr


@pytest.fixture
def private_hub(tmp_path, python_home):
    """The address of a loopback HTTPS copy of the model, and the certificate that it alone vouches for."""
    snapshot = snapshot_in(python_home)
    certificate, key = tmp_path / "trusted" / "hub.pem", tmp_path / "key.pem"
    certificate.parent.mkdir()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", certificate], text=True)
    certificate.with_name(f"{name.strip()}.0").symlink_to(certificate)  # how SSL_CERT_DIR is searched

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = snapshot / Path(self.path).name
            body = file.read_bytes() if file.exists() else b""
            self.send_response(200 if file.exists() else 404)
            self.send_header("X-Repo-Commit", snapshot.name)
            self.send_header("ETag", f'"{file.resolve().name}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


@pytest.mark.parametrize("variable", CERTIFICATE_VARIABLES)
def test_a_private_certificate_is_trusted_only_when_named(temper, tmp_path, private_hub, variable):
    endpoint, certificate = private_hub
    env = cache_in(tmp_path, HF_ENDPOINT=endpoint, HF_TOKEN="hf_test", no_proxy="127.0.0.1")
    env |= dict.fromkeys(CERTIFICATE_VARIABLES, "")
    trusted = certificate.parent if variable == "SSL_CERT_DIR" else certificate
    result = tokenize(temper, env | {variable: str(trusted)})
    assert_same_ids(result, snapshot_in(tmp_path) / "tokenizer.json")
    assert "cannot trust" not in result.stderr

    # Without the variable the hub is refused, and the copy that is now cached serves instead.
    assert f"cannot trust {endpoint}" in tokenize(temper, env).stderr
