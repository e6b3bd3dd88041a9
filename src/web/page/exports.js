// A run's exports.

import { adapterOptions } from "./adapters.js";
import { api, download } from "./api.js";
import {
  action,
  badge,
  card,
  field,
  fileList,
  fill,
  h,
  logLines,
  loss,
  optionsOf,
  problem,
  refresh,
} from "./dom.js";

const FORMATS = {
  gguf: "GGUF, for Ollama and llama.cpp",
  merged: "Merged, for Transformers and vLLM",
  "gguf-lora": "The adapter alone, as GGUF",
  mlx: "MLX, for mlx-lm on a Mac",
  "mlx-lora": "The adapter alone, for mlx-lm",
};

function measured(result) {
  if (result.export_loss == null) return null;
  const kept =
    result.gain_kept == null ? "" : `, which keeps ${(100 * result.gain_kept).toFixed(1)}% of the gain`;
  const same =
    result.same_tokens == null
      ? ""
      : ` It picks the tune's token ${(100 * result.same_tokens).toFixed(1)}% of the time.`;
  return h(
    "p.note",
    `${result.held_out === false ? "Loss on training rows" : "Held-out loss"}: base ${loss(result.base_loss)}, tuned ${loss(result.adapter_loss)}, this export ${loss(result.export_loss)}${kept}.${same}`,
  );
}

export function exportPanel(name, types, changed) {
  const query = { run: name };
  const type = h("select");
  const showTypes = () => fill(type, optionsOf([["", "Automatic"], ...types[format.value]]));
  const adapter = h("select");
  const adapterField = field("Adapter", adapter);
  const format = h("select", { onchange: showTypes }, optionsOf(Object.entries(FORMATS)));
  showTypes();
  const check = h("input", { type: "checkbox", checked: true });
  const [why, errors, list, checkHint] = [h("p.note"), h("div"), h("ul.exports"), h("span")];
  const post = async (path, options) => {
    await api("POST", path, options);
    changed();
  };
  const start = () =>
    post("api/run/export", {
      query,
      body: {
        format: format.value,
        type: type.value,
        adapter: adapter.value,
        check: check.checked && !check.disabled,
      },
    });
  const form = h(
    "div.stack",
    h("div.fields.lopsided", field("Format", format), field("Type", type)),
    adapterField,
    field("Measure it against the tune", check, checkHint),
    h("div.actions", action("Export", errors, start, { class: "primary" })),
  );

  function item({ folder, state, result, error, log, outdated, files }) {
    const button = (label, act) => action(label, errors, act, { "data-key": `${folder}/${label}` });
    const title = folder.replace("exports/", "");
    return h(
      "li",
      { "aria-label": title },
      h(
        "div.heading",
        h("h3", title),
        badge(state),
        result.type && !title.includes(`-${result.type}`) && h("small", result.type),
        h(
          "div.actions",
          ["queued", "running"].includes(state) &&
            button("Cancel", () => post("api/run/stop", { query: { ...query, export: folder } })),
          state === "finished" && files.length > 1 && button("Download all", () => download(name, folder)),
        ),
      ),
      state === "queued" && h("p.note", "Measuring needs the device, so this waits for its turn."),
      state === "failed" && problem(error || "its process ended without a word"),
      outdated && h("p.warning", "The run has trained further since this export."),
      measured(result),
      logLines(log.filter(({ level }) => level === "warning")),
      state === "finished" &&
        fileList(files, errors, (file) => download(name, `${folder}/${file}`), `${folder}/`),
    );
  }

  return {
    element: card("Export", why, form, errors, list),
    show(run) {
      const obstacle =
        run.kind === "image"
          ? "An image model's LoRA needs no export: diffusers loads pytorch_lora_weights.safetensors as it is."
          : !run.has_adapter || !["finished", "stopped", "failed"].includes(run.state)
            ? "A run can be exported once it has finished or been stopped."
            : null;
      refresh(why, obstacle, () => obstacle);
      form.hidden = obstacle !== null;
      adapterField.hidden = run.adapters.length === 0;
      refresh(adapter, run.adapters, () => optionsOf(adapterOptions(run)));
      if (check.disabled !== (run.check_problem !== null))
        check.checked = !(check.disabled = run.check_problem !== null);
      refresh(checkHint, run.check_problem, () =>
        run.check_problem
          ? `Not from here, since ${run.check_problem}.`
          : "Shows how much of the tune the export keeps, on the held-out rows if there are any.",
      );
      refresh(list, run.exports, () => run.exports.toReversed().map(item));
    },
  };
}
