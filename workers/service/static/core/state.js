// The state that the view is drawn from: the service's answers, and the user's actions.
// An answer is kept for as long as the view asks for it.

import { call } from "./api.js";
import { redraw } from "./dom.js";

const POLL_MS = 3000;
const POLL_SHARE = 10; // a slow answer is asked for less often

class Answer {
  value = undefined;
  error = null;
  isLoading = false;
  due = Infinity;
  #wanted = null;
  #answered = null;
  #isStale = false;
  #abandoned = new AbortController();

  // A browser has only a few connections, and the service drops a slow question that nobody waits for.
  abandon() {
    this.#abandoned.abort();
  }

  // False while `value` is still that of the slot's last request.
  get isCurrent() {
    return this.#answered === this.#wanted?.id;
  }

  want(url, options) {
    const id = JSON.stringify([url, options.revision ?? options.json]);
    if (id === this.#wanted?.id) return;
    this.#wanted = { id, url, options };
    this.reload();
  }

  // One request at a time: whatever is asked meanwhile becomes one more.
  reload = async () => {
    this.#isStale = true;
    if (this.isLoading) return;
    this.isLoading = true;
    while (this.#isStale) {
      this.#isStale = false;
      const [{ id, url, options }, start] = [this.#wanted, Date.now()];
      try {
        [this.value, this.error] = [await call(url, { ...options, signal: this.#abandoned.signal }), null];
      } catch (error) {
        if (!error.isPassing || id !== this.#answered) this.value = undefined;
        this.error = error;
      }
      this.#answered = id;
      this.due = Date.now() + Math.max(POLL_MS, POLL_SHARE * Math.min(Date.now() - start, POLL_MS));
      redraw();
    }
    this.isLoading = false;
  };
}

let answers = new Map();
let asked = new Map();

// A `live` answer follows the registry. Requests that share a `slot` show the last answer until theirs comes.
// A `revision` stands for a `json` that is too large to compare at every redraw.
export function load(url, { slot = url, live = false, ...options } = {}) {
  const answer = asked.get(slot) ?? answers.get(slot) ?? new Answer();
  asked.set(slot, Object.assign(answer, { live }));
  answer.want(url, options);
  return answer;
}

export function forgetUnasked() {
  for (const [slot, answer] of answers) if (!asked.has(slot)) answer.abandon();
  [answers, asked] = [asked, new Map()];
}

const changeable = () => [...answers.values()].filter((answer) => answer.live || answer.error?.isPassing);

export const refresh = () => Promise.all(changeable().map((answer) => answer.reload()));

// The service announces its own jobs, but not what a command or another service does to the registry.
setInterval(() => {
  if (document.hidden) return;
  for (const answer of changeable()) if (!answer.isLoading && answer.due < Date.now()) answer.reload();
}, POLL_MS / 3);

// Something that the user sets off. It keeps its failure, so that it can be shown and tried again.
export class Action {
  isBusy = false;
  error = null;

  async run(task) {
    if (this.isBusy) return;
    Object.assign(this, { isBusy: true, error: null, again: () => this.run(task) });
    try {
      await task();
    } catch (error) {
      this.error = error;
    }
    this.isBusy = false;
    redraw();
  }
}

// State that starts anew whenever it is asked for under another key.
export function perKey(make) {
  let [lastKey, state] = [];
  return (key) => {
    if (key !== lastKey) [lastKey, state] = [key, make()];
    return state;
  };
}

const ROLES = ["read", "write", "admin"];
export const caller = () => load("v1/whoami", { live: true });
export const may = (role) => ROLES.indexOf(caller().value?.role) >= ROLES.indexOf(role);
