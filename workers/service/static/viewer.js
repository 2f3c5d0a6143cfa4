// Runs in Netron's frame. Its requests for the graph and for weights get the token, and the page their failures.

import { UNREACHABLE, failureOf } from "./core/failure.js";
import { credentials } from "./core/token.js";

const API = new URL("../v1/", import.meta.url).href;

window.XMLHttpRequest = class extends XMLHttpRequest {
  open(method, url, ...rest) {
    super.open(method, url, ...rest);
    if (!new URL(url, location).href.startsWith(API)) return;
    for (const header of Object.entries(credentials())) this.setRequestHeader(...header);
    const report = (detail) => frameElement?.dispatchEvent(new CustomEvent("failure", { detail }));
    this.addEventListener("error", () => report(UNREACHABLE));
    this.addEventListener("load", () => {
      if (this.status >= 400) report(failureOf(this.status, new TextDecoder().decode(this.response)));
    });
  }
};
