"""Temper shares a cache with huggingface_hub, reads the hub as it does, and honours certificate variables."""

import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import BUILD
from huggingface_hub import hf_hub_download, scan_cache_dir
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from huggingface_hub.utils import parse_ratelimit_headers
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


def test_damage_to_what_huggingface_hub_downloaded_is_found_and_mended(temper, tmp_path, python_home):
    shutil.copytree(python_home / "hub", tmp_path / "hub", symlinks=True)
    file = snapshot_in(tmp_path) / "tokenizer_config.json"
    right = file.read_bytes()
    file.write_bytes(right.replace(b"im_end", b"im_foo"))
    with running(cache_in(tmp_path, HF_HUB_OFFLINE="1")) as process:
        assert "a damaged tokenizer_config.json" in process.stderr.read()
    assert "fetching it again" in tokenize(temper, cache_in(tmp_path)).stderr
    assert file.read_bytes() == right


def test_huggingface_hubs_list_of_files_shows_what_a_snapshot_lacks(tmp_path, python_home):
    shutil.copytree(python_home / "hub", tmp_path / "hub", symlinks=True)
    snapshot = snapshot_in(tmp_path)
    entries = dict.fromkeys(FILES | {"chat_template.jinja"}, TreeCacheEntry(size=1, blob_id="0" * 40))
    write_tree_cache(str(snapshot.parent.parent), snapshot.name, entries)
    with running(cache_in(tmp_path, HF_HUB_OFFLINE="1")) as process:
        assert "has no chat_template.jinja" in process.stderr.read()


@contextmanager
def running(env):
    with subprocess.Popen(
        [BUILD / "temper", "tokenize", MODEL],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def copy_of(snapshot):
    """A handler that serves those files as the hub does."""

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

    return Handler


@contextmanager
def serving(handler, tls=None):
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_rate_limit_is_read_as_huggingface_hub_reads_it_and_ctrl_c_ends_the_wait(tmp_path):
    headers = {
        "RateLimit": '"resolvers";r=0;t=255',
        "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300',
    }

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(429)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

    with (
        serving(Handler) as hub,
        running(cache_in(tmp_path, HF_ENDPOINT=hub, no_proxy="127.0.0.1")) as process,
    ):
        assert f"waiting {parse_ratelimit_headers(headers).reset_in_seconds} s" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


def sizes_of_leftovers(home):
    return [file.size_on_disk for file in scan_cache_dir(home / "hub").incomplete_files]


def test_a_download_that_is_killed_resumes(temper, tmp_path, python_home):
    stalled, killed = threading.Event(), threading.Event()

    class Handler(copy_of(snapshot_in(python_home))):
        def do_GET(self):
            body = self.do_HEAD()
            stalls = self.path.endswith("/tokenizer.json") and not stalled.is_set()
            self.wfile.write(body[:4096] if stalls else body)
            if stalls:
                stalled.set()
                killed.wait()

    with serving(Handler) as hub:
        env = cache_in(tmp_path, HF_ENDPOINT=hub, no_proxy="127.0.0.1")
        with running(env | {"HF_HUB_DOWNLOAD_TIMEOUT": "300"}) as process:
            stalled.wait(60)
            while process.poll() is None and 4096 not in sizes_of_leftovers(tmp_path):
                time.sleep(0.01)
        killed.set()
        assert sizes_of_leftovers(tmp_path) == [4096]
        result = tokenize(temper, env)
    assert "resuming tokenizer.json from 4.00 KiB" in result.stderr
    assert_same_ids(result, snapshot_in(tmp_path) / "tokenizer.json")
    assert sizes_of_leftovers(tmp_path) == []


@pytest.fixture
def private_hub(tmp_path, python_home):
    """The address of a loopback HTTPS copy of the model, and the certificate that it alone vouches for."""
    certificate, key = tmp_path / "trusted" / "hub.pem", tmp_path / "key.pem"
    certificate.parent.mkdir()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    name = subprocess.check_output(["openssl", "x509", "-hash", "-noout", "-in", certificate], text=True)
    certificate.with_name(f"{name.strip()}.0").symlink_to(certificate)  # how SSL_CERT_DIR is searched

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with serving(copy_of(snapshot_in(python_home)), context) as address:
        yield address, certificate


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
