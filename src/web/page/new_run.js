// Choosing a model, data and options, with a preview and a plan that follow them.

import { api } from "./api.js";
import {
  action,
  bytes,
  card,
  field,
  fill,
  h,
  heading,
  newId,
  optionsOf,
  problem,
  refresh,
  waiting,
} from "./dom.js";
import { optionFields, suggestedModels, suggestedResolution } from "./fields.js";
import { makePlan, planOf, previewOf } from "./preview.js";
import { isActive, linkTo } from "./runs.js";
import { freeName, upload } from "./upload.js";

const MUST_WAIT =
  "Another run has this device, so this one will wait in the queue. It plans again when it starts, for what is free then.";
const NO_ROOM_BESIDE =
  "This does not fit beside the run that is under way. If it will not fit alone either, choose fewer bits for the base weights.";

let draft = null; // what the form held when the user left it for another view

// An upload goes on when the user leaves for another view.
function uploader(kindOf, uploaded) {
  const status = h("div", { role: "status" });
  let sending = null;
  async function send(files) {
    if (files.length === 0) return;
    sending?.abort();
    const own = (sending = new AbortController());
    const [bar, amount] = [h("progress", { "aria-label": "Upload" }), h("small")];
    fill(
      status,
      h("div.heading", amount, h("button", { type: "button", onclick: () => own.abort() }, "Cancel")),
      bar,
    );
    const askFirst = (event) => event.preventDefault();
    addEventListener("beforeunload", askFirst);
    try {
      const { name, leftOut } = await upload(files, kindOf(), own.signal, (sent, total) => {
        Object.assign(bar, { max: total || 1, value: sent });
        fill(amount, `${bytes(sent)} of ${bytes(total)}`);
      }).finally(() => removeEventListener("beforeunload", askFirst));
      fill(
        status,
        leftOut.length > 0 &&
          h(
            "p.warning",
            `Left out: ${leftOut.slice(0, 5).join(", ")}${leftOut.length > 5 ? ` and ${leftOut.length - 5} more` : ""}.`,
          ),
      );
      await uploaded(name);
    } catch (error) {
      if (sending === own) fill(status, !own.signal.aborted && problem(error));
    }
  }
  function picker(label, attributes) {
    const input = h("input", { type: "file", hidden: true, ...attributes });
    input.addEventListener("change", (event) => {
      event.stopPropagation();
      send([...input.files]);
      input.value = "";
    });
    return [input, h("button", { type: "button", onclick: () => input.click() }, label)];
  }
  const onDrag = (event) => {
    event.preventDefault();
    zone.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") send([...event.dataTransfer.files]);
  };
  const zone = h(
    "div.drop",
    { ondragover: onDrag, ondragleave: onDrag, ondrop: onDrag },
    h(
      "div.actions",
      picker("Upload files", { multiple: true }),
      picker("Upload a folder", { webkitdirectory: true }),
    ),
    h("small", "or drop files here"),
  );
  return [zone, status];
}

// Shows in `element` what `load` gives for the latest key. Earlier requests are abandoned. The text `busy` shows
// meanwhile, and `idle` while there is nothing to load.
function follower(element, signal, explain, { busy, idle }) {
  let [current, result, leave] = [null, null, new AbortController()];
  return (key, load) => {
    if (current === JSON.stringify(key)) return result;
    current = JSON.stringify(key);
    leave.abort();
    const own = (leave = new AbortController());
    const show = (...children) => {
      if (own.signal.aborted) return;
      element.style.minHeight = "";
      refresh(element, newId(), () => children);
    };
    // Pressing a button below ends a field's editing. If the button then moved, the click would miss it.
    const { height } = element.getBoundingClientRect();
    show(load ? waiting(busy) : h("p.note", idle));
    if (load) element.style.minHeight = `${height}px`;
    result = load?.(AbortSignal.any([signal, own.signal]), show).catch((error) => ({ error }));
    result?.then(({ error }) => {
      if (!error || own.signal.aborted) return;
      current = null; // so that it is tried again
      show(problem(error), explain(error.message));
    });
    return result;
  };
}

export async function showNewRun(root, { signal }) {
  const loading = waiting("Looking for devices, models and data…");
  fill(root, heading("New run"), loading);
  const get = (path) => api("GET", path, { signal });
  let [{ devices, selected }, choices, { runs }] = await Promise.all(
    ["api/devices", "api/choices", "api/runs"].map(get),
  ).finally(() => loading.remove());

  const kinds = [
    ["text", "Language model"],
    ["image", "Image model"],
  ].map(([value, label]) =>
    h("label", h("input", { type: "radio", name: "kind", value, checked: value === "text" }), label),
  );
  const known = h("datalist", { id: newId() });
  const model = h("input", { list: known.id, required: true, autocomplete: "off", spellcheck: "false" });
  const [data, dataHint] = [h("select", { required: true }), h("span")];
  const device = h(
    "select",
    optionsOf(devices.map((each) => [each.id, `${each.name} (${each.id}, ${bytes(each.memory_bytes)})`])),
  );
  device.value = selected;
  const name = h("input", { required: true, autocomplete: "off", spellcheck: "false" });
  const options = optionFields(choices);
  const [preview, plan, errors] = [h("div.stack"), h("div.stack"), h("div")];
  const kindOf = () => form.elements.kind.value;
  const chosenDevice = () => devices.find((each) => each.id === device.value);
  const recipeOf = () => ({
    model: model.value.trim(),
    data: data.value,
    device: device.value,
    options: options.values(),
  });

  // A default follows the other fields until the user has typed over it.
  const suggested = new Map();
  function suggest(control, value) {
    if (control.value === "" || control.value === suggested.get(control))
      suggested.set(control, (control.value = value));
  }

  function showChoices(wanted = data.value) {
    const kind = kindOf();
    const tuned = runs
      .filter((run) => run.has_adapter && (run.kind ?? "text") === kind)
      .flatMap((run) => [run.name, ...run.adapters.map((each) => `${run.name}/${each.name}`)]);
    const served = kind === "text" && choices.served ? [choices.served] : [];
    const models = [
      ...new Set([...served, ...suggestedModels(kind, chosenDevice()), ...choices.models[kind], ...tuned]),
    ];
    fill(known, optionsOf(models));
    suggest(model, models[0]);
    suggest(options.control("resolution"), String(suggestedResolution(chosenDevice())));
    fill(
      data,
      optionsOf([
        ["", choices.data[kind].length ? "Choose…" : "Nothing here yet: upload some"],
        ...choices.data[kind],
      ]),
    );
    data.value = choices.data[kind].includes(wanted) ? wanted : "";
    fill(
      dataHint,
      kind === "text"
        ? "JSON Lines, JSON, CSV, TSV, Parquet or plain text."
        : "A folder of images, with captions in .txt files of the same names or in metadata.jsonl.",
    );
    options.showFor(kind);
  }

  const followPreview = follower(preview, signal, options.explain, {
    busy: "Reading the data. A model's tokenizer is downloaded the first time…",
    idle: "Choose or upload data to see it as the model will.",
  });
  const followPlan = follower(plan, signal, options.explain, {
    busy: "Planning…",
    idle: "The plan follows from the model, the data and the device.",
  });

  const previewLoader = (recipe) => async (own, show) => {
    async function turnTo(first) {
      const page = await api("POST", "api/preview", { query: { first }, body: recipe, signal: own });
      show(previewOf(page, recipe.data, first, turnTo));
    }
    await turnTo(0);
    return {};
  };

  const planLoader = (recipe, previewed) => async (own, show) => {
    const [made, { error }] = await Promise.all([makePlan(recipe, own), previewed]);
    if (error) throw new Error("There is no plan until the preview works.");
    const busy = (await get("api/runs")).runs.some((run) => isActive(run) && run.device === recipe.device);
    const turn = busy && h("p.note", MUST_WAIT);
    // The memory that is free beside a running job says little of what this run will have.
    const deferred = busy && (made.quantised || made.error?.code === "out_of_memory");
    if (deferred) show(h("p.warning", NO_ROOM_BESIDE), turn);
    else if (made.plan) show(planOf(made, chosenDevice()), turn);
    return deferred ? { options: recipe.options } : made;
  };

  function update() {
    const recipe = recipeOf();
    const stem = recipe.data
      .split("/")
      .at(-1)
      .replace(/\.[^.]*$/, "");
    suggest(
      name,
      stem &&
        freeName(stem, "", [
          "uploads",
          ...runs.map((run) => run.name),
          ...choices.data.image,
          ...choices.models.text,
          ...choices.models.image,
        ]),
    );
    const ready = recipe.model !== "" && recipe.data !== "";
    const reading = choices.options.filter((each) => each.preview).map(({ name }) => recipe.options[name]);
    const rows = followPreview([recipe.model, recipe.data, reading], ready ? previewLoader(recipe) : null);
    return followPlan(recipe, ready ? planLoader(recipe, rows) : null);
  }

  let started = false;
  const start = action(
    "Start training",
    errors,
    async () => {
      if (!form.reportValidity()) return;
      const [recipe, run, planned] = [recipeOf(), name.value.trim(), await update()];
      if (planned?.error) throw planned.error;
      await api("PUT", "api/run", { query: { run }, body: { ...recipe, options: planned?.options } });
      started = true;
      location.hash = linkTo("run", run);
    },
    { class: "primary" },
  );

  name.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && start.click());

  const onChange = (event) => {
    if (event.target === name) return;
    if (event.target === device || event.target.name === "kind") showChoices();
    update();
  };
  const uploaded = async (wanted) => {
    choices = await get("api/choices");
    showChoices(wanted);
    update();
  };
  const form = h(
    "form.beside",
    { onchange: onChange, onsubmit: (event) => event.preventDefault() },
    h(
      "div.stack",
      card(
        "Model",
        h("div.switch", { role: "radiogroup", "aria-label": "Kind of model" }, kinds),
        field("Base model", model, "A Hugging Face id, or a model or a run in the workspace."),
        known,
      ),
      card("Data", field("Dataset", data, dataHint), uploader(kindOf, uploaded)),
      card("Training", field("Device", device), options.elements),
    ),
    h(
      "div.stack",
      card("Preview", preview),
      card("Memory plan", plan),
      h("div.card", h("div.composer", field("Run name", name), start), errors),
    ),
  );
  root.append(form);
  const controls = [...form.querySelectorAll("input:not([type=file]), select, textarea")];
  const stateOf = (control) => (["radio", "checkbox"].includes(control.type) ? "checked" : "value");
  draft?.values.forEach((value, index) => (controls[index][stateOf(controls[index])] = value));
  device.value ||= selected;
  showChoices(draft?.data);
  signal.addEventListener("abort", () => {
    const values = controls.map((each) => (suggested.get(each) === each.value ? "" : each[stateOf(each)]));
    draft = started ? null : { values, data: data.value };
  });
  update();
}
