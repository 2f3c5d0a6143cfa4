import { byId, later } from "./dom.js";
import { followJobs } from "./jobs.js";
import { modelList, refreshModels } from "./models.js";
import { acceptUploads } from "./uploads.js";
import { versionView } from "./version.js";

function wantedRef() {
  const text = location.hash.slice(1);
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed, with a % that is no escape
  }
}

function route() {
  const ref = wantedRef();
  document.title = ref ? `${ref} · onnx-ingest` : "onnx-ingest";
  byId("view").replaceChildren(ref ? later(versionView(ref)) : modelList);
  if (!ref) refreshModels();
  scrollTo(0, 0);
}

addEventListener("hashchange", route);
acceptUploads();
followJobs(() => modelList.isConnected && refreshModels());
route();
