// Asking the server for a view, or looking it up in a report.
import { useEffect, useState } from "./preact.js";
import { REPORT } from "./report.js";
import { store, update } from "./store.js";
import { inOrder } from "./text.js";

const MOST_REMEMBERED = 200;
const PATIENCE_MILLISECONDS = 60_000;
const POLL_MILLISECONDS = 3000;
const UNANSWERED = { error: "TensorBoard does not answer.", unanswered: true };
const remembered = new Map();

async function fetchView(key) {
  if (REPORT)
    return (
      REPORT.answers[key] ?? {
        error: "The report leaves this out. TensorBoard's XAI tab has all of the run.",
      }
    );
  try {
    const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    return await (await fetch(`view?ask=${encodeURIComponent(key)}`, { signal, cache: "no-store" })).json();
  } catch {
    return UNANSWERED;
  }
}

// A completed pass never changes. Views of a whole run are asked again when `version` changes.
function ask(key, version) {
  const slot = `${store.generation} ${version} ${key}`;
  if (!remembered.has(slot)) {
    if (remembered.size >= MOST_REMEMBERED) remembered.delete(remembered.keys().next().value);
    const asked = fetchView(key);
    asked.then((answer) => answer.error && remembered.delete(slot));
    remembered.set(slot, asked);
  }
  return remembered.get(slot);
}

// Returns the answer to a question. Until that has come, it returns the one before, marked as `stale`.
export function useView(question, version) {
  const key = question ? JSON.stringify(question) : null;
  const [answer, setAnswer] = useState(null);
  const { generation } = store;
  const retry = answer?.unanswered || answer?.retrying ? store.tick : null;
  const current = answer?.key === key && answer?.generation === generation;
  useEffect(() => {
    if (!key) return;
    let wanted = true;
    if (!current) update({ waiting: store.waiting + 1 });
    ask(key, version).then((found) => {
      if (!current) update({ waiting: store.waiting - 1 });
      // What is known stays while the server is away: a failed gate must not vanish.
      const keeps = found.unanswered && current && !answer.error;
      if (wanted) setAnswer(keeps ? { ...answer, retrying: true } : { ...found, key, generation });
    });
    return () => {
      wanted = false;
    };
  }, [key, version, generation, retry]);
  return key && answer && { ...answer, stale: !current };
}

// A folder that has been emptied and used again has other passes under the same names.
function noteRuns({ runs, problems }) {
  const seriesOf = (some) =>
    new Map(some.flatMap(({ name, passes }) => passes.map((one) => [`${one.number} ${name}`, one.series])));
  const now = seriesOf(runs);
  const replaced = [...seriesOf(store.runs ?? [])].some(([pass, series]) => now.get(pass) !== series);
  const isNew = (name) => store.runs?.length && !store.runs.some((run) => run.name === name);
  const newRuns = runs.map(({ name }) => name).filter((name) => isNew(name) || store.newRuns.includes(name));
  runs.sort((a, b) => inOrder(a.name, b.name));
  update({ runs, problems, newRuns, generation: store.generation + replaced });
}

export async function poll() {
  if (!store.runs || (innerWidth > 0 && !document.hidden)) {
    const listing = await fetchView('["runs"]');
    if (listing.runs) noteRuns(listing);
    const problems = listing.error && !listing.unanswered ? [listing.error] : store.problems;
    update({ offline: Boolean(listing.unanswered), problems, tick: store.tick + 1 });
  }
  if (!REPORT) setTimeout(poll, POLL_MILLISECONDS);
}
