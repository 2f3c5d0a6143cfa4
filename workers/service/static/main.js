import { byId, later } from "./dom.js";
import { followJobs } from "./jobs.js";
import { modelList, refreshModels } from "./models.js";
import { acceptUploads } from "./uploads.js";
import { versionView } from "./version.js";

function route() {
  const ref = decodeURIComponent(location.hash.slice(1));
  document.title = ref ? `${ref} · onnx-ingest` : "onnx-ingest";
  byId("view").replaceChildren(ref ? later(versionView(ref)) : modelList);
  if (!ref) refreshModels();
  scrollTo(0, 0);
}

addEventListener("hashchange", route);
acceptUploads();
followJobs(() => modelList.isConnected && refreshModels());
route();
