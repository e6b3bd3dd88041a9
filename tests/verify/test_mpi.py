"""`temper train` under Open MPI's mpirun, against one process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import BUILD, ROOT, tool_is_missing
from safetensors.torch import load_file, save_file

TEMPER = BUILD / "temper"
EMULATE = BUILD / "tests" / "emulation" / "emulate"
TINY = ROOT / "tests" / "fixtures" / "tiny_llama"
DEVICE = os.environ.get("TEMPER_DEVICE", "cpu")
ROUNDING = 1e-4 if DEVICE == "cpu" else 3e-2
ENVIRONMENT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "TEMPER_DEVICE": DEVICE}
# What mpirun waits before it signals the ranks that are left, and again before it kills them.
GRACE = "OMPI_MCA_odls_base_sigkill_timeout"
ENVIRONMENT[GRACE] = "0"
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]


def text(model=TINY / "model", data=TINY / "rows.jsonl", **changes):
    """Six rows in steps of four and two, so that some of four ranks have none in every other step."""
    options = {
        "valid": 0.25,
        "batch_size": 4,
        "lr": 3e-3,
        "dropout": 0.1,
        "steps": 12,
        "eval_every": 4,
    } | changes
    return [model, data, *(f"--{key.replace('_', '-')}={value}" for key, value in options.items())]


def steady(steps=10**6):
    """With a constant rate, a shorter run has the same first steps."""
    return text(steps=steps, eval_every=0, warmup=0, schedule="constant", lr=1e-5)


SHORT = text()


@pytest.fixture(scope="session", autouse=True)
def mpi():
    if not shutil.which("mpirun"):
        tool_is_missing("no mpirun: install Open MPI")


def ranks(count, *arguments, program=TEMPER):
    return ["-n", count, program, "train", *arguments]


def start(*command, **variables):
    env = os.environ | ENVIRONMENT | variables
    return subprocess.Popen(
        map(str, command),
        env=env,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(job, status=0):
    try:
        output, errors = job.communicate(timeout=120)
    finally:
        job.terminate()
    assert job.returncode == status or (status is None and job.returncode != 0), errors
    return output, errors


def mpirun(*command, status=0, **variables):
    return finish(start(*MPIRUN, *command, **variables), status)


def alone(*arguments):
    return finish(start(TEMPER, "train", *arguments))


def metrics(run):
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def assert_same_steps(ours, theirs):
    for key in ("step", "tokens", "targets", "lr", "loss", "grad_norm"):
        assert [each[key] for each in ours] == pytest.approx([each[key] for each in theirs], rel=ROUNDING), (
            key
        )


def assert_same_run(run, reference):
    assert_same_steps(metrics(run), metrics(reference))
    ours, theirs = (json.loads((each / "run.json").read_text())["result"] for each in (run, reference))
    for key in ("valid_loss_before", "valid_loss_after", "best_valid_loss"):
        assert ours[key] == (theirs[key] and pytest.approx(theirs[key], rel=ROUNDING))
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (run, reference))
    ours, theirs = (torch.cat([each[key].flatten() for key in sorted(each)]) for each in (ours, theirs))
    assert (ours - theirs).norm() < 10 * ROUNDING * theirs.norm()


def plan_of(run):
    return json.loads((run / "run.json").read_text())["plan"]


def saved_step(run):
    state = load_file(run / "checkpoints" / "last.safetensors")["state.json"]
    return json.loads(state.numpy().tobytes())["progress"]["step"]


def process_of(job, rank):
    children = subprocess.run(["pgrep", "-P", str(job.pid)], capture_output=True, text=True).stdout.split()
    wanted = f"OMPI_COMM_WORLD_RANK={rank}".encode()
    (found,) = [
        int(pid) for pid in children if wanted in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    ]
    return found


@pytest.fixture
def under_way():
    """Starts an endless run, and returns once it has taken five more steps."""
    jobs = []

    def begin(run, count, *options, grace=0, command=None):
        before = len(metrics(run))
        launcher = [*MPIRUN, "-n", count] if count > 1 else []
        command = command or [TEMPER, "train", *steady()]
        jobs.append(start(*launcher, *command, "-o", run, "--resume", *options, **{GRACE: str(grace)}))
        while len(metrics(run)) < before + 5:
            assert jobs[-1].poll() is None, jobs[-1].stderr.read()
            time.sleep(0.01)
        return jobs[-1]

    yield begin
    for job in jobs:
        job.terminate()


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run = tmp_path_factory.mktemp("one") / "run"
    alone(*SHORT, "-o", run)
    return run


def assert_continues_one_curve(run, tmp_path):
    taken = metrics(run)
    alone(*steady(len(taken)), "-o", tmp_path / "unbroken")
    assert_same_steps(taken, metrics(tmp_path / "unbroken"))


@pytest.mark.parametrize("count", [2, 4])
def test_any_number_of_ranks_trains_the_same_language_model(one_process, tmp_path, count):
    output, errors = mpirun(*ranks(count, *SHORT, "-o", tmp_path, "--json"))
    assert_same_run(tmp_path, one_process)
    assert json.loads(output)["steps"] == 12  # one line, from one rank
    assert errors.count("Saved the adapter") == errors.count("warning:") == 1
    assert f"Ranks: {count} on 1 machine" in errors
    assert plan_of(tmp_path)["ranks"] == count
    assert all(each["exchange_s"] > 0 for each in metrics(tmp_path))


def test_gradients_of_several_pieces_with_more_ranks_than_rows(tmp_path):
    options = [*text(steps=3, batch_size=2, rank=1024, lr=1e-3), "--train-embeddings"]
    alone(*options, "-o", tmp_path / "one")
    _, errors = mpirun(*ranks(3, *options, "-o", tmp_path / "three"))
    assert_same_run(tmp_path / "three", tmp_path / "one")
    assert "1 of 3 are idle" in errors
    assert int(re.search(r"Training (\d+) parameters", errors)[1]) > 2**20


def apart(tmp_path, *arguments, others=1):
    """As on machines that share no disk: `run` is another folder for rank 0 than for the others."""
    for name in ("first", "second"):
        (tmp_path / name).mkdir(exist_ok=True)
    first = ["-wdir", tmp_path / "first", *ranks(1, *arguments, "-o", "run")]
    return [*first, ":", "-wdir", tmp_path / "second", *ranks(others, *arguments, "-o", "run")]


@pytest.mark.parametrize(("name", "others"), [("zimage", 1), ("flux", 2)])
def test_image_models_and_ranks_that_cannot_see_the_folder(pipelines, tmp_path, name, others):
    import image_reference

    for folder in ("data", "valid"):
        image_reference.draw_shapes(tmp_path / folder)
    options = [
        pipelines[name],
        tmp_path / "data",
        "--valid",
        tmp_path / "valid",
        "--resolution",
        32,
        "--rank",
        4,
    ]
    options += ["--max-length", 24, "--lr", 3e-3, "--steps", 4, "--batch-size", 2, "--caption-dropout", 0.5]
    options += ["--sample-prompt", "a red circle", "--sample-size", 32, "--sample-steps", 1, "--ema", 0.5]
    alone(*options, "-o", tmp_path / "one")
    mpirun(*apart(tmp_path, *options, others=others))
    assert_same_run(tmp_path / "first" / "run", tmp_path / "one")
    assert sorted(os.listdir(tmp_path / "first/run/samples")) == sorted(os.listdir(tmp_path / "one/samples"))
    assert os.listdir(tmp_path / "second") == []


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_released_checkpoint_reaches_ranks_that_cannot_see_it(tmp_path, optimizer):
    options = [*text(steps=13, lr=0.01, dropout=0, eval_every=3, rank=1, optimizer=optimizer), "--resume"]
    for run in (tmp_path / "one", tmp_path / "first" / "run"):
        (run / "checkpoints").mkdir(parents=True)
        shutil.copy(
            TINY.parent / f"checkpoints/version_1_{optimizer}.safetensors",
            run / "checkpoints/last.safetensors",
        )
    alone(*options, "-o", tmp_path / "one")
    assert "Resuming after step 7" in mpirun(*apart(tmp_path, *options))[1]
    assert_same_run(tmp_path / "first" / "run", tmp_path / "one")
    assert os.listdir(tmp_path / "second") == []


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
def test_ranks_share_an_emulated_gpus_memory():
    program = [EMULATE, "nvidia", "train", *text(steps=2), "--dry-run"]
    _, errors = mpirun("-n", 2, *program, TEMPER_EMULATED_MEMORY=str(2**30))
    assert "2 ranks share cuda:0, so each has a --memory-limit of 486 MiB" in errors
    assert "Gradients are summed through the host (rank 0: it shares cuda:0)" in errors


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="it finds a rank's process in /proc")
class TestStopping:
    def test_a_signal_to_any_rank_saves_and_any_number_resumes(self, under_way, tmp_path):
        run = tmp_path / "run"
        for count, rank in [(2, 1), (3, 0), (1, None), (2, 0)]:
            job = under_way(run, count)
            os.kill(job.pid if rank is None else process_of(job, rank), signal.SIGTERM)
            _, errors = finish(job, 130)
            assert saved_step(run) == len(metrics(run))
            assert f"--resume continues from step {saved_step(run)}" in errors
        assert "the number of ranks was 1 and is now 2" in errors
        assert_continues_one_curve(run, tmp_path)

    def test_ctrl_c_on_the_launcher_saves(self, under_way, tmp_path):
        job = under_way(tmp_path / "run", 2, grace=3)
        job.send_signal(signal.SIGINT)
        finish(job, None)
        assert saved_step(tmp_path / "run") == len(metrics(tmp_path / "run"))
        assert (tmp_path / "run" / "adapter_model.safetensors").exists()

    @pytest.mark.parametrize(("dead", "options"), [(1, []), (0, ["--save-every", 2])])
    def test_a_dead_rank_ends_the_job_with_a_checkpoint(self, under_way, tmp_path, dead, options):
        run = tmp_path / "run"
        job = under_way(run, 2, *options, grace=3 if dead else 0)
        os.kill(process_of(job, dead), signal.SIGKILL)
        finish(job, None)
        assert saved_step(run) >= len(metrics(run)) - (0 if dead else 2)
        job = under_way(run, 1)
        job.terminate()
        assert "Resuming after step" in finish(job, 130)[1]
        assert_continues_one_curve(run, tmp_path)


def emulated(chip, *arguments, **variables):
    """A rank's command. Each has an AMD GPU of its own, but they must share the NVIDIA one."""
    usual = (
        {"TEMPER_NCCL": "always"} if chip == "nvidia" else {"TEMPER_EMULATED_AMD_GPUS": ",".join([chip] * 3)}
    )
    return [
        "env",
        *(f"{key}={value}" for key, value in (usual | variables).items()),
        EMULATE,
        chip,
        "train",
        *arguments,
    ]


def one_each(*commands):
    return [word for command in commands for word in (":", "-n", 1, *command)][1:]


@pytest.fixture(scope="module")
def short_rows(tmp_path_factory):
    """Emulated steps are slow. The rows are of one length, so that one graph is replayed."""
    file = tmp_path_factory.mktemp("short") / "rows.jsonl"
    file.write_text(
        "".join(json.dumps({"text": " ".join(row)}) + "\n" for row in ("abc", "bca", "cab", "cba"))
    )
    return file


@pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
class TestOnEmulatedGpus:
    """With the stand-ins for NCCL and RCCL. A step has a sum for each of two layers, after one on trial."""

    @pytest.fixture(autouse=True)
    def options(self, short_rows):
        self.options = lambda steps, **changes: text(
            data=short_rows, steps=steps, valid=0, eval_every=0, warmup=0, schedule="constant", **changes
        )

    def assert_saved_what_the_host_would(self, run, tmp_path):
        """Two ranks' sums have only one order, so the bits are the same."""
        assert saved_step(run) == len(metrics(run))
        options = [*self.options(saved_step(run)), "--save-every", 100, "-o", tmp_path / "host"]
        mpirun("-n", 2, *emulated("nvidia", *options, TEMPER_NCCL="off"))
        ours, theirs = (load_file(each / "checkpoints/last.safetensors") for each in (run, tmp_path / "host"))
        assert ours.keys() == theirs.keys()
        assert {key for key in ours if not torch.equal(ours[key], theirs[key])} <= {"digest", "state.json"}

    def test_ranks_of_unlike_plans_and_an_idle_one_get_the_hosts_sums_during_the_backward_pass(
        self, tmp_path
    ):
        """Steps of three rows and one, so two ranks are idle in every other."""
        options = [*self.options(3, batch_size=3), "--train-embeddings"]
        plans = [[], ["--recompute", "full"], []]
        log = tmp_path / "sums"
        for name, variables in [
            ("host", {"TEMPER_NCCL": "off"}),
            ("rccl", {"TEMPER_EMULATED_NCCL_LOG": log}),
        ]:
            variables["TEMPER_EMULATED_ROCM"] = "6.4"  # no graphs, after which the sums would start
            commands = [
                emulated("gfx942", *options, *plan, "-o", tmp_path / name, **variables) for plan in plans
            ]
            _, errors = mpirun(*one_each(*commands))
        assert "Gradients are summed on the GPUs, by RCCL 2.27.5" in errors
        assert [plan_of(tmp_path / name)["exchange"] for name in ("host", "rccl")] == ["host", "RCCL 2.27.5"]
        assert_same_run(tmp_path / "rccl", tmp_path / "host")
        assert all(each["exchange_s"] > 0 for each in metrics(tmp_path / "rccl"))
        # In step 3, the first layer still had no gradient when the second's sum started.
        for rank in range(3):
            zeros = [line.split()[1] for line in Path(f"{log}{rank}").read_text().splitlines()]
            assert zeros[6:] == ["1", "0", "0"]

    def test_an_image_model_with_two_micro_batches_on_one_rank(self, pipelines, tmp_path):
        import image_reference

        image_reference.draw_shapes(tmp_path / "data")
        options = [
            pipelines["zimage"],
            tmp_path / "data",
            "--resolution",
            32,
            "--rank",
            4,
            "--max-length",
            24,
        ]
        options += ["--lr", 3e-3, "--steps", 2, "--batch-size", 3, "--valid", 0]
        for setting in ("off", "always"):
            mpirun("-n", 2, *emulated("nvidia", *options, "-o", tmp_path / setting, TEMPER_NCCL=setting))
        assert_same_run(tmp_path / "always", tmp_path / "off")

    @pytest.mark.parametrize(
        ("variables", "reason"),
        [
            ({"TEMPER_NCCL": "/absent/librccl.so"}, "RCCL cannot be used (/absent/librccl.so"),
            ({"TEMPER_EMULATED_NCCL_FAULT": "join"}, "RCCL 2.27.5 cannot join the ranks"),
            ({"TEMPER_EMULATED_NCCL_FAULT": "wrong:1"}, "RCCL 2.27.5 gave a wrong sum"),
        ],
    )
    def test_all_fall_back_with_one(self, tmp_path, variables, reason):
        options = [*self.options(1), "-o", tmp_path]
        _, errors = mpirun(*one_each(emulated("gfx942", *options), emulated("gfx942", *options, **variables)))
        (line,) = [line for line in errors.splitlines() if "are summed" in line]
        assert line.startswith(
            f"warning: gradients are summed through the host, which is slower: rank 1: {reason}"
        )
        assert plan_of(tmp_path)["exchange"] == "host"

    def test_insisting_allows_no_fallback(self, tmp_path):
        options = [*self.options(1), "-o", tmp_path]
        _, errors = mpirun(*one_each(emulated("nvidia", *options), emulated("gfx942", *options)), status=1)
        assert "TEMPER_NCCL=always, but rank 1: it has RCCL 2.27.5, and rank 0 has NCCL 2.27.5" in errors

    @pytest.mark.parametrize(
        ("fault", "complaint"),
        [("gpu", "illegal memory access"), ("network", "cannot finish a sum: a network error")],
    )
    def test_a_failure_in_a_sum_leaves_a_checkpoint_that_resumes(self, tmp_path, fault, complaint):
        """In the last sum of step 4, by when graphs are replayed."""
        options = [*self.options(5), "--save-every", 100, "--resume", "-o", tmp_path / "run"]
        failing = emulated("nvidia", *options, TEMPER_EMULATED_NCCL_FAULT=f"{fault}:9")
        _, errors = mpirun(*one_each(emulated("nvidia", *options), failing), status=1)
        (line,) = [line for line in errors.splitlines() if line.startswith("error:")]
        assert line.startswith("error: rank 1: ")
        assert complaint in line
        assert saved_step(tmp_path / "run") == 3
        assert "Resuming after step 3" in mpirun("-n", 2, *emulated("nvidia", *options))[1]
        self.assert_saved_what_the_host_would(tmp_path / "run", tmp_path)

    @pytest.mark.parametrize(
        ("rank", "sent", "status"),
        [(0, signal.SIGTERM, 130), (1, signal.SIGTERM, 130), (1, signal.SIGKILL, None)],
    )
    def test_a_signal_while_the_other_rank_waits_in_a_sum(self, under_way, tmp_path, rank, sent, status):
        command = emulated("nvidia", *self.options(10**6))
        job = under_way(tmp_path / "run", 2, grace=0 if status else 1, command=command)
        process = process_of(job, rank)
        for each, seconds in [(signal.SIGSTOP, 0.5), (sent, 0), *([(signal.SIGCONT, 0)] if status else [])]:
            os.kill(process, each)
            time.sleep(seconds)
        finish(job, status)
        self.assert_saved_what_the_host_would(tmp_path / "run", tmp_path)


def test_ranks_that_disagree_are_refused(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text((TINY / "rows.jsonl").read_text().replace("kettle", "cattle").replace("Hi", "Ho"))
    model = shutil.copytree(TINY / "model", tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.norm.weight"] *= 2
    save_file(weights, model / "model.safetensors")
    for theirs, complaints in [
        (text(data=rows, lr=0.5), ["data to train on is not rank 0's", "--lr is 0.5 here and 0.003"]),
        (text(model), ["the model's weights are not rank 0's"]),
        (text(data=tmp_path / "absent.jsonl"), ["absent.jsonl"]),
    ]:
        output = ["-o", tmp_path / "run"]
        _, errors = mpirun(*ranks(2, *SHORT, *output), ":", *ranks(1, *theirs, *output), status=1)
        (line,) = [line for line in errors.splitlines() if line.startswith("error:")]
        assert line.startswith("error: rank 2: ")
        assert all(each in line for each in complaints), line
        assert not (tmp_path / "run").exists()


def test_rank_0_alone_judges_the_folder(one_process):
    before = metrics(one_process)
    _, errors = mpirun(*ranks(2, *SHORT, "-o", one_process), status=1)
    assert errors.count("error:") == errors.count("the folder is not empty") == 1
    output, errors = mpirun(*ranks(2, *SHORT, "-o", one_process, "--resume", "--json"))
    assert json.loads(output)["steps"] == 12
    assert errors.count("is finished already") == 1
    assert metrics(one_process) == before


def test_a_dry_run_plans_for_one_ranks_share():
    whole, shared = alone(*SHORT, "--dry-run", "--json"), mpirun(*ranks(2, *SHORT, "--dry-run", "--json"))
    assert json.loads(shared[0])["micro_batch_tokens"] < json.loads(whole[0])["micro_batch_tokens"]


def test_the_plug_in_is_found_when_installed_and_missed_clearly(tmp_path):
    program = tmp_path / "bin" / "temper"
    program.parent.mkdir()
    shutil.copy(TEMPER, program)
    command = ranks(2, *SHORT, "-o", tmp_path / "run", program=program)
    _, errors = mpirun(*command, status=1)
    assert "2 processes were launched, but there is no temper-mpi.so" in errors
    assert not (tmp_path / "run").exists()
    mpirun(*ranks(1, *SHORT, "-o", tmp_path / "single", program=program))

    subprocess.run(["cmake", "--install", BUILD, "--prefix", tmp_path, "--component", "mpi"], check=True)
    assert "Ranks: 2" in mpirun(*command)[1]


def test_another_mpis_launcher_is_refused_unless_runs_are_to_be_apart(tmp_path):
    command = [TEMPER, "train", *SHORT, "-o", tmp_path / "run"]
    assert "2 processes were launched, but MPI has joined 1" in finish(start(*command, PMI_SIZE="2"), 1)[1]
    assert not (tmp_path / "run").exists()
    mpirun(*apart(tmp_path, *SHORT), TEMPER_MPI="off")
    assert len(metrics(tmp_path / "first" / "run")) == len(metrics(tmp_path / "second" / "run")) == 12


def test_the_program_itself_needs_no_mpi():
    listing = ["ldd"] if shutil.which("ldd") else ["otool", "-L"]
    for file, linked in [(TEMPER, False), (BUILD / "temper-mpi.so", True)]:
        assert ("libmpi" in subprocess.run([*listing, file], capture_output=True, text=True).stdout) == linked
