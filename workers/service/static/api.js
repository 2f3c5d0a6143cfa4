// The service's API. URLs are relative, since the service may be mounted under any path.

import { byId } from "./dom.js";

const KEY = `token ${location.pathname}`;
let signingIn = null;

const credentials = () => (sessionStorage[KEY] ? { Authorization: `Bearer ${sessionStorage[KEY]}` } : {});

function signIn() {
  signingIn ??= new Promise((resolve) => {
    byId("refused").hidden = !sessionStorage[KEY];
    byId("login").onclose = () => {
      if (byId("token").validity.valid) sessionStorage[KEY] = byId("token").value;
      byId("token").value = "";
      signingIn = null;
      resolve();
    };
    byId("login").showModal();
  });
  return signingIn;
}

async function request(url, options = {}) {
  for (;;) {
    const tried = sessionStorage[KEY];
    const response = await fetch(url, { ...options, headers: credentials() });
    if (response.ok) return response;
    if (response.status !== 401) throw (await response.json()).error;
    if (tried === sessionStorage[KEY]) await signIn();
  }
}

export const call = async (url, options) => (await request(url, options)).json();

export const modelUrl = (ref, resource) =>
  `v1/models/${encodeURIComponent(ref)}${resource ? `/-/${resource}` : ""}`;

// For a link or a frame, which can send no token.
export async function ticketed(ref, resource, query = {}) {
  const { ticket } = await call(modelUrl(ref, "ticket"), { method: "POST" });
  return new URL(`${modelUrl(ref, resource)}?${new URLSearchParams({ ...query, ticket })}`, location).href;
}

// Gives batches of changed jobs. EventSource can send no token either.
export async function* jobEvents(signal) {
  const response = await request("v1/jobs/events", { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  yield []; // connected
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    yield events.filter((event) => event.startsWith("data:")).map((event) => JSON.parse(event.slice(5)));
  }
}

// fetch reports no progress of a request's body.
export function upload(name, body, onProgress) {
  return new Promise((resolve, reject) => {
    const sending = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    const fail = () => reject(sending.response?.error ?? { message: "The upload broke off." });
    sending.open("PUT", modelUrl(name));
    for (const header of Object.entries(credentials())) sending.setRequestHeader(...header);
    sending.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    sending.onload = () => (sending.status === 202 ? resolve() : fail());
    sending.onerror = fail;
    sending.send(body);
  });
}
