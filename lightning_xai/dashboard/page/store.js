// All of the page's state. `view` holds texts only, and is what the address holds.
import { HOST, readAddress, writeAddress } from "./address.js";
import { useEffect, useState } from "./preact.js";
import { REPORT } from "./report.js";

export const store = {
  view: Object.keys(readAddress()).length ? readAddress() : { ...REPORT?.start },
  following: null, // whether the view moves to each new pass; null until the runs are known
  runs: null,
  problems: [],
  newRuns: [],
  notice: "",
  offline: false,
  waiting: 0, // questions without an answer yet
  tick: 0, // counts the polls
  generation: 0, // rises when the answers so far may be of a run that is gone
};
const listeners = new Set();

export function update(change) {
  Object.assign(store, change);
  for (const listener of listeners) listener();
}

// Draws the caller, and so all below it, on each change.
export function useStore() {
  const [, redraw] = useState(0);
  useEffect(() => {
    const listener = () => redraw((count) => count + 1);
    listeners.add(listener);
    listener();
    return () => listeners.delete(listener);
  }, []);
  return store;
}

function changeView(change, isStep) {
  const entries = Object.entries({ ...store.view, ...change }).filter(
    ([, value]) => value != null && value !== "",
  );
  const view = Object.fromEntries(entries.map(([name, value]) => [name, String(value)]));
  writeAddress(view, isStep);
  update({ view });
}

// A step that Back undoes. Whatever it opens begins at its first page.
export function go(change) {
  store.notice = "";
  changeView({ page: null, sample: null, origin: null, ...change }, true);
}

// A change that is no step of its own, such as a keystroke or a slider's move.
export const adjust = (change) => changeView(change, false);

export function followAddress() {
  HOST.addEventListener("popstate", () => update({ view: readAddress(), following: null, notice: "" }));
}
