"""Whole runs of `temper train` on images, with tiny pipelines."""

import json
import os
import shutil
import signal
import subprocess
import time

import full_pipelines
import image_reference as theirs
import peft
import pytest
import tiny_pipelines as tiny
import torch
from conftest import BUILD
from PIL import Image
from safetensors.torch import load_file, save_file

DEVICE = os.environ.get("TEMPER_DEVICE", "cpu")
SMALL = ["--resolution", 32, "--max-length", 24, "--rank", 4, "--lr", 3e-3]
SAMPLE = ["--sample-prompt", "a red circle", "--sample-size", 32, "--sample-steps", 2, "--sample-seed", 3]


@pytest.fixture
def data(tmp_path):
    theirs.draw_shapes(tmp_path / "data")
    return tmp_path / "data"


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def files_in(run):
    return {str(file.relative_to(run)) for file in run.rglob("*") if file.is_file()}


def contents_of(run):
    return {(file, (run / file).read_bytes()) for file in files_in(run) - {".lock"}}


def refusal(temper, *arguments):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        temper(*arguments)
    assert failure.value.returncode in (1, 2)
    return failure.value.stderr


@pytest.fixture(scope="module")
def trained_vae(tmp_path_factory):
    """A random VAE does not give an image back, so nothing could be seen through it."""
    images = theirs.draw_shapes(tmp_path_factory.mktemp("vae") / "data")
    torch.manual_seed(0)
    config = tiny.tiny_vae(block_out_channels=(8, 16, 16, 16), layers_per_block=1, norm_num_groups=2).config
    vae = type(tiny.tiny_vae()).from_config(config)
    wanted = images.permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.Adam(vae.parameters(), 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=150)
    for _ in range(150):
        latents = vae.encode(wanted).latent_dist
        blurred = latents.sample() + 0.3 * latents.mean.std().detach() * torch.randn_like(latents.mean)
        torch.nn.functional.mse_loss(vae.decode(blurred).sample, wanted).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    vae.register_to_config(
        scaling_factor=1 / latents.mean.std().item(), shift_factor=latents.mean.mean().item()
    )
    return vae


@pytest.mark.parametrize("name", ["zimage", "flux"])
def test_a_tiny_model_learns_three_images(temper, trained_vae, tmp_path, name):
    images = theirs.draw_shapes(tmp_path / "data")
    model = tiny.make_tiny_pipeline(name, tmp_path / "model", head_size=32 if name == "zimage" else 64)
    shutil.rmtree(model / "vae")
    trained_vae.save_pretrained(model / "vae")
    prompts = [word for caption in theirs.SHAPES for word in ("--sample-prompt", caption)]
    temper("train", model, tmp_path / "data", "-o", tmp_path / "run", "--resolution", 32, "--max-length", 16,
           "--rank", 32, "--lr", 4e-3, "--schedule", "cosine", "--warmup", 20, "--steps", 500,
           "--batch-size", 3, "--caption-dropout", 0, "--timesteps", "shift", *prompts, "--sample-size", 32,
           "--sample-steps", 8, "--sample-guidance", 0 if name == "zimage" else 1, "--device", DEVICE,
           "--threads", 1)  # fmt: skip
    before, after = (
        torch.stack([theirs.pixels(tmp_path / f"run/samples/step_{step:06}_{i}.png") for i in (1, 2, 3)])
        for step in (0, 500)
    )
    sheet = torch.cat([torch.cat(list(row), 1) for row in (images, before, after)])
    Image.fromarray(sheet.byte().numpy()).save(tmp_path / "sheet.png")
    distances = (after[:, None] - images[None]).abs().mean((2, 3, 4))
    print(
        f"{name}: bytes differ by {(before - images).abs().mean():.1f}, then by {distances.diag().tolist()}"
    )
    assert distances.argmin(1).tolist() == [0, 1, 2]
    assert distances.diag().max() < 0.5 * (before - images).abs().mean()


@pytest.mark.parametrize("chip", ["apple", "gfx942"])
@pytest.mark.parametrize("name", ["zimage", "flux"])
def test_training_follows_the_cpu_in_emulation(temper, emulate, data, tmp_path, name, chip):
    narrow = dict(block_out_channels=(8, 8, 16, 16), layers_per_block=1, norm_num_groups=2)
    model = tiny.make_tiny_pipeline(name, tmp_path / "model", vae=narrow)
    train = ["train", model, data, *SMALL, "--steps", 2, "--caption-dropout", 0]
    temper(*train, "-o", tmp_path / "cpu", "--device", "cpu")
    done = emulate(chip, *train, "-o", tmp_path / "gpu")
    assert "bf16" in done.stderr
    assert "self-check" not in done.stderr
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=2**-5)


@pytest.mark.skipif(DEVICE == "cpu", reason="TEMPER_DEVICE names no GPU")
@pytest.mark.parametrize(("name", "gib"), [("zimage", 8), ("flux", 12)])
def test_a_full_size_run_in_nf4_fits(temper, pipelines, tmp_path, name, gib):
    model = shutil.copytree(pipelines[name], tmp_path / name)
    for part in full_pipelines.parts(name):
        full_pipelines.save_part(name, part, model / part)
    data = tmp_path / "data"
    theirs.draw_shapes(data, 1024)
    for words, size in enumerate([(1536, 1024), (1024, 1400), (1920, 1080)], 1):
        Image.open(data / "red.png").resize(size).save(data / f"{words}.jpg")
        (data / f"{words}.txt").write_text(" ".join(tiny.CAPTIONS[: 2 * words]))
    flags = f"--steps 6 --quantize nf4 --memory-limit {gib}GiB --sample-prompt cat --sample-steps 2 --json"
    if name == "zimage":  # as Turbo trains
        shapes = {f"attention.{name}": (3840, 3840) for name in ("to_q", "to_k", "to_v", "to_out.0")}
        shapes |= {f"feed_forward.w{i}": (10240, 3840)[:: -1 if i == 2 else 1] for i in (1, 2, 3)}
        helper = {
            f"diffusion_model.layers.{layer}.{module}.lora_{matrix}.weight": torch.zeros(shape).half()
            for layer in range(30)
            for module, (out, width) in shapes.items()
            for matrix, shape in dict(A=(64, width), B=(out, 64)).items()
        }
        save_file(helper, tmp_path / "helper.safetensors")
        flags += f" --helper-adapter {tmp_path}/helper.safetensors"
    done = temper("train", model, data, "-o", tmp_path / "run", *flags.split(), "--device", DEVICE)
    peak = json.loads(done.stdout)["peak_bytes"] / 2**30
    print(f"{done.stderr}{name}: peak of {peak:.2f} GiB")
    assert peak <= gib
    assert Image.open(tmp_path / "run/samples/step_000006_1.png").size == (1024, 1024)


def test_a_killed_run_resumes_byte_for_byte(temper, pipelines, data, tmp_path):
    Image.open(data / "red.png").resize((96, 48)).save(data / "wide.JPG")
    (data / "wide.txt").write_text(" ".join(tiny.CAPTIONS[:3]))
    train = ["train", pipelines["zimage"], data, "--resolution", "32,64", "--steps", 60, "--batch-size", 2,
             "--caption-dropout", 0.3, "--ema", 0.9, "--optimizer", "adamw8bit", "--valid", 0.25,
             "--eval-every", 25, "--save-every", 20, *SAMPLE, "--sample-every", 20, "--device", DEVICE,
             "--portable", "--threads", 1]  # fmt: skip
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    temper(*train, "-o", whole)
    for marker in ("cache", "checkpoints/last.safetensors"):
        with subprocess.Popen([*map(str, [BUILD / "temper", *train, "-o", broken, "--resume"])]) as process:
            while not (broken / marker).exists() and process.poll() is None:
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    for file in files_in(whole) - {".lock"}:  # as if a kill had come while each was being written
        (broken / file).parent.mkdir(exist_ok=True)
        (broken / f"{file}.4181-13.tmp").write_text("half")

    (data / "red.txt").write_text("a red disc")
    assert "data" in refusal(temper, *train, "-o", broken, "--resume")
    (data / "red.txt").write_text("a red circle")
    log = temper(*train, "-o", broken, "--resume").stderr
    assert "Resuming after step" in log
    assert "Encoding" not in log
    assert losses(broken) == losses(whole)
    assert files_in(broken) == files_in(whole)
    assert {"steps/step_000040.safetensors", "samples/step_000060_1.png"} < files_in(whole)
    assert not (whole / "cache").exists()
    for file in files_in(whole):
        if file.endswith((".png", ".safetensors")) and not file.startswith("checkpoints"):
            assert (broken / file).read_bytes() == (whole / file).read_bytes(), file

    (broken / "cache").mkdir()  # as if it had come just after the last file
    (broken / "cache/picture-0.safetensors").touch()
    assert "finished already" in temper(*train, "-o", broken, "--resume").stderr
    assert files_in(broken) == files_in(whole)


def test_the_result_is_the_moving_average(temper, pipelines, data, tmp_path):
    def adapter(name, *flags, rate=3e-3):
        options = [*SMALL[:-1], rate, *flags, "--device", DEVICE, "--portable"]
        temper("train", pipelines["flux"], data, "-o", tmp_path / name, *options)
        return load_file(tmp_path / name / "adapter_model.safetensors")

    values = [adapter("0", "--steps", 1, rate=0), adapter("1", "--steps", 1), adapter("2", "--steps", 2)]
    for key, average in adapter("average", "--steps", 2, "--ema", 0.75).items():
        first, second, third = (each[key] for each in values)
        assert torch.allclose(average, first.lerp(second, 0.25).lerp(third, 0.25), atol=1e-6), key


def test_an_overwritten_run_keeps_its_samples_until_the_new_one_is_done(temper, pipelines, data, tmp_path):
    run = tmp_path / "run"
    train = [
        "train",
        pipelines["zimage"],
        data,
        "-o",
        run,
        *SMALL,
        *SAMPLE,
        "--device",
        DEVICE,
        "--threads",
        1,
    ]
    temper(*train, "--steps", 3, "--save-every", 2)
    old = contents_of(run)
    train += ["--steps", 40, "--seed", 1, "--overwrite"]
    with subprocess.Popen([*map(str, [BUILD / "temper", *train])]) as process:
        while not (run / "new_run/samples/step_000000_1.png").exists() and process.poll() is None:
            time.sleep(0.001)
        process.terminate()
    assert process.returncode == 130
    assert old < contents_of(run)

    assert "Resuming after step" in temper(*train, "--resume").stderr
    assert len(losses(run)) == 40
    assert {file for file in files_in(run) if "/" in file} == {f"samples/step_{n:06}_1.png" for n in (0, 40)}


def test_a_helper_is_in_the_base_for_training_but_not_for_samples(temper, data, tmp_path):
    model = tiny.make_tiny_pipeline("zimage", tmp_path / "Z-Image-Turbo", torch.float32)
    pipeline = tiny.load_pipeline(model)
    tuned = theirs.with_random_lora(pipeline.transformer, lambda name: name.startswith("layers."), r=6)
    state = peft.get_peft_model_state_dict(tuned)
    helper = tmp_path / "helper.safetensors"
    save_file({key.replace("base_model.model", "diffusion_model"): state[key] for key in state}, helper)
    tuned.merge_and_unload()
    pipeline.save_pretrained(tmp_path / "merged")

    train = [data, *SMALL, "--steps", 4, "--device", DEVICE]
    helped = temper("train", model, *train, "-o", tmp_path / "a", "--helper-adapter", helper, *SAMPLE)
    assert "warning" not in helped.stderr
    temper("train", tmp_path / "merged", *train, "-o", tmp_path / "b")
    temper("train", model, *train, "-o", tmp_path / "c", "--helper-adapter", "none")
    assert losses(tmp_path / "a") == pytest.approx(
        losses(tmp_path / "b"), rel=1e-4 if DEVICE == "cpu" else 1e-3
    )
    assert losses(tmp_path / "a") != pytest.approx(losses(tmp_path / "c"), rel=1e-3)
    for source, step in ((model, 0), (tmp_path / "a", 4)):
        temper("image", source, "-p", "a red circle", "--size", 32, "--steps", 2, "--seed", 3,
               "-o", tmp_path / f"{step}.png", "--device", DEVICE)  # fmt: skip
        sample = theirs.pixels(tmp_path / f"a/samples/step_{step:06}_1.png")
        assert (sample - theirs.pixels(tmp_path / f"{step}.png")).abs().mean() < (
            0.02 if DEVICE == "cpu" else 1.3
        )


def test_turbo_is_known_in_the_hubs_cache_and_de_turbo_is_not_distilled(temper, pipelines, tmp_path):
    def steps(folder):
        shutil.copytree(pipelines["zimage"], tmp_path / folder)
        flags = ["-p", "a cat", "--size", 16, "-o", tmp_path / "a.png", "--overwrite", "--json"]
        return json.loads(temper("image", tmp_path / folder, *flags).stdout)["steps"]

    assert steps("models--Tongyi-MAI--Z-Image-Turbo/snapshots/0123abcd") == 8
    assert steps("Z-Image-De-Turbo") == 30


def test_every_name_of_a_runs_adapter_gives_one_image(temper, pipelines, data, tmp_path):
    model, run = pipelines["zimage"], tmp_path / "run"
    temper("train", model, data, "-o", run, *SMALL, "--alpha", 32, "--steps", 3, "--trigger", "ohwx")

    def image(prompt, *source):
        flags = ["--size", 32, "--steps", 2, "--seed", 1, "-o", tmp_path / "a.png", "--overwrite"]
        temper("image", *source, "-p", prompt, *flags)
        return theirs.pixels(tmp_path / "a.png")

    wanted = image("[trigger] cat", run)
    assert image("ohwx cat", model, "--adapter", run / "adapter_model.safetensors").equal(wanted)
    assert not image("ohwx cat", model).equal(wanted)


def test_training_on_from_a_lora_and_with_chosen_modules(temper, pipelines, data, tmp_path):
    train = [data, *SMALL, "--valid", data, "--json", "--device", DEVICE, "--quantize", "nf4"]
    chosen = ["--only-modules", "transformer.single_", "--skip-modules", "norm,to_k,.0."]
    first = json.loads(
        temper("train", pipelines["flux"], *train, "-o", tmp_path / "a", "--steps", 8, *chosen).stdout
    )
    assert first["valid_loss_after"] < first["valid_loss_before"]
    lora = tmp_path / "a/pytorch_lora_weights.safetensors"
    assert set(load_file(lora)) == {
        f"transformer.single_transformer_blocks.1.{module}.lora_{matrix}.weight"
        for module in ("attn.to_q", "attn.to_v", "proj_mlp", "proj_out")
        for matrix in "AB"
    }
    for start in ([tmp_path / "a"], [pipelines["flux"], "--adapter", lora]):
        again = json.loads(
            temper("train", *start, *train, "-o", tmp_path / "b", "--overwrite", "--steps", 1).stdout
        )
        assert again["valid_loss_before"] == pytest.approx(first["valid_loss_after"], rel=2e-3)


def test_an_ai_toolkit_job_runs_as_it_is(temper, pipelines, data, tmp_path):
    process = dict(
        type="sd_trainer", training_folder=str(tmp_path / "output"), trigger_word="ohwx",
        network=dict(type="lora", linear=4, linear_alpha=4), save=dict(dtype="float16", save_every=2),
        datasets=[dict(folder_path=str(data), caption_ext="txt", caption_dropout_rate=0.05, resolution=[32])],
        train=dict(batch_size=1, steps=3, gradient_checkpointing=True, noise_scheduler="flowmatch",
                   dtype="bf16", optimizer="adamw8bit", lr=1e-4, ema_config=dict(use_ema=True,
                                                                                 ema_decay=0.99)),
        model=dict(name_or_path=str(pipelines["flux"]), is_flux=True, quantize=True),
        sample=dict(sampler="flowmatch", sample_every=2, width=32, height=32,
                    prompts=["[trigger] at night"], seed=42, guidance_scale=4, sample_steps=2),
    )  # fmt: skip
    (tmp_path / "job.yaml").write_text(
        json.dumps(dict(job="extension", config=dict(name="mine", process=[process])))
    )
    temper("train", tmp_path / "job.yaml", "--device", DEVICE)
    run = tmp_path / "output/mine"
    assert {"pytorch_lora_weights.safetensors", "steps/step_000002.safetensors"} < files_in(run)
    assert sorted(os.listdir(run / "samples")) == [f"step_00000{step}_1.png" for step in (0, 2, 3)]
    assert (
        json.loads(Image.open(run / "samples/step_000003_1.png").info["temper"])["prompt"] == "ohwx at night"
    )

    job = (tmp_path / "job.yaml").read_text()
    (tmp_path / "job.yaml").write_text(job.replace(str(pipelines["flux"]), str(pipelines["zimage"])))
    assert "not the job's arch" in refusal(temper, "train", tmp_path / "job.yaml", "--overwrite")


def test_mistakes_are_named(temper, pipelines, data, tmp_path):
    image = ["image", pipelines["zimage"], "-p", "a cat", "--size", 32, "--steps", 1, "-o"]
    train = ["train", pipelines["zimage"], data, "-o", tmp_path / "run"]
    lora = tmp_path / "flux.safetensors"
    save_file({"transformer.transformer_blocks.0.attn.to_q.lora_A.weight": torch.ones(2, 64)}, lora)
    key, broken = "diffusion_model.layers.0.attention.to_q.lora_{}.weight", tmp_path / "nan.safetensors"
    save_file({key.format("A"): torch.ones(2, 96), key.format("B"): torch.full((96, 2), torch.nan)}, broken)
    for arguments, message in [
        ([*image, tmp_path / "a.png", "--adapter", broken], "nan.safetensors"),
        ([*train[:-1], data, "--overwrite"], "holds the images"),
        ([*train[:-1], pipelines["zimage"], "--overwrite"], "holds a model"),
        ([*image, data / "red.png"], "--overwrite"),
        ([*image, tmp_path / "a.jpg"], "must end in .png"),
        ([*image[:4], "--size", "100x64", "-o", tmp_path / "a.png"], "could be 112x64"),
        ([*image, tmp_path / "a.png", "--adapter", lora], "may be for another model"),
        ([*image, tmp_path / "a.png", "--memory-limit", "1MiB"], "--memory-limit"),
        (["image", data, *image[2:], tmp_path / "a.png"], "model_index.json"),
        (["generate", pipelines["zimage"], "-p", "a cat"], "image model"),
        ([*train, "--dropout", 0.1], "--dropout is for language models"),
        ([*train, "--target-modules", "q_proj"], "names no projection"),
        (["train", pipelines["zimage"], data / "red.txt", "-o", tmp_path / "run"], "folder"),
    ]:
        assert message in refusal(temper, *arguments), arguments
    assert not (tmp_path / "run").exists()
    assert not (tmp_path / "a.png").exists()
