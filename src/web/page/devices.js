import { api, poll } from "./api.js";
import { bytes, card, fill, h, heading, refresh, svg, UNKNOWN, waiting } from "./dom.js";

const HISTORY = 60; // readings
const histories = new Map();

// `history` may hold nulls, which leave gaps.
function gauge(name, text, history, top) {
  const known = history.at(-1) != null;
  const highest = top ?? Math.max(1, ...history) * 1.25;
  const d = history
    .map((value, i) =>
      value == null
        ? ""
        : `${history[i - 1] == null ? "M" : "L"}${HISTORY - history.length + i},${(39 - (38 * value) / highest).toFixed(1)}h0.01`,
    )
    .join("");
  return h(
    "div.gauge",
    h("dt", name),
    h(
      "dd",
      h("b", known ? text(history.at(-1)) : UNKNOWN),
      known &&
        h("progress", {
          value: top ? history.at(-1) : 0,
          max: top,
          "aria-hidden": "true",
          class: top ? null : "blank",
        }),
      known
        ? svg(
            "svg",
            { viewBox: `0 0 ${HISTORY - 1} 40`, preserveAspectRatio: "none", "aria-hidden": "true" },
            svg("path", { d }),
          )
        : h("small", "Not reported"),
    ),
  );
}

function deviceCard(device, selected) {
  const readings = [...(histories.get(device.id) ?? []), device].slice(-HISTORY);
  histories.set(device.id, readings);
  const history = (key) => readings.map((reading) => reading[key]);
  const total = device.memory_total_bytes ?? device.memory_bytes;
  return card(
    [device.name, " ", h("code", device.id), selected && h("span.badge.finished", "Default")],
    h(
      "p.note",
      `${bytes(total)} of memory${device.integrated ? ", shared with the CPU" : ""}. The lines show the last minute.`,
    ),
    h(
      "dl.gauges",
      gauge("Memory in use", bytes, history("memory_used_bytes"), total),
      gauge("Load", (value) => `${Math.round(value)}%`, history("load_percent"), 100),
      gauge("Temperature", (value) => `${Math.round(value)} °C`, history("temperature_celsius"), 110),
      gauge("Power", (value) => `${Math.round(value)} W`, history("power_watts")),
    ),
  );
}

export function showDevices(root, { signal }) {
  const [errors, list, unusable] = [h("div"), h("div.stack", waiting("Looking for devices…")), h("div")];
  fill(root, heading("Devices"), errors, list, unusable);
  histories.clear();
  poll(signal, 1000, errors, async () => {
    const { devices, selected, problems } = await api("GET", "api/devices", { signal });
    fill(
      list,
      devices.map((device) => deviceCard(device, device.id === selected)),
    );
    refresh(
      unusable,
      problems,
      () =>
        Object.keys(problems).length > 0 &&
        card(
          "Not in use",
          h(
            "dl.reasons",
            Object.entries(problems).map(([name, why]) => [h("dt", h("code", name)), h("dd", why)]),
          ),
        ),
    );
  });
}
