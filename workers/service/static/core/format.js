// Figures as text.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const roughly = (number) => compact.format(number);

const shares = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 });
export const percent = (share) => shares.format(share);

const moments = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });
export const when = (time) => moments.format(new Date(time));

const days = new Intl.DateTimeFormat([], { dateStyle: "medium" });
export const day = (time) => days.format(new Date(time));

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)}\u00a0${["B", "kB", "MB", "GB", "TB"][power]}`;
}
