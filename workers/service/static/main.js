import { h, mount } from "./core/dom.js";
import { caller, forgetUnasked, may } from "./core/state.js";
import { route } from "./core/route.js";
import { signInDialog, signOut } from "./core/login.js";
import { token } from "./core/token.js";
import { chip, linkButton, problem } from "./core/widgets.js";
import { activityCard } from "./intake/activity.js";
import { acceptDrops, chooser } from "./intake/picker.js";
import { connection, followJobs } from "./intake/jobs.js";
import { hasPlan, planCard } from "./intake/plan.js";
import { isSending, rows } from "./intake/transfers.js";
import { modelList } from "./models.js";
import { versionView } from "./version/version.js";

const hasUnsent = () => isSending() || hasPlan();

function header() {
  const who = caller().value;
  return h("header",
    h("a.brand", { href: "#" }, h("img", { src: "static/icon.svg", alt: "" }), "onnx-ingest"),
    h("span.connection", { role: "status" }, connection.isLost && "The service does not answer. Reconnecting…"),
    token() && who && h("span.chips", who.name, chip("role", who.role), linkButton("Sign out", () => signOut(hasUnsent()))));
}

function page() {
  const { value, error, reload } = caller();
  const isWide = route.ref && route.query.tab === "graph" && !rows.length; // an upload's outcome is never hidden
  const content = [
    header(),
    h(isWide ? "div.columns.wide" : "div.columns",
      h("aside.stack", !value && error && problem(error, reload), may("write") && chooser(), activityCard()),
      h("main.stack", planCard(), route.ref ? versionView(route.ref) : modelList())),
    signInDialog(),
  ];
  forgetUnasked();
  return content;
}

addEventListener("beforeunload", (event) => hasUnsent() && event.preventDefault());
mount(document.getElementById("page"), page);
acceptDrops();
followJobs();
