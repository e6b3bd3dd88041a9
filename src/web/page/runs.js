// The list of runs.

import { api, poll } from "./api.js";
import { badge, count, empty, fill, h, heading, loss, refresh, UNKNOWN, waiting } from "./dom.js";

export const linkTo = (view, name) => `#/${view}?${new URLSearchParams({ name })}`;
export const isActive = (run) => ["running", "stopping", "queued"].includes(run.state);

export function progressOf(run) {
  if (run.state === "queued")
    return run.position > 1 ? `Number ${run.position} for ${run.device}` : `Next for ${run.device}`;
  if (run.step == null) return run.state === "running" ? "Preparing…" : "No steps";
  return `Step ${count(run.step)}${run.steps ? ` of ${count(run.steps)}` : ""}`;
}

export const progressBar = (run) =>
  run.steps != null && h("progress", { value: run.step ?? 0, max: run.steps, "aria-label": "Steps taken" });

function row(run) {
  const when = run.modified
    ? new Date(run.modified * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" })
    : UNKNOWN;
  return h(
    "tr",
    h(
      "th",
      { scope: "row" },
      h("a", { href: linkTo("run", run.name), "data-key": run.name }, run.name),
      h("small", run.model),
    ),
    h("td", badge(run.state)),
    h("td.progress", progressOf(run), progressBar(run)),
    h("td.number.wide", loss(run.loss)),
    h("td.wide", run.device ?? UNKNOWN),
    h("td.wide", when),
  );
}

function table(title, runs) {
  const columns = [
    ["th", "Run"],
    ["th", "State"],
    ["th", "Progress"],
    ["th.number.wide", "Loss"],
    ["th.wide", "Device"],
    ["th.wide", "Last change"],
  ];
  return (
    runs.length > 0 &&
    h(
      "section.card",
      h("h2", title),
      h(
        "table",
        { "aria-label": title },
        h(
          "thead",
          h(
            "tr",
            columns.map(([tag, name]) => h(tag, { scope: "col" }, name)),
          ),
        ),
        h("tbody", runs.map(row)),
      ),
    )
  );
}

export function showRuns(root, { signal, about }) {
  const [errors, list] = [h("div"), h("div.stack", waiting("Looking for runs…"))];
  fill(root, heading("Runs", h("a.button.primary", { href: "#/new" }, "New run")), errors, list);
  poll(signal, 1500, errors, async () => {
    const found = await api("GET", "api/runs", { signal });
    const active = found.runs
      .filter(isActive)
      .sort((a, b) => (a.position ?? 0) - (b.position ?? 0) || a.name.localeCompare(b.name));
    refresh(list, found, () => [
      table("Queue", active),
      table(
        "Earlier runs",
        found.runs.filter((run) => !isActive(run)),
      ),
      found.runs.length === 0 &&
        empty(
          "No runs yet",
          h(
            "p",
            h("a", { href: "#/new", "data-key": "" }, "Fine-tune a model"),
            " on your own rows or images.",
          ),
          h(
            "p",
            "Runs that ",
            h("code", "temper train"),
            " writes under ",
            h("code", about.workspace),
            " appear here too.",
          ),
        ),
      found.cut_short &&
        h("p.warning", "The workspace has too many files to search, so some runs may be missing."),
    ]);
  });
}
