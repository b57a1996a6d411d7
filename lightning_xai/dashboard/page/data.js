// Asking the server for a view, or looking it up in a report. The files of the page share one scope.
const { html, useEffect, useRef, useState } = htmPreact;

const embedded = document.getElementById("embedded");
const REPORT = embedded && JSON.parse(embedded.textContent);
const MOST_REMEMBERED = 200;
const remembered = new Map();

async function fetchView(key) {
  if (REPORT) return REPORT.answers[key] ?? { error: "This is not in the report. TensorBoard's XAI tab has all of the run." };
  try {
    return await (await fetch(`view?ask=${encodeURIComponent(key)}`)).json();
  } catch {
    return { error: "TensorBoard does not answer." };
  }
}

// A completed pass never changes. Views of a whole run are asked again when `version` changes.
function ask(key, version) {
  const slot = `${version} ${key}`;
  if (!remembered.has(slot)) {
    if (remembered.size >= MOST_REMEMBERED) remembered.delete(remembered.keys().next().value);
    remembered.set(slot, fetchView(key).then((answer) => (answer.error && remembered.delete(slot), answer)));
  }
  return remembered.get(slot);
}

// Returns the last answer until the next has come, so that moving the slider does not flicker.
function useView(question, version) {
  const key = question && JSON.stringify(question);
  const [answer, setAnswer] = useState(null);
  useEffect(() => {
    let wanted = true;
    if (key) ask(key, version).then((found) => wanted && setAnswer({ ...found, key }));
    return () => (wanted = false);
  }, [key, version]);
  return key && answer && { ...answer, stale: answer.key !== key };
}

const source = (picture) => `data:image/jpeg;base64,${picture.jpeg ?? REPORT.pictures[picture.shared]}`;
const fixed = (value, digits = 3) => {
  if (value == null) return "undefined";
  const tiny = digits > 2 && Math.abs(value) > 1e-12 && Math.abs(value) < 5e-4; // as an error in a small unit is
  return tiny ? value.toExponential(1) : value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");
};
const whole = (count) => count.toLocaleString("en");
const pValue = (value) => (value == null ? "undefined" : value < 0.0001 ? "< 0.0001" : value.toFixed(4));
const named = (summary, ...kinds) => Object.keys(summary.callbacks).filter((name) => kinds.includes(summary.callbacks[name]));

function passTitle(passes, one) {
  const same = passes.filter((other) => other.stage === one.stage && other.epoch === one.epoch);
  return `epoch ${one.epoch}${same.length > 1 ? ` (${same.indexOf(one) + 1} of ${same.length})` : ""}`;
}
