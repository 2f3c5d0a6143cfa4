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
