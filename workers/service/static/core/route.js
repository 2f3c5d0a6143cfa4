// The view is in the URL: `#REF?tab=…` for a version, and `#?q=…` for the list.

import { redraw, shieldingNewcomers } from "./dom.js";

export const route = { ref: "", query: {} };

function read() {
  const [, ref, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  route.query = Object.fromEntries(new URLSearchParams(query));
  try {
    route.ref = decodeURIComponent(ref);
  } catch {
    route.ref = ref; // typed, with a % that is no escape
  }
  document.title = route.ref ? `${route.ref} · onnx-ingest` : "onnx-ingest";
  redraw();
}

// With no `?` if nothing is left. Repeats a name for the items of a list.
export function queryText(query) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => value || value === 0)));
  return text && `?${text}`;
}

export const href = (ref, query = {}) =>
  `#${encodeURIComponent(ref).replaceAll("%2F", "/").replaceAll("%40", "@")}${queryText(query)}`;

export const hrefWith = (changes) => href(route.ref, { ...route.query, ...changes });

// For what is typed or unfolded, which is no step for the Back button.
export function adjust(changes, ref = route.ref) {
  history.replaceState(null, "", href(ref, { ...route.query, ...changes }));
  read();
}

addEventListener("hashchange", () => {
  const { ref, query } = route;
  read();
  if (ref !== route.ref || query.page !== route.query.page) shieldingNewcomers(() => scrollTo(0, 0));
});
read();
