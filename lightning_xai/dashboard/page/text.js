// Numbers and names as text.
export const inOrder = new Intl.Collator("en", { numeric: true }).compare;
export const whole = (count) => count.toLocaleString("en");
export const pValue = (value) =>
  value == null ? "undefined" : value < 0.0001 ? "< 0.0001" : value.toFixed(4);

export function fixed(value, digits = 3) {
  if (value == null) return "undefined";
  const tiny = digits > 2 && Math.abs(value) > 1e-12 && Math.abs(value) < 5e-4; // as an error in a small unit is
  return tiny ? value.toExponential(1) : value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");
}

// Whether a text has every word of a search, in any case and with any accents.
export function hasWords(text, search = "") {
  const plain = (some) => some.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  return plain(search)
    .split(/\s+/)
    .every((word) => plain(text).includes(word));
}

// A budget from a scalar's name, which has four digits, as people write it: 0.001961 is 0.5/255.
export function budget(change) {
  const value = Number(change.replace("epsilon=", ""));
  const levels = Math.round(value * 255 * 20) / 20;
  const isLevel =
    value < 0.2 && Number((levels / 255).toPrecision(4)) === value && Number(value.toPrecision(3)) !== value;
  return isLevel ? `${levels}/255` : String(value);
}

export function passTitle(passes, one) {
  const same = passes.filter((other) => other.stage === one.stage && other.epoch === one.epoch);
  return `epoch ${one.epoch}${same.length > 1 ? ` (${same.indexOf(one) + 1} of ${same.length})` : ""}`;
}
