// Asks for a token when the service wants one.

import { h, redraw } from "./dom.js";
import { forgetToken, setToken, token } from "./token.js";

let asking = null;
let attempts = 0;

export function signIn() {
  asking ??= Promise.withResolvers();
  redraw();
  return asking.promise;
}

// During an upload the browser asks before it leaves. A user who goes on working has chosen to stay.
export function signOut(hasUnsent) {
  if (!hasUnsent) forgetToken();
  const stayed = new AbortController();
  addEventListener("pagehide", forgetToken, { signal: stayed.signal });
  for (const kind of ["pointerdown", "keydown"]) addEventListener(kind, () => stayed.abort(), { signal: stayed.signal });
  location.reload();
}

function submit(event) {
  setToken(event.target.elements.token.value.trim());
  asking.resolve();
  asking = null;
  attempts += 1;
}

const open = (dialog) => dialog.isConnected && dialog.showModal();

export const signInDialog = () =>
  asking && h("dialog.opaque", { key: attempts, created: open, onclose: (event) => open(event.target) },
    h("form.stack", { onsubmit: submit },
      h("h2", "This service needs a token"),
      h("input", {
        name: "token", type: "password", required: true, autocomplete: "off", "aria-label": "Token",
        pattern: "\\s*[!-~]+\\s*", title: "A token has only ASCII letters, digits and signs.",
      }),
      token() && h("p.bad", "That token was refused."),
      h("button.primary", "Sign in")));
