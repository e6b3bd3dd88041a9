// What a new run would see, and the memory that it would take.

import { api, loadImage } from "./api.js";
import { action, bytes, count, facts, h, logLines } from "./dom.js";

const PARTS = {
  weights: "Weights",
  adapter: "Adapter",
  optimizer: "Optimiser",
  workspace: "Activations",
  positions: "Positions",
};

function textRow(row, data) {
  return h(
    "li",
    h(
      "small",
      `${row.file === data ? "Line" : `${row.file}, line`} ${row.line} · ${count(row.tokens)} tokens`,
    ),
    h(
      "pre",
      row.spans.map(({ text, trained }) => (trained ? h("mark", text) : text)),
    ),
  );
}

function imageRow(row) {
  const image = loadImage(h("img", { alt: row.file.split("/").at(-1) }), row.file);
  image.style.aspectRatio = `${row.width} / ${row.height}`;
  image.style.scale = `${row.flip_x ? -1 : 1} ${row.flip_y ? -1 : 1}`;
  return h("figure", image, h("figcaption", h("small", `${row.width} × ${row.height}`), row.caption));
}

// `turnTo` shows the page that starts at a row.
export function previewOf({ rows, more, page_rows: pageRows, log }, data, first, turnTo) {
  const images = rows[0]?.caption !== undefined;
  const errors = h("div");
  return [
    logLines(log),
    !images &&
      h("p.note", "The model sees all of this text, and learns to write ", h("mark", "what is marked"), "."),
    images
      ? h("div.images", rows.map(imageRow))
      : h(
          "ol.rows",
          { tabindex: 0, "aria-label": "Rows" },
          rows.map((row) => textRow(row, data)),
        ),
    (more || first > 0) &&
      h(
        "div.heading",
        h("small", `${first + 1} to ${first + rows.length}`),
        h(
          "div.actions",
          first > 0 && action("Previous", errors, () => turnTo(first - pageRows)),
          more && action("Next", errors, () => turnTo(first + pageRows)),
        ),
      ),
    errors,
  ];
}

// Where the choice is left open, the base is quantised only if it does not fit, or fits only by streaming.
export async function makePlan(recipe, signal) {
  const ask = (options) =>
    api("POST", "api/plan", { body: { ...recipe, options }, signal }).then(
      (plan) => ({ plan, options }),
      (error) => ({ error, options }),
    );
  const whole = await ask(recipe.options);
  const cramped = whole.plan ? whole.plan.streamed_layers > 0 : whole.error.code === "out_of_memory";
  if (recipe.options.quantize || !cramped) return whole;
  const small = await ask({ ...recipe.options, quantize: "nf4" });
  return small.plan ? { ...small, quantised: true } : whole;
}

export function planOf({ plan, quantised }, device) {
  const parts = Object.entries(PARTS).filter(([key]) => plan.bytes[key] > 0);
  const segments = parts.map(([key]) => {
    const segment = h(`span.${key}`);
    segment.style.flexGrow = plan.bytes[key];
    return segment;
  });
  return [
    h("p.total", h("b", bytes(plan.bytes.total)), ` of ${bytes(device.memory_bytes)} on ${plan.device_name}`),
    h("div.bar", { "aria-hidden": "true" }, segments),
    h(
      "div.legend.blocks",
      parts.map(([key, name]) => h(`span.${key}`, `${name} ${bytes(plan.bytes[key])}`)),
    ),
    quantised &&
      h("p.warning", "The base does not fit as it is stored, so this run keeps it in 4 bits (NF4)."),
    facts([
      ["Tokens in a pass", count(plan.micro_batch_tokens)],
      ["Recomputed layers", plan.recomputed_layers],
      plan.streamed_layers > 0 && ["Streamed layers", plan.streamed_layers],
      plan.bytes.host > 0 && ["On the host", bytes(plan.bytes.host)],
    ]),
    logLines(plan.log.filter(({ event }) => !event)), // the events, device and plan, are shown above
  ];
}
