// A base model and its tune, answering the same messages. Each has its own conversation.

import { adapterNotes, adapterOptions } from "./adapters.js";
import { api, request } from "./api.js";
import { empty, field, fill, h, heading, optionsOf, problem } from "./dom.js";

const RAW_TOKENS = 128; // text without a template seldom ends by itself

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the answer was cut short");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

class Pane {
  history = [];

  // `model` is its name in OpenAI's API, if it needs one. A base gets its tune's `system` message, which the
  // server gives the tune itself.
  constructor({ title, detail, model, system }) {
    Object.assign(this, { model, system });
    this.turns = h(
      "div.turns",
      { role: "log", tabindex: 0, "aria-label": `${title}: the conversation` },
      h("p.note.hint", "Its answers appear here."),
    );
    this.element = h(
      "section.card.pane",
      { "aria-label": title },
      h("div.heading", h("h2", title), h("small", detail)),
      this.turns,
    );
  }

  async answer(source, text, { raw, typed, sampling, thinking, query }, signal) {
    const system = typed || this.system;
    const [said, status] = [
      h("div.text"),
      h("small.waiting", source.loaded ? "Answering…" : "Loading the model…"),
    ];
    const thought = h("div.thought");
    const reasoning = h("details.reasoning", { hidden: true }, h("summary", "Reasoning"), thought);
    const reply = h("div.turn.assistant", { "aria-busy": "true" }, reasoning, said, status);
    this.turns.querySelector(".hint")?.remove();
    this.turns.append(h("div.turn.user", h("div.text", text)), reply);
    const scroll = () => (this.turns.scrollTop = this.turns.scrollHeight);
    scroll();
    const asked = { role: "user", content: text };
    const input = raw
      ? { prompt: text }
      : {
          messages: [...(system ? [{ role: "system", content: system }] : []), ...this.history, asked],
          chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
        };
    const body = {
      model: this.model,
      ...input,
      ...sampling,
      stream: true,
      stream_options: { include_usage: true },
    };
    let [ending, tokens] = ["", 0];
    try {
      const path = `${source.run ? "api/run/" : ""}v1/${raw ? "" : "chat/"}completions`;
      const response = await request("POST", path, { query, body, signal });
      source.loaded = true;
      fill(status, "Answering…");
      for await (const {
        choices: [choice],
        usage,
      } of chunksOf(response)) {
        const following = this.turns.scrollTop + this.turns.clientHeight >= this.turns.scrollHeight - 40;
        const [mulled, written] = [choice?.delta?.reasoning_content, choice?.text ?? choice?.delta?.content];
        // Reasoning is open while it is all that there is to read.
        if (mulled && reasoning.hidden) Object.assign(reasoning, { hidden: false, open: true });
        if (written && !said.textContent) reasoning.open = false;
        thought.append(mulled ?? "");
        said.append(written ?? "");
        ending = choice?.finish_reason ?? ending;
        tokens = usage?.completion_tokens ?? tokens;
        if (following) scroll();
      }
      status.replaceWith(
        h(
          "small",
          `${tokens} ${tokens === 1 ? "token" : "tokens"}${ending === "length" ? ", cut at the limit" : ""}`,
        ),
      );
    } catch (error) {
      status.replaceWith(signal.aborted ? h("small", "Stopped") : problem(error));
    }
    const answer = { content: said.textContent, reasoning_content: thought.textContent || undefined };
    if (!raw && (ending || said.textContent)) this.history.push(asked, { role: "assistant", ...answer });
    reply.ariaBusy = null;
  }
}

async function findSources(about, signal) {
  const [{ data: served }, { runs }] = await Promise.all([
    api("GET", "v1/models", { signal }),
    about.workspace ? api("GET", "api/runs", { signal }) : { runs: [] },
  ]);
  const sources = runs
    .filter((run) => run.has_adapter && run.kind !== "image")
    .map((run) => ({
      label: run.name,
      raw: !run.has_template,
      run,
      system: run.system,
      panes: [
        { title: "Base", detail: run.model, model: "base", system: run.system },
        { title: "Tuned", detail: run.name },
      ],
    }));
  // The server's own model is the first, and is a tune if its base is there too.
  const base = served.find(({ id }) => id === about.served_base);
  const tunes = served.filter((each) => each !== base);
  const own = (id, panes) => ({
    label: `${id} (served)`,
    raw: !about.served_has_template,
    loaded: true,
    system: about.served_systems[id],
    panes,
  });
  const basePane = base && { title: "Base", detail: base.id, model: base.id };
  for (const { id } of tunes) {
    const tuned = { title: "Tuned", detail: id, model: id };
    sources.push(own(id, [{ ...basePane, system: about.served_systems[id] }, tuned]));
  }
  if (base && tunes.length === 0) sources.push(own(base.id, [basePane]));
  return sources;
}

export async function showChat(root, { signal, about, run }) {
  fill(root, heading("Chat"));
  const [sources, { devices, selected }] = await Promise.all([
    findSources(about, signal),
    api("GET", "api/devices", { signal }),
  ]);
  if (sources.length === 0) {
    root.append(
      empty(
        "Nothing to talk to yet",
        h(
          "p",
          "Once a run has finished or been stopped, you can compare it with its base here. ",
          h("a", { href: "#/new" }, "Start a run"),
          ".",
        ),
      ),
    );
    return;
  }
  const choice = h(
    "select",
    { onchange: restart },
    optionsOf(sources.map(({ label }, index) => [index, label])),
  );
  const wanted = sources.findIndex((source) => source.run?.name === run);
  choice.value = Math.max(0, wanted);
  const device = h("select", optionsOf(devices.map(({ id }) => id)));
  device.value = selected;
  const deviceField = field("Device", device);
  const adapter = h("select", { onchange: clear });
  const adapterField = field("Adapter", adapter);
  const temperature = h("input", { type: "number", placeholder: "Default", min: 0, max: 2, step: "any" });
  const limit = h("input", { type: "number", min: 1 });
  const thinking = h("select", optionsOf([["", "Default"], "on", "off"]));
  const [system, systemHint] = [h("textarea", { rows: 1 }), h("span")];
  const raw = h("input", { type: "checkbox", onchange: followRaw });
  const notices = h("div");
  const message = h("textarea", { rows: 2, placeholder: "Enter sends; Shift and Enter starts a new line" });
  const send = h("button.primary", "Send");
  const shown = h("div.pair");
  let [panes, answering] = [[], null];

  function clear() {
    answering?.abort();
    panes = sources[choice.value].panes.map((pane) =>
      adapter.value && !pane.model ? new Pane({ ...pane, detail: `${pane.detail}/${adapter.value}` }) : new Pane(pane),
    );
    fill(
      shown,
      panes.map((pane) => pane.element),
    );
  }
  function followRaw() {
    system.disabled = thinking.disabled = raw.checked;
    limit.placeholder = raw.checked ? RAW_TOKENS : "No limit";
  }
  function restart() {
    const source = sources[choice.value];
    deviceField.hidden = devices.length < 2 || !source.run;
    fill(adapter, source.run && optionsOf(adapterOptions(source.run)));
    adapterField.hidden = adapter.length === 0;
    fill(notices, source.run && adapterNotes(source.run).map((note) => h("p.warning", note)));
    Object.assign(system, { placeholder: source.system || "None", rows: source.system ? 2 : 1 });
    fill(systemHint, source.system && "Left empty, it is the tune's own, shown here, for the base too.");
    raw.checked = source.raw;
    followRaw();
    clear();
  }

  async function submit(event) {
    event.preventDefault();
    if (answering) return answering.abort();
    const text = message.value;
    if (text.trim() === "") return message.focus();
    message.value = "";
    answering = new AbortController();
    fill(send, "Stop");
    // One seed for both, so that only the adapter makes the difference. What is left empty is not sent.
    const chosen = (input) => (input.value === "" ? undefined : input.valueAsNumber);
    const sampling = {
      temperature: chosen(temperature),
      max_tokens: chosen(limit) ?? (raw.checked ? RAW_TOKENS : undefined),
      seed: Math.floor(Math.random() * 2 ** 31),
    };
    const source = sources[choice.value];
    const query = source.run && { run: source.run.name, device: device.value, adapter: adapter.value };
    const settings = { raw: raw.checked, typed: system.value.trim(), sampling, thinking: thinking.value, query };
    const stopped = AbortSignal.any([signal, answering.signal]);
    await Promise.all(panes.map((pane) => pane.answer(source, text, settings, stopped)));
    answering = null;
    fill(send, "Send");
  }

  const form = h(
    "form.stack",
    { onsubmit: submit },
    h(
      "div.card",
      h(
        "div.toolbar",
        field("Model", choice),
        adapterField,
        deviceField,
        field("Temperature", temperature),
        field("Most tokens", limit),
        field("Thinking", thinking),
      ),
      field("System message", system, systemHint),
      field("Continue the text, without the chat template", raw),
    ),
    notices,
    shown,
    h(
      "div.composer",
      field("Message", message),
      h("div.actions", send, h("button", { type: "button", onclick: clear }, "Clear")),
    ),
  );
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!answering) form.requestSubmit();
  });
  if (run && wanted < 0) root.append(problem(`${run} has no adapter to talk to.`));
  root.append(form);
  restart();
}
