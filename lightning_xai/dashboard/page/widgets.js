// Small pieces that several views use.
import { html } from "./preact.js";
import { REPORT } from "./report.js";
import { adjust, store } from "./store.js";
import { fixed, whole } from "./text.js";

const IN_UNITS = /^(mae|rmse|bias|spread)/; // figures that are no shares, however small

export function Panel({ title, note, action, wide, tall, children }) {
  return html`<section class="panel ${wide ? "wide" : ""} ${tall ? "tall" : ""}">
    <header><h2>${title}</h2>${action && html`<span class="controls">${action}</span>`}</header>
    ${note && html`<p class="note">${note}</p>`}${children}
  </section>`;
}

export const Empty = ({ children }) => html`<p class="empty">${children}</p>`;
export const Badge = ({ tone, children }) => html`<span class="badge ${tone ?? ""}">${children}</span>`;

// Shows `children(answer)` once the answer is there. An earlier one fades, so that it is not taken for it.
export function Answer({ of, children }) {
  if (!of || (of.error && of.stale)) return html`<${Empty}>Loading…<//>`;
  if (of.error) return html`<p class="empty error" role="alert">${of.error}</p>`;
  return html`<div aria-busy=${of.stale}>${children(of)}</div>`;
}

// An option is [value, text], or a text that is its own value.
export function Picker({ label, value, options, set }) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return html`<label class="field">${label}
    <select aria-label=${label} onChange=${(event) => set(pairs[event.target.selectedIndex][0])}>
      ${pairs.map(([option, text]) => html`<option value=${text} selected=${option === value}>${text}</option>`)}
    </select>
  </label>`;
}

export const Search = ({ label, field }) =>
  html`<input type="search" placeholder=${label} value=${store.view[field] ?? ""} onInput=${(event) => adjust({ [field]: event.target.value })} />`;

export function Pager({ page, of, set }) {
  const last = Math.ceil(of.count / of.size) - 1;
  if (last < 1) return null;
  if (REPORT)
    return html`<p class="pager">The first ${of.size} of ${whole(of.count)}. TensorBoard's XAI tab has the others.</p>`;
  return html`<p class="pager">
    <button disabled=${page === 0} onClick=${() => set(Math.min(page - 1, last))}>Previous</button>
    ${whole(Math.min(page * of.size + 1, of.count))}–${whole(Math.min((page + 1) * of.size, of.count))} of ${whole(of.count)}
    <button disabled=${page >= last} onClick=${() => set(page + 1)}>Next</button>
  </p>`;
}

export function Interval({ value, low, high, name }) {
  if (value == null) return html`<span class="note">undefined</span>`;
  const percent = (share) => `${100 * share}%`;
  const drawn = low != null && low >= 0 && high != null && high <= 1 && !IN_UNITS.test(name);
  return html`<span class="interval" title=${low != null && `${fixed(low)} to ${fixed(high)}`}>
    ${fixed(value)}${!drawn && low != null && html` <span class="note">(${fixed(low)} to ${fixed(high)})</span>`}
    ${
      drawn &&
      html`<span class="track">
      <i style=${{ left: percent(low), width: percent(high - low) }} /><b style=${{ left: percent(value) }} />
    </span>`
    }
  </span>`;
}

// The attributes that make any element act as a link, if there is an action.
export const linkTo = (action) =>
  action && {
    "data-link": "",
    tabindex: 0,
    onClick: action,
    onKeyDown: (event) => event.key === "Enter" && action(event),
  };

export const Prediction = ({ right, prediction, confidence, prefix }) =>
  html`<span class=${right != null && (right ? "right" : "wrong")}>${prefix}→ ${prediction}${confidence != null && html` <small>${fixed(confidence, 2)}</small>`}</span>`;
