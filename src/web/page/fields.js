// The options of a new run, and their defaults for a device.

import { field, h, optionsOf } from "./dom.js";

const GiB = 2 ** 30;

// The first suits the device. These are open to all, so they need no token.
export function suggestedModels(kind, device) {
  if (kind === "image") return ["Tongyi-MAI/Z-Image-Turbo", "Tongyi-MAI/Z-Image"];
  const memory = device.id === "cpu" ? 0 : device.memory_bytes / (device.integrated ? 2 : 1);
  const models = [
    [22, "Qwen/Qwen3-8B"],
    [11, "Qwen/Qwen3-4B-Instruct-2507"],
    [5, "Qwen/Qwen2.5-1.5B-Instruct"],
    [2, "Qwen/Qwen3-0.6B"],
    [0, "HuggingFaceTB/SmolLM2-135M-Instruct"],
  ];
  return models.filter(([least]) => memory >= least * GiB).map(([, name]) => name);
}

export const suggestedResolution = (device) =>
  device.id !== "cpu" && device.memory_bytes >= 22 * GiB ? 1024 : 512;

const NARROW_LETTERS = 18; // of a default that fits half of the form's width

// Where the page's default is not the command's.
const AUTOMATIC = { quantize: "4 bits only if need be", "sample-size": "the resolution" };

// A field for each option in the table of `temper train`. One that is left empty has that command's default.
function controlOf({ type, choices, name }, { templates, quantize_labels: labels }) {
  if (name === "chat-template") return h("select", optionsOf([["", "Default"], ...templates]));
  if (name === "quantize") choices = choices.map((each) => [each, labels[each]]);
  if (choices.length > 0) return h("select", optionsOf([["", "Default"], ...choices]));
  if (type === "switch") return h("input", { type: "checkbox" });
  if (type === "texts" || name === "system") return h("textarea", { rows: 2 });
  return h("input", { autocomplete: "off", spellcheck: "false", inputmode: isNumber(type) ? "decimal" : null });
}

const isNumber = (type) => type === "integer" || type === "number";

function fieldOf(option, offered) {
  const control = controlOf(option, offered);
  const hint = option.help + (option.type === "texts" ? ", one on each line." : ".");
  const element = field(option.page.label, control, hint);
  return { ...option, ...option.page, control, element };
}

function valueOf({ type, control }) {
  if (type === "switch") return control.checked;
  const text = control.value.trim();
  return text && type === "texts" ? text.split(/\s*\n\s*/) : text;
}

export function optionFields(offered) {
  const all = offered.options.map((option) => fieldOf(option, offered));
  const control = (name) => all.find((each) => each.name === name).control;
  const grid = (fields) =>
    h(
      "div.fields",
      fields.map((each) => each.element),
    );
  const sections = [...new Set(all.map((each) => each.heading))].map((heading) => {
    const fields = all.filter((each) => !each.first && each.heading === heading);
    return { fields, element: h("section", h("h3", heading), grid(fields)) };
  });
  // Of two numbers that exclude each other, the one that is typed last counts.
  for (const option of all.filter(({ type }) => isNumber(type))) {
    for (const rival of option.excludes.map(control)) {
      option.control.addEventListener("input", () => (rival.value = ""));
      rival.addEventListener("input", () => (option.control.value = ""));
    }
  }
  return {
    elements: [
      grid(all.filter((each) => each.first)),
      h(
        "details",
        h("summary", "More options"),
        sections.map((each) => each.element),
      ),
    ],
    control,
    // The commands' messages name flags, where the page has fields.
    explain: (message) =>
      all
        .filter(({ flag, element }) => !element.hidden && message.match(/--[\w-]+/g)?.includes(flag))
        .map(({ flag, label, first }) =>
          h("p.note", h("code", flag), ` is “${label}” here${first ? "" : ", under More options"}.`),
        ),
    showFor(kind) {
      for (const { element, control: input, kinds, name, type } of all) {
        element.hidden = !(kind in kinds);
        const usual = AUTOMATIC[name] ?? kinds[kind]?.default_text ?? "";
        element.classList.toggle("whole", !isNumber(type) || usual.length > NARROW_LETTERS);
        if (input.options) input.options[0].text = usual ? `Default: ${usual}` : "Default";
        else input.placeholder = usual;
      }
      for (const { element, fields } of sections) element.hidden = fields.every((each) => each.element.hidden);
    },
    values() {
      const given = all.filter((each) => !each.element.hidden && valueOf(each));
      const values = Object.fromEntries(given.map((each) => [each.name, valueOf(each)]));
      if (values["sample-prompt"] && values.resolution)
        values["sample-size"] ??= values.resolution.split(",").at(-1);
      return values;
    },
  };
}
