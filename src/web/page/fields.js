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

// A key is a flag of `temper train`. A field that is left empty has that command's default, which `usual` tells.
const FIELDS = [
  { key: "epochs", label: "Epochs", usual: "Automatic", kind: "text", main: true },
  { key: "steps", label: "Steps", usual: { text: "From the epochs", image: "2000" }, main: true },
  { key: "lr", label: "Learning rate", usual: "Automatic", main: true },
  { key: "rank", label: "LoRA rank", usual: "16", main: true },
  { key: "resolution", label: "Resolution", usual: "1024", kind: "image", main: true },
  {
    key: "trigger",
    label: "Trigger word",
    usual: "None",
    kind: "image",
    main: true,
    words: true,
    wide: true,
  },
  {
    key: "sample-prompt",
    label: "Sample prompts",
    usual: "[trigger] on the moon",
    hint: "One on each line.",
    kind: "image",
    main: true,
    lines: true,
    wide: true,
  },
  {
    key: "quantize",
    label: "Base weights",
    choices: [
      ["", "Automatic: 4 bits only if need be"],
      ["none", "As stored"],
      ["int8", "8 bits"],
      ["nf4", "4 bits (QLoRA)"],
    ],
    main: true,
    wide: true,
  },
  { key: "batch-size", label: "Batch size", usual: "Automatic" },
  { key: "max-length", label: "Longest row", usual: "The model's context", kind: "text" },
  { key: "valid", label: "Held-out share", usual: { text: "0.05", image: "0" } },
  { key: "alpha", label: "LoRA alpha", usual: "The rank" },
  { key: "warmup", label: "Warm-up steps", usual: { text: "A tenth", image: "0" } },
  { key: "schedule", label: "Schedule", choices: [["", "Default"], "cosine", "linear", "constant"] },
  { key: "save-every", label: "Steps between saves", usual: "Five minutes" },
  { key: "seed", label: "Seed", usual: "0" },
  {
    key: "optimizer",
    label: "Optimiser",
    choices: [
      ["", "AdamW"],
      ["adamw8bit", "AdamW, 8 bits"],
    ],
  },
  { key: "memory-limit", label: "Memory limit", usual: "What is free", words: true },
  { key: "sample-every", label: "Steps between samples", usual: "First and last", kind: "image" },
  { key: "sample-size", label: "Sample size", usual: "The resolution", kind: "image", words: true },
  { key: "default-caption", label: "Caption where there is none", kind: "image", words: true, wide: true },
  {
    key: "caption-column",
    label: "Captions' column in metadata.jsonl",
    usual: "text, caption or prompt",
    kind: "image",
    words: true,
    wide: true,
  },
  {
    key: "no-folder-names",
    label: "Take no repeats or captions from folders such as 10_name",
    kind: "image",
    check: true,
    wide: true,
  },
  { key: "flip-x", label: "Also train on mirror images", kind: "image", check: true, wide: true },
  {
    key: "columns",
    label: "Columns",
    usual: "prompt=email,completion=topic",
    hint: "If your rows have other names for their fields.",
    kind: "text",
    words: true,
    wide: true,
  },
  {
    key: "text-rows",
    label: "A row of plain text is",
    choices: [
      ["", "A file"],
      ["paragraph", "A paragraph"],
      ["line", "A line"],
    ],
    kind: "text",
    wide: true,
  },
  { key: "encoding", label: "The data's encoding", usual: "UTF-8", kind: "text", words: true },
  {
    key: "thinking",
    label: "Thinking",
    choices: [
      ["", "Default"],
      ["on", "On"],
      ["off", "Off"],
    ],
    kind: "text",
  },
  {
    key: "system",
    label: "System message",
    hint: "For rows that have none. The tune keeps it as its default.",
    kind: "text",
    paragraphs: true,
    wide: true,
  },
  {
    key: "no-system",
    label: "Leave out the system message of the run to start from",
    kind: "text",
    check: true,
    wide: true,
  },
  {
    key: "chat-template",
    label: "Chat template",
    hint: "Any .jinja file in the workspace.",
    choices: [["", "The model's"]],
    kind: "text",
    wide: true,
  },
  {
    key: "special-tokens",
    label: "Special tokens that the text may spell",
    usual: "None",
    hint: "With commas between them. Others stay text.",
    kind: "text",
    words: true,
    wide: true,
  },
  {
    key: "train-embeddings",
    label: "Train the embeddings and the head",
    kind: "text",
    check: true,
    wide: true,
  },
  { key: "allow-untrained-tokens", label: "Allow untrained tokens", kind: "text", check: true, wide: true },
  { key: "allow-cut-rows", label: "Go on if long rows lose much by the cut", kind: "text", check: true, wide: true },
  { key: "skip-bad-rows", label: "Skip what cannot be read", check: true, wide: true },
];

function controlOf({ choices, check, lines, paragraphs, words }) {
  if (choices) return h("select", optionsOf(choices));
  if (check) return h("input", { type: "checkbox" });
  return lines || paragraphs
    ? h("textarea", { rows: 2 })
    : h("input", { autocomplete: "off", spellcheck: "false", inputmode: words ? null : "decimal" });
}

export function optionFields(templates) {
  const all = FIELDS.map((spec) => {
    const control = controlOf(spec);
    const element = field(spec.label, control, spec.hint);
    element.classList.toggle("whole", spec.wide === true);
    return { ...spec, control, element };
  });
  const group = (main) =>
    h(
      "div.fields",
      all.filter((each) => !each.main === !main).map((each) => each.element),
    );
  const control = (key) => all.find((each) => each.key === key).control;
  control("chat-template").append(...optionsOf(templates));
  for (const [one, other] of [
    ["epochs", "steps"],
    ["steps", "epochs"],
  ])
    control(one).addEventListener("input", () => (control(other).value = ""));
  return {
    elements: [group(true), h("details", h("summary", "More options"), group(false))],
    control,
    // The commands' messages name flags, where the page has fields.
    explain: (message) =>
      all
        .filter(({ key, element }) => !element.hidden && message.match(/--[\w-]+/g)?.includes(`--${key}`))
        .map(({ key, label, main }) =>
          h("p.note", h("code", `--${key}`), ` is “${label}” here${main ? "" : ", under More options"}.`),
        ),
    showFor(kind) {
      for (const each of all) {
        each.element.hidden = (each.kind ?? kind) !== kind;
        if (each.usual) each.control.placeholder = each.usual[kind] ?? each.usual;
      }
    },
    values() {
      const options = {};
      for (const { key, control: input, element, check, lines } of all) {
        const value = check ? input.checked : input.value.trim();
        if (value && !element.hidden)
          options[key] = lines
            ? value
                .split("\n")
                .map((line) => line.trim())
                .filter(Boolean)
            : value;
      }
      if (options["sample-prompt"] && options.resolution)
        options["sample-size"] ??= options.resolution.split(",").at(-1);
      return options;
    },
  };
}
