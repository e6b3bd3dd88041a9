// A run's best and last adapters.

import { count, loss } from "./dom.js";

// The options of a <select>, with the run's default adapter first. Empty if the best adapter is the last.
export const adapterOptions = (run) =>
  run.adapters.map(({ name, step, valid_loss: held }, index) => [
    name,
    `${name === "best" ? "Best" : "Last"}${index === 0 ? " (default)" : ""}: step ${count(step)}, held-out loss ${loss(held)}`,
  ]);

const preferenceNote = (run) =>
  run.adapters[0]?.name === "best" &&
  `The last adapter is clearly worse on the held-out rows, so “${run.name}” means the best, of step ${count(run.adapters[0].step)}.`;

function unfinishedNote(run) {
  if (!run.has_adapter || run.state === "finished") return null;
  if (run.replacing)
    return "This run is unfinished. Until it is done, chats, exports and downloads get the run that it overwrites.";
  const saved = `: its last adapter is that of step ${count(run.saved_step)} of ${count(run.steps)}`;
  return `This run is unfinished${run.saved_step == null ? "" : saved}.`;
}

export const adapterNotes = (run) => [unfinishedNote(run), preferenceNote(run)].filter(Boolean);
