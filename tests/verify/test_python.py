"""The Python package, laid out as in its wheel around this build's program."""

import contextlib
import dataclasses
import datetime
import importlib
import io
import json
import multiprocessing
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow
import pytest
from conftest import BUILD, ROOT

MODEL = ROOT / "tests/fixtures/tiny_llama/model"
ADAPTER = ROOT / "tests/fixtures/tiny_llama/adapter"
ROWS = [
    {"prompt": f"Say {word}", "completion": f"{word} é"} for word in "one two three four five six".split()
]
SMALL = {"steps": 6, "batch_size": 2, "lr": 1e-2, "rank": 4, "threads": 1}
ENDLESS = {"raw": True, "max_tokens": 100_000, "temperature": 0}
WEIGHTS = "adapter_model.safetensors"


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "python/temper", site / "temper")
    subprocess.run(
        ["cmake", "--install", BUILD, "--prefix", site / "temper"], check=True, capture_output=True
    )
    source = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["metadata"][
        "version"
    ]
    version = re.search(source["regex"], (ROOT / source["input"]).read_text())["value"]
    (site / f"temper-{version}.dist-info").mkdir()
    (site / f"temper-{version}.dist-info/METADATA").write_text(f"Name: temper\nVersion: {version}\n")
    return site


@pytest.fixture(scope="module")
def api(site, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site))
        yield importlib.import_module("temper")


@pytest.fixture(scope="module")
def rows_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


@pytest.fixture(scope="module")
def reference(temper, rows_file, tmp_path_factory):
    """The command line's run."""
    folder = tmp_path_factory.mktemp("reference")
    temper("train", MODEL, rows_file, "-o", folder, *flags(SMALL))
    return folder


@pytest.fixture(scope="module")
def model(api):
    with api.load(MODEL, adapter=ADAPTER, context=200_000, threads=1) as loaded:
        yield loaded


@pytest.fixture
def kept(api, tmp_path_factory, monkeypatch):
    """The files of rows in a cache of this test's own."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return lambda: sorted(cache.glob("temper/rows/*/*.jsonl"))


def children():
    return {child for child in psutil.Process().children() if child.name() == "temper"}


def test_rows_train_the_command_lines_adapter_and_each_step_is_reported(api, reference, tmp_path):
    steps = []
    run = api.train(MODEL, iter(ROWS), tmp_path / "run", on_step=steps.append, **SMALL)
    assert (run.path / WEIGHTS).read_bytes() == (reference / WEIGHTS).read_bytes()
    metrics = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    assert [dataclasses.asdict(step) for step in steps] == metrics
    assert (run.steps, run.interrupted, run.loss) == (6, False, steps[-1].loss)


@pytest.mark.parametrize("how", ["stop", "exception", "ctrl-c"])
def test_a_run_is_saved_at_the_step_that_ends_it_and_resumes(api, reference, tmp_path, how):
    def end(step):
        if step.step == 2 and how == "ctrl-c":
            signal.raise_signal(signal.SIGINT)
        if step.step == 2:
            raise api.Stop if how == "stop" else LookupError

    if how == "stop":
        assert api.train(MODEL, ROWS, tmp_path, on_step=end, **SMALL).interrupted
    else:
        with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else LookupError):
            api.train(MODEL, ROWS, tmp_path, on_step=end, **SMALL)
    steps = []
    api.train(MODEL, ROWS, tmp_path, resume=True, on_step=lambda step: steps.append(step.step), **SMALL)
    assert steps == [3, 4, 5, 6]
    assert (tmp_path / WEIGHTS).read_bytes() == (reference / WEIGHTS).read_bytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_the_callback_has_forked_does_not_hold_up_the_end(api, tmp_path):
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])

    def end(_):
        worker.start()
        raise LookupError

    with pytest.raises(LookupError):
        api.train(MODEL, ROWS, tmp_path, on_step=end, **SMALL)
    assert worker.is_alive()
    worker.kill()
    worker.join()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_a_scripts_process_group_leaves_a_checkpoint(api, rows_file, tmp_path, number):
    script = (
        "import sys, temper\n"
        "temper.train(*sys.argv[1:], steps=10**9, on_step=lambda s: s.step == 3 and print(flush=True))"
    )
    command = [sys.executable, "-c", script, MODEL, rows_file, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as python:
        assert python.stdout.readline() == b"\n"
        (program,) = psutil.Process(python.pid).children()
        os.killpg(python.pid, number)
        assert python.wait() == -number
    with contextlib.suppress(psutil.NoSuchProcess):
        while program.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
    result = json.loads((tmp_path / "run.json").read_text())["result"]
    assert result["interrupted"] and result["steps"] >= 3
    assert (tmp_path / "checkpoints/last.safetensors").exists()


def test_rows_that_a_killed_script_was_writing_are_removed(api, kept, tmp_path):
    script = (
        "import os, sys, temper\n"
        "temper.train(sys.argv[1], (os.kill(os.getpid(), 9) for _ in 'a'), sys.argv[2])"
    )
    assert subprocess.run([sys.executable, "-c", script, MODEL, tmp_path]).returncode == -signal.SIGKILL
    (partial,) = kept()
    api.train(MODEL, ROWS, tmp_path, **SMALL)
    assert not partial.exists()


def test_rows_are_kept_privately_outside_the_run_and_go_with_it(api, kept, rows_file, tmp_path):
    def train_another(step):
        if step.step == 1:
            api.train(MODEL, ROWS, tmp_path / "b", **SMALL)

    run = api.train(MODEL, ROWS, tmp_path / "a", valid=ROWS[:2], on_step=train_another, **SMALL)
    assert not any(b"Say" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert len(kept()) == 3
    assert all(path.parent.stat().st_mode & 0o777 == 0o700 for path in kept())
    shutil.rmtree(run)
    api.train(MODEL, rows_file, tmp_path / "c", **SMALL)
    assert [str(path) for path in kept()] == [
        json.loads((tmp_path / "b/run.json").read_text())["data"]["file"]
    ]


def test_a_run_with_its_rows_in_its_folder_exports_and_resumes(api, kept, rows_file, tmp_path):
    def stop(_):
        raise api.Stop

    stored = tmp_path / "run/rows/data-0123456789abcdef.jsonl"
    stored.parent.mkdir(parents=True)
    shutil.copy(rows_file, stored)
    run = api.train(MODEL, stored, tmp_path / "run", valid=0.85, on_step=stop, **SMALL)
    assert api.export(run, tmp_path / "a", "merged").rows > 0
    run = api.train(MODEL, ROWS, run, valid=0.85, resume=True, **SMALL)
    assert not run.interrupted and not stored.parent.exists()
    exported = api.export(run.last, tmp_path / "b", "merged", type="f32")
    assert exported.export_loss == pytest.approx(run.valid_loss_after, abs=1e-4)


def test_a_stopped_run_that_overwrites_another_means_its_own_adapter(api, kept, tmp_path):
    def stop(_):
        raise api.Stop

    old = api.train(MODEL, ROWS, tmp_path, valid=ROWS, **SMALL)
    new = api.train(MODEL, ROWS[1:], tmp_path, valid=ROWS, overwrite=True, on_step=stop, **SMALL)
    assert api.evaluate(old, ROWS).loss == pytest.approx(old.valid_loss_after, abs=1e-4)
    assert api.evaluate(new, ROWS).loss > old.valid_loss_after + 1e-3
    assert len(kept()) == 4
    assert not api.train(MODEL, ROWS[1:], new, valid=ROWS, resume=True, **SMALL).interrupted
    assert len(kept()) == 2


def test_a_run_reaches_its_best_and_its_last_adapter(api, tmp_path):
    other = [{"text": f"{number} zebras quiz {977 * number}"} for number in range(6)]
    options = {"train_embeddings": True, "eval_every": 4, "steps": 40, "lr": 2e-2, "threads": 1}
    run = api.train(MODEL, ROWS, tmp_path, valid=other, **options)
    meant, best, last = (api.evaluate(each, other).loss for each in (run, run.best, run.last))
    assert meant == best == pytest.approx(run.best_valid_loss, abs=1e-4)
    assert best < last == pytest.approx(run.valid_loss_after, abs=1e-4)


def test_template_kwargs_are_a_dict_and_reasoning_comes_apart(api, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<think>' if add_generation_prompt and mood.deep is true }}{# </think> #}"
    )
    for deep in (True, False):
        with api.load(MODEL, chat_template=template, chat_template_kwargs={"mood": {"deep": deep}}) as model:
            answer = model.generate("Hi", seed=1, max_tokens=4)
        assert (bool(answer.reasoning), bool(answer.text)) == (deep, not deep)


def test_a_tune_answers_with_its_system_message_unless_told_otherwise(api, tmp_path):
    run = api.train(MODEL, ROWS, tmp_path, system="Be brief.", thinking=False, **SMALL)
    assert json.loads((tmp_path / "run.json").read_text())["thinking"] is False
    options = {"seed": 1, "max_tokens": 4}
    with api.load(run, threads=1) as tuned, api.load(run, system=False, threads=1) as bare:
        answer = tuned.generate("Hi", **options)
        assert answer == tuned.generate([{"role": "user", "content": "Hi"}], **options)
        assert answer == bare.generate("Hi", system="Be brief.", **options)
        assert answer != bare.generate("Hi", **options)


def test_export_measures_on_rows_that_came_from_an_iterable(api, temper, rows_file, tmp_path):
    run = api.train(MODEL, (row for row in ROWS), tmp_path / "run", valid=ROWS[:5], **SMALL)
    exported = api.export(run, tmp_path / "merged", "merged", type="f32")
    assert exported.rows == 5
    assert exported.export_loss == pytest.approx(run.valid_loss_after, abs=1e-4)
    assert api.evaluate(exported, ROWS[:5]).loss == pytest.approx(exported.export_loss, abs=1e-5)
    wanted = json.loads(temper("eval", run.path, rows_file, "--json").stdout)
    assert dataclasses.asdict(api.evaluate(run, rows_file)) == wanted
    assert api.export(run, tmp_path / "a.gguf", "gguf-lora", check=False).export_loss is None
    for_mlx = api.export(run, tmp_path / "mlx", "mlx-lora", check=False)
    assert api.evaluate(for_mlx, ROWS[:5]).loss == pytest.approx(run.valid_loss_after, abs=1e-4)


def test_a_refused_run_changes_nothing_and_a_replaced_one_loses_its_rows(api, kept, tmp_path):
    def files():
        return {path: path.read_bytes() for path in [*tmp_path.rglob("*"), *kept()] if path.is_file()}

    with pytest.raises(api.UsageError):
        api.train(MODEL, ROWS, tmp_path / "a/b", lr=-1)
    assert not list(tmp_path.iterdir()) and not kept()
    api.train(MODEL, ROWS, tmp_path, **SMALL)
    before = files()
    for rows in (ROWS, ROWS[1:]):
        with pytest.raises(api.Error, match="not empty"):
            api.train(MODEL, rows, tmp_path, **SMALL)
        assert files() == before
    api.train(MODEL, ROWS[1:], tmp_path, overwrite=True, **SMALL)
    (file,) = kept()
    assert [json.loads(line) for line in file.read_text().splitlines()] == ROWS[1:]


def test_a_job_file_gives_the_paths_and_keywords_override_it(api, rows_file, tmp_path, monkeypatch):
    job = {"model": str(MODEL), "data": str(rows_file), "output": "run", "rslora": True, "shuffle": False}
    (tmp_path / "-job.json").write_text(json.dumps(job))
    monkeypatch.chdir(tmp_path)
    run = api.train("-job.json", steps=1, rslora=False, shuffle=True, target_modules=["q_proj", "v_proj"])
    options = json.loads((tmp_path / "run/run.json").read_text())["options"]
    assert run.path == tmp_path / "run"
    assert (options["rslora"], options["shuffle"]) == (False, True)
    assert options["target_modules"] == ["q_proj", "v_proj"]


def test_rows_may_hold_what_datasets_and_numpy_give(api):
    rows = [{"q": np.str_(r["prompt"]), "a": r["completion"], "n": np.arange(2)} for r in ROWS]
    rows[0]["when"] = datetime.date(2020, 1, 2)
    assert api.evaluate(MODEL, rows, columns={"prompt": "q", "completion": "a"}) == api.evaluate(MODEL, ROWS)


def test_the_nulls_that_arrow_adds_to_a_datasets_rows_are_not_trained(api):
    class Dataset(list):
        features = None

    def row(parameter):
        function = {"name": "f", "parameters": {"properties": {parameter: {"type": "string"}}}}
        return ROWS[0] | {"tools": [{"type": "function", "function": function}]}

    rows = [row("city"), row("day")]
    padded = pyarrow.Table.from_pylist(rows).to_pylist()
    assert api.evaluate(MODEL, Dataset(padded)) == api.evaluate(MODEL, rows) != api.evaluate(MODEL, padded)


@pytest.mark.parametrize(
    ("data", "options", "kind", "message"),
    [
        ("absent.jsonl", {}, "Error", "^absent.jsonl: "),
        ([], {}, "Error", "no rows"),
        ({"train": ROWS}, {}, "Error", "row 1 is a str"),
        ([ROWS[0], {"text": b"x"}], {}, "Error", "row 2: a bytes has no form"),
        ([{"text": "\ud800"}], {}, "Error", "row 1: .*surrogate"),
        ([ROWS[0], {"text": 3}], {}, "Error", r"\.jsonl:2: "),
        (ROWS, {"rank": 0}, "UsageError", "^--rank: wanted a whole number from 1 to 1024, got '0'$"),
        (ROWS, {"epoch": 1}, TypeError, "the nearest is 'epochs'"),
        (ROWS, {"shuffle": "false"}, TypeError, "True or False"),
        (ROWS, {"memory_limit": "1KiB"}, "Error", "needs"),
    ],
)
def test_errors_are_exceptions(api, tmp_path, capsys, data, options, kind, message):
    kind = getattr(api, kind) if isinstance(kind, str) else kind
    with pytest.raises(kind, match=message) as caught:
        api.train(MODEL, data, tmp_path / "run", **options)
    assert caught.type is kind
    assert "error:" not in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_errors_have_codes_and_warnings_are_shown(api, model, capsys):
    calls = {
        "not_found": lambda: api.evaluate(MODEL, "absent.jsonl"),
        "out_of_memory": lambda: api.load(MODEL, memory_limit="1KiB"),
        "usage": lambda: model.generate("Hi", top_p=2),
        "too_long": lambda: api.load(MODEL, context=8).generate("Hi " * 20),
    }
    for code, call in calls.items():
        with pytest.raises(api.Error) as caught:
            call()
        assert caught.value.code == pickle.loads(pickle.dumps(caught.value)).code == code
    api.evaluate(MODEL, [ROWS[0] | {"spare": 1}])
    assert re.search(r"^warning: .*keys are not used", capsys.readouterr().err, re.MULTILINE)


@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "died"), (signal.SIGTERM, "interrupted")])
def test_a_run_that_another_process_ends_is_an_error(api, tmp_path, number, message):
    others = children()

    def end(_):
        for child in children() - others:
            child.send_signal(number)

    with pytest.raises(api.Error, match=message):
        api.train(MODEL, ROWS, tmp_path, on_step=end, **SMALL)


def test_training_under_mpirun_is_refused(api, tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(api.Error, match="under mpirun"):
        api.train(MODEL, ROWS, tmp_path, **SMALL)
    monkeypatch.setenv("TEMPER_MPI", "off")
    assert api.train(MODEL, ROWS, tmp_path, **SMALL).steps == 6


def test_answers_are_the_command_lines(model, temper):
    options = {"seed": 5, "max_tokens": 12, "top_k": 40, "system": "-- Be brief."}
    command = ["generate", MODEL, "--adapter", ADAPTER, "-p", "Hi", "--json", *flags(options)]
    chunks = []
    answer = model.generate("Hi", on_text=chunks.append, **options)
    assert dataclasses.asdict(answer) == json.loads(temper(*command).stdout)
    assert "".join(chunks) == answer.text and len(chunks) > 1
    messages = [{"role": "system", "content": options.pop("system")}, {"role": "user", "content": "Hi"}]
    assert model.generate(messages, **options) == answer
    cut = model.generate(messages, stop=["a,b", chunks[-1]], **options)
    assert cut.text == answer.text[: answer.text.index(chunks[-1])]
    assert len(model.generate("Hi", system="", max_tokens=1, seed=5).ids) == 1
    assert model.generate("Hi", max_tokens=1).seed != model.generate("Hi", max_tokens=1).seed


def test_any_text_reaches_the_tokenizer_whole(model, temper):
    pieces = ["\n", "\r", "\0", "go", "sync", "\nsync\n", "{", '"', "\\", "--raw", "é", "\u2028", "🙂", " "]
    draw = random.Random(0)
    for _ in range(20):
        text = "".join(draw.choices(pieces, k=draw.randint(1, 12)))
        ids = json.loads(temper("tokenize", MODEL, "--json", stdin=text).stdout)["ids"]
        assert model.generate(text, raw=True, max_tokens=1).prompt_tokens == len(ids), repr(text)


def test_a_model_stays_loaded_through_errors_and_ctrl_c(api, model):
    def stop(_):
        raise api.Stop

    processes = children()
    wanted = model.generate("Hi", seed=1, max_tokens=8)
    mishaps = [
        (api.UsageError, "--top-p", lambda: model.generate("Hi", top_p=2)),
        (api.UsageError, "list of messages", lambda: model.generate([], raw=True)),
        (api.Error, "the prompt", lambda: model.generate([{"role": "cat"}])),
        (api.Error, "the prompt", lambda: model.generate(None)),
        (api.Error, "context holds 200000", lambda: model.generate("🙂 " * 100_000)),
        (api.Error, "over 16", lambda: model.generate("x" * 2**24)),
        (api.Error, "own callback", lambda: model.generate("Hi", on_text=model.generate, **ENDLESS)),
        (ZeroDivisionError, None, lambda: model.generate("Hi", on_text=lambda _: 1 / 0, **ENDLESS)),
    ]
    for kind, message, call in mishaps:
        with pytest.raises(kind, match=message):
            call()
        assert model.generate("Hi", seed=1, max_tokens=8) == wanted
    assert model.generate("Hi", on_text=stop, **ENDLESS).finish_reason == "interrupt"

    # The timer's thread can only run if the call has released the GIL.
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            model.generate("Hi", **ENDLESS)
    assert model.generate("Hi", seed=1, max_tokens=8) == wanted
    assert children() == processes


def test_threads_take_turns(model):
    def ask(seed):
        return model.generate("Hi", seed=seed, max_tokens=6, on_text=len)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(12))) == list(map(ask, range(12)))


def test_a_models_process_ends_with_it(api):
    others = children()
    closed, dropped, killed = (api.load(MODEL, threads=1) for _ in range(3))
    assert len(children() - others) == 3
    closed.close()
    del dropped
    (last,) = children() - others
    last.kill()
    with pytest.raises(api.Error, match="closed"):
        closed.generate("Hi")
    with pytest.raises(api.Error, match="died|has ended"):
        killed.generate("Hi")
    with pytest.raises(api.Error, match="absent"):
        api.load("./absent")
    assert children() == others


def test_the_log_goes_through_sys_stderr(api):
    with contextlib.redirect_stderr(io.StringIO()) as log:
        api.evaluate(MODEL, [ROWS[0] | {"mood": "fine"}])
    assert re.search("warning: .*mood", log.getvalue())


@pytest.mark.parametrize(
    ("commands", "kinds", "arguments"),
    [
        ("train", ["TrainOptions"], {"output", "dry_run"}),
        ("eval", ["EvaluateOptions"], set()),
        ("export", ["ExportOptions"], {"output", "format"}),
        ("chat generate", ["LoadOptions", "GenerateOptions"], {"prompt"}),
    ],
)
def test_the_typed_keywords_are_the_commands_flags(api, temper, commands, kinds, arguments):
    usage = "".join(temper(command, "--help").stdout for command in commands.split())
    names = re.findall(r"^ +(?:-\w, *)?--(?:no-)?([\w-]+)", usage, re.MULTILINE)
    typed = {name for kind in kinds for name in getattr(api._keywords, kind).__annotations__}
    assert typed == {name.replace("-", "_") for name in names} - {"help", "json"} - arguments


def test_the_command_is_the_program_and_no_torch_is_imported(api):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)

    assert python("-m", "temper", "--version").stdout == f"temper {api.__version__}\n"
    assert python("-m", "temper", "train").returncode == 2
    assert python("-S", "-c", "import temper; print(temper.devices()[-1].id)").stdout == "cpu\n"


def test_the_program_gets_pips_nvidia_libraries(api, tmp_path, monkeypatch):
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/chosen")
    others = children()
    with api.load(MODEL):
        (program,) = children() - others
        path = program.environ()["LD_LIBRARY_PATH"].split(":")
    assert path[:2] == ["/chosen", str(tmp_path / "nvidia/cu13/lib")]
