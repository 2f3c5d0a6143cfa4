// Why a request failed, in the form of the service's own errors.

export const UNREACHABLE = {
  code: "unreachable",
  message: "The service does not answer: check that it runs, and your connection.",
  isPassing: true,
};

// `body` need not be the service's, since a proxy answers with pages of its own.
export function failureOf(status, body) {
  const isPassing = [429, 502, 503, 504].includes(status);
  try {
    const { code, message } = JSON.parse(body).error;
    return { code, message, status, isPassing };
  } catch {
    const cause = status === 413 ? "refuses so large an upload: have its limit raised" : "answered in its place";
    return { code: `http-${status}`, message: `A proxy before the service ${cause}.`, status, isPassing };
  }
}

// The service words its messages for programs and for the command line too.
const FOR_THE_PAGE = [
  [/ \(in the API: [^)]*\)$/, ""],
  [/: (this is a mirror, so )?run `restore .*$/s, "."], // the page has a remedy of its own for damage
  [/`derive --dim`/, "a variant"],
  [/(?<=^| )--(compute|weights|max-error|no-check)\b/g, (_, flag) => `“${FIELDS[flag]}”`],
];
const FIELDS = { compute: "Compute in", weights: "Store weights as", "max-error": "Largest error", "no-check": "Skip the check" };

export const forThePage = (message) => FOR_THE_PAGE.reduce((text, [words, instead]) => text.replace(words, instead), message);
