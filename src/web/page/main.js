// The frame: the theme, and which view the address names.

import { takeTokenFromAddress } from "./access.js";
import { api, pause } from "./api.js";
import { showChat } from "./chat.js";
import { showDevices } from "./devices.js";
import { empty, fill, h, heading, problem } from "./dom.js";
import { showNewRun } from "./new_run.js";
import { showRun } from "./run.js";
import { showRuns } from "./runs.js";

const main = document.getElementById("main");
const theme = document.getElementById("theme");
theme.value = localStorage["temper-theme"] ?? "light dark";
document.documentElement.style.colorScheme = theme.value;
theme.addEventListener(
  "change",
  () => (localStorage["temper-theme"] = document.documentElement.style.colorScheme = theme.value),
);
document.getElementById("skip").addEventListener("click", (event) => {
  event.preventDefault();
  main.focus();
});

const views = {
  runs: { title: "Runs", show: showRuns, needsWorkspace: true },
  run: { title: "Run", show: showRun, needsWorkspace: true, tab: "runs" },
  new: { title: "New run", show: showNewRun, needsWorkspace: true },
  chat: { title: "Chat", show: showChat },
  devices: { title: "Devices", show: showDevices },
};

async function askAbout() {
  for (;;) {
    try {
      await takeTokenFromAddress();
      return await api("GET", "api/about");
    } catch (error) {
      fill(main, problem(error));
      await pause(2000);
    }
  }
}

const about = await askAbout();
fill(
  document.getElementById("about"),
  `Temper ${about.version}`,
  about.workspace && [" · Workspace ", h("code", about.workspace)],
);

let leave = new AbortController();

async function route(event) {
  leave.abort();
  const { signal } = (leave = new AbortController());
  const [path, query] = location.hash.slice(2).split("?");
  const name = Object.hasOwn(views, path) ? path : about.workspace ? "runs" : "chat";
  const view = views[name];
  const run = new URLSearchParams(query).get("name");
  document.title = `${name === "run" ? run : view.title} · Temper`;
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === `#/${view.tab ?? name}` ? "page" : null;

  const root = h("div.stack");
  fill(main, root);
  if (view.needsWorkspace && !about.workspace) {
    const advice = h(
      "p",
      "Its key is for asking its model, so it trains nothing. Start it with ",
      h("code", "--workspace DIR"),
      " to allow that.",
    );
    fill(root, heading(view.title), empty("This server has no workspace", advice));
    return;
  }
  try {
    const loaded = view.show(root, { signal, about, run });
    if (event) root.querySelector("h1").focus({ preventScroll: true });
    scrollTo(0, 0);
    await loaded;
  } catch (error) {
    if (!signal.aborted) root.append(problem(error));
  }
}

addEventListener("hashchange", route);
route();
