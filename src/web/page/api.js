// Requests to the server.

import { askForAccess, authorization } from "./access.js";
import { problem, refresh } from "./dom.js";

export const address = (path, query = {}) =>
  Object.keys(query).length ? `${path}?${new URLSearchParams(query)}` : path;

export function errorOf(status, text) {
  let [message, code] = [`the server answered with status ${status}`, null];
  try {
    ({ message, code } = JSON.parse(text).error);
  } catch {
    // The body is not our JSON: a proxy's error page, for example.
  }
  return Object.assign(new Error(message), { status, code });
}

export async function request(method, path, { query, body, signal } = {}) {
  const offline = document.getElementById("offline");
  for (;;) {
    const sent = authorization();
    let response;
    try {
      const headers = { ...sent, ...(body && { "Content-Type": "application/json" }) };
      response = await fetch(address(path, query), {
        method,
        headers,
        signal,
        body: body && JSON.stringify(body),
      });
    } catch (error) {
      if (signal?.aborted) throw error;
      offline.hidden = false;
      throw Object.assign(new Error("the server does not answer"), { offline: true });
    }
    offline.hidden = true;
    if (response.ok) return response;
    const error = errorOf(response.status, await response.text());
    if (error.status !== 401) throw error;
    if (sent.Authorization === authorization().Authorization) await askForAccess(error.code);
  }
}

export const api = async (...args) => (await request(...args)).json();

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Calls `update` until the signal aborts, but not in a hidden tab. The result makes the next call come at once.
// A failure shows in `errors`, in place of what was there.
export function poll(signal, milliseconds, errors, update) {
  const showError = (error) => refresh(errors, error?.message ?? null, () => error && problem(error));
  let wake = () => {};
  (async () => {
    while (!signal.aborted) {
      const woken = new Promise((resolve) => (wake = resolve));
      try {
        await update();
        showError(null);
      } catch (error) {
        if (!signal.aborted && !error.offline) showError(error);
      }
      await Promise.race([woken, pause(milliseconds)]);
      if (document.hidden)
        await new Promise((resolve) =>
          document.addEventListener("visibilitychange", resolve, { once: true }),
        );
    }
  })();
  return () => wake();
}

// Fetched rather than linked, since an <img> cannot send the key or the token.
export function loadImage(image, name) {
  const watcher = new IntersectionObserver(async ([entry]) => {
    if (!entry.isIntersecting) return;
    watcher.disconnect();
    try {
      const url = URL.createObjectURL(
        await (await request("GET", "api/image", { query: { name } })).blob(),
      );
      image.src = url;
      await image.decode().finally(() => URL.revokeObjectURL(url));
    } catch {
      image.classList.add("missing");
    }
  });
  watcher.observe(image);
  return image;
}

export async function download(run, part) {
  const { url } = await api("POST", "api/run/download", { query: { run, part } });
  Object.assign(document.createElement("a"), { href: url.slice(1), download: "" }).click();
}
