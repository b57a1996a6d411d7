// The view in the browser's address. TensorBoard owns it, and keeps the fields after `#xai` that it does not know.
import { REPORT } from "./report.js";

const PREFIX = "xai.";
export const HOST = REPORT ? window : parent;

const hashFields = () => HOST.location.hash.slice(1).split("&").filter(Boolean);

export function readAddress() {
  const own = hashFields().filter((field) => field.startsWith(PREFIX));
  return Object.fromEntries(new URLSearchParams(own.map((field) => field.slice(PREFIX.length)).join("&")));
}

export function writeAddress(view, isStep) {
  const own = Object.entries(view).map(([name, value]) => `${PREFIX}${name}=${encodeURIComponent(value)}`);
  const url = new URL(HOST.location.href);
  url.hash = [...hashFields().filter((field) => !field.startsWith(PREFIX)), ...own].join("&");
  if (url.href !== HOST.location.href)
    HOST.history[isStep ? "pushState" : "replaceState"](HOST.history.state, "", url);
}
