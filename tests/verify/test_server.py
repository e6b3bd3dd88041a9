"""`temper serve`, through OpenAI's own client and types. TEMPER_SOAK_SECONDS sets the length of the soak."""

import http.client
import json
import os
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import torch
from conftest import BUILD, ROOT
from openai.types import Completion, CompletionChoice, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParameters
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParameters
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TINY = ROOT / "tests" / "fixtures" / "tiny_llama"
BASE = str(TINY / "model")
KEY = "a-key-for-tests"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": f'{{"a": {a}}}'}} for a in (1, 2)]
SUM = [{"role": "user", "content": "Add."}]
RESULTS = [{"role": "tool", "content": "3"}]
GREETING = "Да 語 😀"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions, in the client


@contextmanager
def serving(*args):
    command = [BUILD / "temper", "serve", BASE, *args, "--device", "cpu", "--port", "0", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"TEMPER_API_KEY": KEY}
    ) as process:
        try:
            address = json.loads(process.stdout.readline())
            direct = openai.DefaultHttpxClient(trust_env=False)  # through no proxy
            with openai.OpenAI(
                base_url=address["url"] + "/v1", api_key=KEY, max_retries=0, http_client=direct
            ) as client:
                yield SimpleNamespace(
                    client=client, port=address["port"], process=psutil.Process(process.pid)
                )
        finally:
            process.terminate()
        assert process.wait(60) == 130


@pytest.fixture(scope="module")
def client(temper, tmp_path_factory):
    """Serves the tiny model, and as "tune" a run that has learnt two conversations by heart."""
    folder = tmp_path_factory.mktemp("server")
    calling = [
        *SUM,
        {"role": "assistant", "tool_calls": CALLS},
        *RESULTS,
        {"role": "assistant", "content": "Three."},
    ]
    rows = [
        {"messages": calling, "tools": TOOLS},
        {"messages": [*HELLO, {"role": "assistant", "content": GREETING}]},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = "--steps 300 --lr 0.01 --valid 0 --device cpu --threads 1".split()
    temper("train", BASE, folder / "rows.jsonl", "-o", folder / "run", *options)
    with serving("--adapter", f"tune={folder / 'run'}") as server:
        yield server.client


def checked(kind, answer):
    """The client builds its objects without checking them against its types."""
    return kind.model_validate(answer.to_dict(), strict=True)


def chat(client, messages=HELLO, **options):
    options = {"model": BASE, "temperature": 0, "max_completion_tokens": 60} | options
    answer = client.chat.completions.create(messages=messages, **options)
    return (
        [checked(ChatCompletionChunk, each) for each in answer]
        if options.get("stream")
        else checked(ChatCompletion, answer)
    )


def text_of(client, **options):
    return chat(client, **options).choices[0].message.content


def test_models(client):
    assert [checked(Model, model).id for model in client.models.list()] == [BASE, "tune"]
    assert client.models.retrieve(BASE).id == BASE


def test_a_stream_joins_to_the_whole_answer(client):
    options = {"temperature": 1, "seed": 3, "n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **options)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **options)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [
            token for part in parts if part.logprobs for token in part.logprobs.content
        ] == choice.logprobs.content
        spelt = b"".join(bytes(t.bytes) for t in choice.logprobs.content if not t.token.startswith("<|"))
        assert spelt.decode(errors="replace") == choice.message.content
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    assert 0 < last.usage.prompt_tokens_details.cached_tokens < last.usage.prompt_tokens
    assert {chunk.id for chunk in chunks} == {last.id} != {whole.id}


def test_a_tune_streams_whole_characters(client):
    with client.chat.completions.stream(model="tune", messages=HELLO, temperature=0) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        assert stream.get_final_completion().choices[0].finish_reason == "stop"
    assert "".join(deltas) == GREETING and "😀" in deltas


def test_text_and_logprobs_are_those_of_transformers(client):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    length = prompt["input_ids"].shape[1]
    options = {
        "max_new_tokens": 20,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    wanted = model.generate(**prompt, repetition_penalty=1.3, **options)
    ids = wanted.sequences[0, length:]
    answer = chat(
        client,
        max_completion_tokens=20,
        logprobs=True,
        top_logprobs=5,
        extra_body={"repetition_penalty": 1.3},
    )
    assert answer.choices[0].message.content == tokenizer.decode(ids, skip_special_tokens=True)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (length, 20)
    for token, chosen, logits in zip(answer.choices[0].logprobs.content, ids, wanted.logits, strict=True):
        logprobs = logits[0].log_softmax(-1)
        assert token.logprob == pytest.approx(logprobs[chosen].item(), abs=1e-3)
        assert [top.logprob for top in token.top_logprobs] == pytest.approx(
            logprobs.topk(5).values.tolist(), abs=1e-3
        )


def test_each_sampling_parameter_has_its_effect(client):
    greedy = text_of(client)
    sampled = text_of(client, temperature=1, seed=1)
    assert (
        greedy != sampled == text_of(client, temperature=1, seed=1) != text_of(client, temperature=1, seed=2)
    )
    assert text_of(client, temperature=1) != text_of(client, temperature=1)
    for narrow in [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}]:
        assert text_of(client, temperature=1, extra_body=narrow) == greedy
    assert text_of(client, presence_penalty=-2) != greedy != text_of(client, frequency_penalty=-2)
    stopped = chat(client, logit_bias={"2": 100}).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("", "stop")
    cut = chat(client, model="tune", stop=["never", "語 "]).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("Да ", "stop")


def test_tool_calls_go_round(client):
    first = chat(client, SUM, model="tune", tools=TOOLS).choices[0]
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert [call.function.to_dict() for call in first.message.tool_calls] == [
        call["function"] for call in CALLS
    ]
    with client.chat.completions.stream(model="tune", messages=SUM, tools=TOOLS, temperature=0) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert [call.function.arguments for call in streamed.tool_calls] == ['{"a": 1}', '{"a": 2}']
    for message in [first.message, first.message.model_dump(), streamed]:
        assert text_of(client, messages=[*SUM, message, *RESULTS], model="tune", tools=TOOLS) == "Three."
    assert text_of(client, model="tune", tools=TOOLS, tool_choice="none") == GREETING


def test_completions_of_text_and_of_ids(client):
    texts = ["One two", "The kettle"]
    ids = AutoTokenizer.from_pretrained(BASE)(texts)["input_ids"]

    def complete(prompt, **options):
        return client.completions.create(model=BASE, prompt=prompt, temperature=0, logprobs=2, **options)

    alone = [checked(Completion, complete(text)).choices[0] for text in texts]
    assert complete(ids[1]).choices[0].text == alone[1].text != alone[0].text
    for prompts in [texts, ids]:
        answer = checked(Completion, complete(prompts, n=2))
        assert [choice.text for choice in answer.choices] == [alone[i // 2].text for i in range(4)]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (sum(map(len, ids)), 4 * 16)

    logprobs = alone[0].logprobs
    assert logprobs.text_offset[0] == len(texts[0])
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    *parts, last = [chunk.choices[0] for chunk in complete(texts[0], stream=True)]
    assert checked(CompletionChoice, last).finish_reason == "length"
    assert "".join(part.text for part in parts) == alone[0].text
    assert [at for part in parts for at in part.logprobs.text_offset] == logprobs.text_offset


@pytest.mark.parametrize(
    ("options", "kind", "param", "code"),
    [
        ({"model": "other"}, openai.NotFoundError, "model", "model_not_found"),
        (
            {"extra_headers": {"Authorization": "Bearer wrong"}},
            openai.AuthenticationError,
            None,
            "invalid_api_key",
        ),
        (
            {"response_format": {"type": "json_object"}},
            openai.BadRequestError,
            "response_format",
            "unsupported_value",
        ),
        (
            {"max_completion_tokens": 256, "stream": True},
            openai.BadRequestError,
            "max_tokens",
            "context_length_exceeded",
        ),
        ({"user": "x" * 5_000_000}, openai.APIStatusError, None, "request_too_large"),
    ],
)
def test_errors_are_the_clients_own(client, options, kind, param, code):
    with pytest.raises(kind) as caught:
        chat(client, **options)
    error = ErrorObject.model_validate(caught.value.body, strict=True)
    assert (error.param, error.code) == (param, code)
    assert chat(client).choices


def test_every_parameter_of_the_client_is_read(client):
    for create, parameters, sound in [
        (client.chat.completions.create, ChatParameters, {"messages": HELLO}),
        (client.completions.create, CompletionParameters, {"prompt": "Hi"}),
    ]:
        for name in parameters.__annotations__:
            with pytest.raises(openai.BadRequestError) as caught:
                create(model=BASE, **sound, extra_body={name: -1234.5})
            assert caught.value.param == name and caught.value.code != "unknown_parameter"


def connect(port):
    """The soak's clients are plain ones: OpenAI's takes too long over each token to keep the server busy."""
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120))


def send(connection, body, stream):
    headers = {"Authorization": f"Bearer {KEY}"}
    connection.request(
        "POST", "/v1/chat/completions", json.dumps(body | {"stream": stream}).encode(), headers
    )


def receive(connection, stream):
    response = connection.getresponse()
    text = response.read().decode()
    assert response.status == 200, text
    if not stream:
        return json.loads(text)["choices"][0]["message"]["content"]
    *events, done, _ = text.split("\n\n")
    assert done == "data: [DONE]"
    return "".join(json.loads(event[6:])["choices"][0]["delta"].get("content", "") for event in events)


def health(port):
    with connect(port) as connection:
        connection.request("GET", "/health")
        return json.load(connection.getresponse())


def test_the_cache_is_resident_from_the_start():
    tokens, config = 500_000, AutoConfig.from_pretrained(BASE)
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    with serving("--kv-tokens", str(tokens)) as server:
        assert server.process.memory_info().rss > tokens * token_bytes


def test_large_prompts_at_once_take_little_more_memory_than_one():
    def refused(_):
        with connect(server.port) as connection:
            send(connection, {"messages": [{"role": "user", "content": "7 " * 250_000}]}, False)
            return json.load(connection.getresponse())["error"]["code"] == "context_length_exceeded"

    def peak():
        return int(Path(f"/proc/{server.process.pid}/status").read_text().split("VmHWM:")[1].split()[0])

    if not psutil.LINUX:
        pytest.skip("the peak is read from /proc")
    with serving() as server, ThreadPoolExecutor(12) as pool:
        idle = peak()
        assert refused(0)
        one = peak() - idle
        assert all(pool.map(refused, range(12)))
        assert peak() - idle < 2 * one


def soak_requests():
    """Of many lengths, with and without a shared start, for the base and an adapter."""
    choose = random.Random(0)
    words = "the kettle is on and a cat sleeps one two three я 語 😀".split()
    for _ in range(100):
        system = choose.choice(
            [[], [{"role": "system", "content": "Answer briefly, and be kind to the cat."}]]
        )
        question = {"role": "user", "content": " ".join(choose.choices(words, k=choose.randint(1, 20)))}
        yield {
            "model": choose.choice([BASE, "adapter"]),
            "messages": [*system, question],
            "temperature": 0,
            "max_tokens": choose.randint(1, 120),
        }


def soak_client(port, cases, seed, deadline):
    choose = random.Random(seed)
    counts = Counter()
    with connect(port) as connection:
        while time.monotonic() < deadline:
            body, wanted = choose.choice(cases)
            stream, leaves = choose.random() < 0.5, choose.random() < 0.25
            send(connection, body, stream)
            if not leaves:
                assert receive(connection, stream) == wanted
            elif stream and choose.random() < 0.5:
                with connection.getresponse() as response:
                    assert response.readline().startswith(b"data: {")
            else:
                time.sleep(choose.random() * 0.1)
            if leaves:
                connection.close()  # the next request opens another
            counts["abandoned" if leaves else "answered"] += 1
    return counts


def test_soak():
    seconds = float(os.environ.get("TEMPER_SOAK_SECONDS", 5))
    # The cache is too small for every stream, so requests wait for room and evict one another's prefixes.
    options = ["--adapter", f"adapter={TINY / 'adapter'}", "--kv-tokens", "3000", "--threads", "1"]
    with serving(*options) as server, ThreadPoolExecutor(64) as pool:
        with connect(server.port) as connection:
            cases = [
                (body, send(connection, body, False) or receive(connection, False))
                for body in soak_requests()
            ]
        assert len({wanted for _, wanted in cases}) > 80
        files = server.process.num_fds()

        deadline = time.monotonic() + seconds
        clients = [pool.submit(soak_client, server.port, cases, seed, deadline) for seed in range(64)]
        memory, loads = [], []
        while time.monotonic() < deadline:
            memory.append(server.process.memory_info().rss / 2**20)
            loads.append(health(server.port))
            time.sleep(seconds / 100)
        counts = sum((each.result() for each in clients), Counter())

        for _ in range(600):
            after = health(server.port)
            if idle := after["running"] == after["waiting"] == 0 and server.process.num_fds() <= files + 1:
                break
            time.sleep(0.1)
        peaks = [max(memory[len(memory) * i // 5 : len(memory) * (i + 1) // 5]) for i in range(5)]
        running, waiting = (max(load[key] for load in loads) for key in ["running", "waiting"])
        print(f"\n{seconds:.0f} s: {dict(counts)}, {after['generated_tokens']} tokens")
        print(f"up to {running} running and {waiting} waiting")
        print("peak MiB in each fifth:", *(f"{peak:.1f}" for peak in peaks))
        assert idle and running > 1 and waiting > 0 and counts["answered"] and counts["abandoned"]
        assert max(peaks) - peaks[1] < 4
