// What lets this tab in: the server's key, or without one the token in the address that it printed.

// The token is shared by the tabs of this host and port, which a cookie would not tell apart from other ports.
const [KEY, TOKEN] = ["temper-key", "temper-token"];
let asking = null;

const bearer = (secret) => (secret ? { Authorization: `Bearer ${secret}` } : {});
export const authorization = () => bearer(sessionStorage[KEY] ?? localStorage[TOKEN]);

// An old address, from the history say, does not replace a token that works.
export async function takeTokenFromAddress() {
  const token = location.search.match(/[?&]token=(\w+)/)?.[1];
  if (!token) return;
  if (!localStorage[TOKEN] || (await fetch("api/about", { headers: bearer(token) })).ok)
    localStorage[TOKEN] = token;
  history.replaceState(null, "", location.pathname + location.hash);
}

function ask(name, advice, keep) {
  const [dialog, input, hint] = ["-dialog", "", "-hint"].map((end) => document.getElementById(name + end));
  hint.textContent = advice;
  input.value = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => {
      if (input.validity.valid) keep(input.value.trim());
      input.value = "";
      asking = null;
      resolve();
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}

// `code` is that of the server's refusal.
export function askForAccess(code) {
  if (code !== "invalid_token") {
    const advice = sessionStorage[KEY]
      ? "That key is not right."
      : "It was given as --api-key or TEMPER_API_KEY. Only this tab keeps it.";
    return (asking ??= ask("key", advice, (key) => (sessionStorage[KEY] = key)));
  }
  if (sessionStorage[KEY]) return sessionStorage.removeItem(KEY); // an earlier server's
  const advice = localStorage[TOKEN]
    ? "This browser's token is not the server's, which makes a new one each time that it starts."
    : "If the address is lost, start the server again. Runs go on meanwhile.";
  return (asking ??= ask("token", advice, (text) => (localStorage[TOKEN] = text.match(/token=(\w+)/)?.[1] ?? text)));
}

// The new address has been opened in another tab.
addEventListener("storage", ({ key }) => {
  if (key !== TOKEN) return;
  document.getElementById("token").value = "";
  document.getElementById("token-dialog").close();
});
