// One run: its charts, log, samples and files.

import { adapterNotes } from "./adapters.js";
import { api, download, loadImage, poll } from "./api.js";
import { Chart, smoothed } from "./chart.js";
import {
  action,
  badge,
  bytes,
  card,
  count,
  duration,
  facts,
  fileList,
  fill,
  h,
  heading,
  loss,
  problem,
  refresh,
  UNKNOWN,
  waiting,
} from "./dom.js";
import { exportPanel } from "./exports.js";
import { isActive, linkTo, progressBar, progressOf } from "./runs.js";

const secondsOf = (line) => line.tokens / line.tokens_per_s;

// run.json lists the held-out losses only once the run has ended. Until then, the log's events give them.
function heldOutLosses(run) {
  const losses = new Map((run.result?.valid_losses ?? []).map((each) => [each.step, each.loss]));
  if (run.result?.valid_loss_before != null) losses.set(0, run.result.valid_loss_before);
  for (const event of run.events ?? []) {
    if (event.name === "held_out_loss" && !losses.has(event.step)) losses.set(event.step, event.loss);
  }
  return [...losses]
    .filter(([step, value]) => step <= (run.step ?? 0) && Number.isFinite(value))
    .sort((a, b) => a[0] - b[0]);
}

function parsedLines(text) {
  return text.split("\n").flatMap((line) => {
    try {
      const parsed = JSON.parse(line);
      return Number.isFinite(parsed.step) ? [parsed] : [];
    } catch {
      return [];
    }
  });
}

function heldOutNote(run, held) {
  const step = held.at(-1)?.[0];
  if (!step) return step === 0 ? "before training" : "";
  return [step < run.step && `at step ${count(step)}`, held[0][0] === 0 && `${loss(held[0][1])} before`]
    .filter(Boolean)
    .join("; ");
}

function figures(run, metrics, held) {
  const recent = metrics.slice(-20).map(secondsOf).filter(Number.isFinite);
  const left =
    run.state === "running" &&
    run.steps &&
    recent.length > 0 &&
    ((run.steps - run.step) * recent.reduce((a, b) => a + b)) / recent.length;
  const figure = (name, value, ...rest) => h("div", h("dt", name), h("dd", h("b", value), ...rest));
  return [
    figure("Progress", progressOf(run), progressBar(run)),
    figure("Loss", loss(run.loss)),
    figure("Held-out loss", loss(held.at(-1)?.[1]), h("small", heldOutNote(run, held))),
    isActive(run)
      ? figure("Time left", left ? duration(left) : UNKNOWN)
      : figure("Peak memory", bytes(run.result?.peak_bytes)),
  ];
}

function settings(run) {
  const { options, data } = run;
  return (
    options &&
    card(
      "Settings",
      facts([
        ["Data", data?.file?.split("/").filter(Boolean).at(-1)],
        [
          run.kind === "image" ? "Images" : "Rows",
          data && `${count(data.rows_trained)}, and ${count(data.rows_held_out)} held out`,
        ],
        ["Batch size", options.batch_size],
        ["Learning rate", `${options.lr}, ${options.schedule}`],
        ["Rank, alpha", `${options.rank}, ${options.alpha}`],
        ["Base weights", run.quantize === "none" ? "As stored" : run.quantize],
        ["Best step", run.result?.best_step],
      ]),
      run.system && facts([["System message", h("div.text", run.system)]]),
    )
  );
}

// Rows are added and never rebuilt, so that no image is fetched twice.
function samplePanel(name) {
  const rows = h("div.stack");
  const element = card("Samples", rows);
  const seen = new Set();
  const image = (file, alt) => loadImage(h("img", { alt }), `${name}/${file}`);
  function enlarge(file, alt) {
    const close = h("form.heading", { method: "dialog" }, h("h2", alt), h("button", "Close"));
    const dialog = h(
      "dialog.large",
      { "aria-label": alt, onclose: () => dialog.remove() },
      close,
      image(file, alt),
    );
    element.append(dialog);
    dialog.showModal();
  }
  return {
    element,
    show(files) {
      element.hidden = files.length === 0;
      for (const file of files.filter((each) => !seen.has(each))) {
        const [, step = "", prompt = ""] = file.match(/\/step_0*(\d+)_(\d+)/) ?? [];
        if (rows.firstChild?.dataset.step !== step)
          rows.prepend(h("div", { "data-step": step }, h("h3", `Step ${step}`), h("div.images")));
        const alt = `Prompt ${prompt} at step ${step}`;
        rows.firstChild.lastChild.append(
          h("button.link", { type: "button", onclick: () => enlarge(file, alt) }, image(file, alt)),
        );
        seen.add(file);
      }
    },
  };
}

function buttons(run, errors, change) {
  const canResume = ["stopped", "failed"].includes(run.state);
  const remove = async () => {
    if (!confirm(`Delete ${run.name}, with its adapter, its exports and all else in its folder?`)) return;
    await api("DELETE", "api/run", { query: { run: run.name } });
    location.hash = "#/runs";
  };
  return [
    isActive(run) &&
      action(run.state === "queued" ? "Cancel" : "Stop", errors, change("stop"), { "data-key": "main" }),
    canResume &&
      !run.resume_problem &&
      action("Resume", errors, change("resume"), { "data-key": "main", class: "primary" }),
    run.has_adapter &&
      run.kind !== "image" &&
      h("a.button", { href: linkTo("chat", run.name), "data-key": "chat" }, "Chat"),
    run.adapters.map(({ name }) =>
      action(`Download ${name} adapter`, errors, () => download(run.name, name === "best" ? name : "")),
    ),
    run.has_adapter &&
      run.adapters.length === 0 &&
      action("Download adapter", errors, () => download(run.name, "")),
    !isActive(run) && run.can_delete && action("Delete", errors, remove, { class: "danger" }),
  ];
}

export function showRun(root, { signal, about: server, run: name }) {
  const query = { run: name };
  const [state, actions, subtitle] = [h("span", { role: "status" }), h("div.actions"), h("p.note")];
  const [errors, refused, notices] = [h("div", waiting("Reading the run…")), h("div"), h("div")];
  const [numbers, about, files] = [h("dl.figures"), h("div"), h("div")];
  const [lossChart, speedChart] = [new Chart("Loss"), new Chart("Speed", { fromZero: true })];
  const log = h("pre.log", { tabindex: 0, role: "region", "aria-label": "The log's text" });
  const samples = samplePanel(name);
  const exports = exportPanel(name, server.export_types, () => updateNow());
  const body = h(
    "div.stack",
    { hidden: true },
    numbers,
    h("div.pair", lossChart.element, speedChart.element),
    samples.element,
    card("Log", log),
    h("div.pair", exports.element, h("div.stack", about, files)),
  );
  fill(root, h("div.title", heading(name, state, actions), subtitle), errors, refused, notices, body);

  let stopAsked = false; // the server keeps that only for runs that it started
  const change = (verb) => async () => {
    await api("POST", `api/run/${verb}`, { query });
    stopAsked = verb === "stop";
    updateNow();
  };

  let [metrics, cursor, drawn] = [[], "", null];
  function draw(run, held) {
    const series = (value) =>
      metrics.map((line) => [line.step, value(line)]).filter(([, each]) => Number.isFinite(each));
    const withMean = (points) =>
      points.length < 40
        ? [{ name: "Each step", style: "mean", points }]
        : [
            { name: "Each step", style: "raw", points },
            { name: "Moving mean", style: "mean", points: smoothed(points) },
          ];
    lossChart.show(
      [...withMean(series((line) => line.loss)), { name: "Held out", style: "held", points: held }],
      run.steps,
      loss,
    );
    const [speed, format] =
      run.kind === "image"
        ? [(line) => 60 / secondsOf(line), (value) => `${value.toFixed(1)} steps/min`]
        : [(line) => line.tokens_per_s, (value) => `${count(value)} tokens/s`];
    speedChart.show(withMean(series(speed)), run.steps, format);
  }

  const updateNow = poll(signal, 1000, errors, async () => {
    const run = await api("GET", "api/run", { query, signal });
    for (let more = true; more; ) {
      const part = await api("GET", "api/run/metrics", { query: { ...query, cursor }, signal });
      metrics = (part.reset ? [] : metrics).concat(parsedLines(part.lines));
      ({ cursor, more } = part);
    }
    if (metrics.length > 0) Object.assign(run, { step: metrics.at(-1).step, loss: metrics.at(-1).loss });
    stopAsked &&= isActive(run);
    if (stopAsked && run.state === "running") run.state = "stopping";
    const held = heldOutLosses(run);
    const notes = isActive(run) ? [] : adapterNotes(run);
    body.hidden = false;
    refresh(state, run.state, () => badge(run.state));
    refresh(subtitle, [run.model, run.device], () => [run.model, run.device].filter(Boolean).join(" on "));
    refresh(
      actions,
      [run.state, run.has_adapter, run.adapters, run.kind, run.resume_problem, run.can_delete],
      () => buttons(run, refused, change),
    );
    refresh(notices, [run.error, run.resume_problem, notes], () => [
      run.error && problem(`The run failed: ${run.error}`),
      notes.map((note) => h("p.warning", note)),
      run.resume_problem &&
        h(
          "p.warning",
          `It cannot be resumed from here, since ${run.resume_problem}. Give its command again with --resume.`,
        ),
    ]);
    refresh(numbers, [run.state, run.position, run.steps, cursor, held], () => figures(run, metrics, held));
    if (drawn !== (drawn = JSON.stringify([cursor, run.steps, held]))) draw(run, held);

    const following = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
    refresh(log, run.log, () =>
      run.log === null
        ? "This run was started elsewhere, which is where its log went."
        : run.log || "Nothing yet.",
    );
    if (following) log.scrollTop = log.scrollHeight;
    samples.show(run.samples);
    exports.show(run);
    refresh(about, [run.options, run.result], () => settings(run));
    const listed = isActive(run) ? [] : run.files;
    const get = (file) => download(name, file);
    refresh(files, listed, () => listed.length > 0 && card("Files", fileList(listed, refused, get)));
  });
}
