// The service's API. URLs are relative, since the service may be mounted under any path.

import { UNREACHABLE, failureOf } from "./failure.js";
import { queryText } from "./route.js";
import { signIn } from "./login.js";
import { credentials, token } from "./token.js";

const unreachable = () => Promise.reject(UNREACHABLE);

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function signedIn(attempt) {
  for (;;) {
    const tried = token();
    try {
      return await attempt();
    } catch (error) {
      if (error.status !== 401) throw error;
      if (tried === token()) await signIn();
    }
  }
}

export const request = (url, { json, ...options } = {}) =>
  signedIn(async () => {
    const headers = { ...credentials(), ...(json && { "Content-Type": "application/json" }) };
    const body = json && JSON.stringify(json);
    const response = await fetch(url, { ...options, headers, body, cache: "no-store" }).catch(unreachable);
    if (response.ok) return response;
    throw failureOf(response.status, await response.text().catch(unreachable));
  });

export const call = async (url, options) => (await request(url, options)).json().catch(unreachable);

export const modelUrl = (ref, resource, query = {}) =>
  `v1/models/${encodeURIComponent(ref)}${resource ? `/-/${resource}` : ""}${queryText(query)}`;

// Gives batches of changed jobs, and first an empty one. EventSource can send no token.
export async function* jobEvents(signal) {
  const response = await request("v1/jobs/events", { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  yield [];
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    yield events.filter((event) => event.startsWith("data:")).map((event) => JSON.parse(event.slice(5)));
  }
}

// Gives the job. fetch reports no progress of a request's body.
export const upload = (url, body, signal, onProgress) =>
  signedIn(() => new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const sending = new XMLHttpRequest();
    sending.open("PUT", url);
    for (const header of Object.entries(credentials())) sending.setRequestHeader(...header);
    sending.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    sending.onloadend = () => {
      const { status, responseText } = sending;
      const retrySeconds = Number(sending.getResponseHeader("Retry-After"));
      if (status === 202) resolve(JSON.parse(responseText));
      else reject(status ? { ...failureOf(status, responseText), retrySeconds } : UNREACHABLE);
    };
    signal.onabort = () => sending.abort();
    sending.send(body);
  }));

export const save = (href, download = "") => Object.assign(document.createElement("a"), { href, download }).click();
