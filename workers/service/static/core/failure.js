// Why a request failed, in the form of the service's own errors.

export const UNREACHABLE = {
  code: "unreachable",
  message: "The service does not answer: check that it runs, and your connection.",
  isPassing: true,
};

function errorIn(body) {
  try {
    return JSON.parse(body).error;
  } catch {
    return null;
  }
}

// `body` need not be the service's, since a proxy answers with pages of its own.
export function failureOf(status, body) {
  const isPassing = [429, 502, 503, 504].includes(status);
  const { code, message } = errorIn(body) ?? {};
  if (typeof code === "string" && typeof message === "string") return { code, message, status, isPassing };
  const cause = status === 413 ? "refuses so large an upload: have its limit raised" : "answered in its place";
  return { code: `http-${status}`, message: `A proxy before the service ${cause}.`, status, isPassing };
}

// The service words its messages for programs and for the command line too.
const FOR_THE_PAGE = [
  [/ \(in the API: [^)]*\)$/, ""],
  [/: this is a mirror, so run `restore .*$/s, ". This is a mirror: have it restored from its source."],
  [/: run `restore --from BACKUP`, or add .*$/s, ". Upload its source again, or have it restored from a backup."],
  [/: run `restore .* `rm --labels .*$/s, ". Have them restored from a backup, or have them reset."],
  [/: run `restore .* `rm --force .*$/s, ". Have it restored from a backup, or remove the version."],
  [/added with --enable freeze-inputs$/, "added again with the pass “freeze-inputs”"],
  [/`derive --dim`/, "a variant"],
  [/(?<=^| )--(compute|weights|max-error|no-check)\b/g, (_, flag) => `“${FIELDS[flag]}”`],
];
const FIELDS = { compute: "Compute in", weights: "Store weights as", "max-error": "Largest error", "no-check": "Skip the check" };

export const forThePage = (message) => FOR_THE_PAGE.reduce((text, [words, instead]) => text.replace(words, instead), message);
