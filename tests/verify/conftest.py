import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch  # First, since pyarrow can load a C++ library that is too old for it.

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("TEMPER_BUILD", ROOT / "build"))
OUTSIDE_DATA = Path(os.environ.get("TEMPER_OUTSIDE_DATA", ROOT.parent / "shared" / "data"))
DEV_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "temper-dev"

# The models are tiny, and other checks run beside these: threads would mostly spin, waiting for each other.
torch.set_num_threads(1)

# A script's background job starts with SIGINT ignored, and so would the programs that the checks interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def tool_is_missing(reason):
    """Ends a test that needs a program which ./run verify installs. CI must run every such test."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def runner(*command):
    def run(*args, env=None, stdin=""):
        done = subprocess.run(
            [*map(str, command), *map(str, args)],
            env=os.environ | (env or {}),
            input=stdin.encode(),
            capture_output=True,
        )
        # Text mode would turn the \r\n in a tokenizer's input and output into \n.
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        if done.returncode != 0:
            raise subprocess.CalledProcessError(done.returncode, done.args, done.stdout, done.stderr)
        return done

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except subprocess.CalledProcessError as error:
        error.add_note(str(error.stderr))
        raise


@pytest.fixture(scope="session")
def temper():
    return runner(BUILD / "temper")


@pytest.fixture(scope="session")
def probe():
    return runner(BUILD / "tests" / "probe")


@pytest.fixture(scope="session")
def emulate():
    return runner(BUILD / "tests" / "emulation" / "emulate")


@pytest.fixture(scope="session")
def outside_data():
    """Real models, tokenizers and datasets whose licences keep them out of this repository."""
    if not OUTSIDE_DATA.is_dir():
        pytest.skip("no outside data: set TEMPER_OUTSIDE_DATA")
    return OUTSIDE_DATA


def download(name):
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns))


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def granite():
    return download("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    import tiny_pipelines as tiny

    folder = tmp_path_factory.mktemp("pipelines")
    return {name: tiny.make_tiny_pipeline(name, folder / name) for name in tiny.PIPELINES}
