// Elements and numbers. A string only ever becomes a text node or an attribute's value.

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function build(element, [first, ...rest]) {
  const hasAttributes = first?.constructor === Object;
  for (const [name, value] of Object.entries(hasAttributes ? first : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(hasAttributes ? rest : [first, ...rest]));
  return element;
}

// h("p.note", {attributes}, ...children), where the attributes may be left out.
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const element = build(document.createElement(tag), rest);
  for (const each of classes) element.classList.add(each);
  return element;
}

export const svg = (tag, ...rest) => build(document.createElementNS("http://www.w3.org/2000/svg", tag), rest);

export const fill = (element, ...children) => element.replaceChildren(...present(children));

const shown = new WeakMap();

// Fills the element only if `state` has changed. The focus goes back to the control with the same data-key.
export function refresh(element, state, children) {
  const signature = JSON.stringify(state);
  if (shown.get(element) === signature) return;
  shown.set(element, signature);
  const key = element.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  fill(element, children());
  if (key === undefined) return;
  const keyed = [...element.querySelectorAll("[data-key]")];
  (keyed.find((each) => each.dataset.key === key) ?? keyed[0] ?? document.querySelector("h1"))?.focus({
    preventScroll: true,
  });
}

let serial = 0;
export const newId = () => `id${++serial}`;

export function field(label, control, hint) {
  control.id ||= newId();
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const help = hint && h("small", { id: `${control.id}-hint` }, hint);
  if (control.type === "checkbox") return h("div.field.check", h("label", control, label), help);
  return h("div.field", h("label", { for: control.id }, label), control, help);
}

// Each option is a value, or [value, label].
export const optionsOf = (options) =>
  options.map((each) => [each].flat()).map(([value, label]) => h("option", { value }, label ?? value));

export const heading = (title, ...beside) => h("div.heading", h("h1", { tabindex: -1 }, title), ...beside);

export function card(title, ...children) {
  const id = newId();
  return h("section.card", { "aria-labelledby": id }, h("h2", { id }, title), ...children);
}

export const empty = (title, ...children) => h("div.empty", h("h2", title), ...children);
export const problem = (error) => h("p.problem", { role: "alert" }, error.message ?? error);
export const waiting = (text) => h("p.waiting", { role: "status" }, text);
export const badge = (state) => h(`span.badge.${state}`, state[0].toUpperCase() + state.slice(1));
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.filter((pair) => pair?.[1] != null).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

// The warnings and notes among a command's log entries.
export const logLines = (log) =>
  log
    .filter(({ level }) => level === "warning" || level === "info")
    .map(({ level, message }) =>
      level === "warning" ? h("p.warning", `Warning: ${message}`) : h("p.note", message),
    );

// A button whose failure shows in `errors`. It keeps the focus while it waits.
export function action(label, errors, act, attributes = {}) {
  const button = h("button", { type: "button", "data-key": label, ...attributes }, label);
  button.addEventListener("click", async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    fill(errors);
    try {
      await act();
    } catch (error) {
      fill(errors, problem(error));
    }
    button.ariaDisabled = null;
  });
  return button;
}

// Each file's name is a button that calls `get` with it. `place` tells its data-key from those of other lists.
export function fileList(files, errors, get, place = "") {
  const link = (name) => action(name, errors, () => get(name), { class: "link", "data-key": place + name });
  const item = (file) => h("li", link(file.name), h("small", bytes(file.bytes)));
  return h("ul.files", files.map(item));
}

export const UNKNOWN = "–";
export const count = (value) => (value == null ? UNKNOWN : Math.round(value).toLocaleString("en"));
export const loss = (value) => (value == null ? UNKNOWN : value.toFixed(4));

export function bytes(value) {
  if (value == null) return UNKNOWN;
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(value) / 10)));
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power === 0 || scaled >= 100 ? 0 : scaled >= 10 ? 1 : 2)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 90 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
