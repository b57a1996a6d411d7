// Paired errors between the chosen pass and any other.
import { Gallery } from "./gallery.js";
import { Grid, numberColumn, textColumn } from "./grid.js";
import { counterpart, runNamed } from "./place.js";
import { html } from "./preact.js";
import { canAsk, REPORT } from "./report.js";
import { useView } from "./server.js";
import { go, store } from "./store.js";
import { fixed, passTitle, pValue, whole } from "./text.js";
import { Answer, Empty, Panel, Picker } from "./widgets.js";

const cellTitles = ([own, other]) => ({
  both_right: "Both right",
  only_a: `Only ${own} is right`,
  only_b: `Only ${other} is right`,
  both_wrong: "Both wrong",
});

// The chosen run is A, unless `lightning-xai compare` has called it B.
export const lettersOf = (at) => (REPORT && at.run.name.startsWith("B: ") ? ["B", "A"] : ["A", "B"]);

function Differences({ at, answer }) {
  const [a, b] = lettersOf(at);
  const { name: metric, title } = at.summary.headline;
  const orElse = (text, format) => (value) => (value == null ? text : format(value));
  const sides = (format) => [numberColumn(a, `${metric}_a`, format), numberColumn(b, `${metric}_b`, format)];
  const ofSlices = [
    textColumn("slice"),
    numberColumn("count", "count", whole),
    ...sides(fixed),
    numberColumn(`${a} - ${b}`, "difference", fixed),
    numberColumn(`only ${a}`, "only_a", whole),
    numberColumn(`only ${b}`, "only_b", whole),
    numberColumn("p", "p_value", pValue),
  ];
  const ofConditions = [
    textColumn("condition"),
    ...sides(orElse("not run", fixed)),
    numberColumn(`${a} - ${b}`, "difference", orElse("", fixed)),
    numberColumn("95% from", "difference_low", orElse("", fixed)),
    numberColumn("to", "difference_high", orElse("", fixed)),
    numberColumn("p", "p_value", orElse("", pValue)),
  ];
  return html`
    <p class="note">${title} by slice. P-values are from ${at.summary.test}, respect groups, and are not corrected for the number of slices.</p>
    <${Grid} rows=${answer.slices} columns=${ofSlices} />
    ${answer.conditions.length > 0 && html`<p /><${Grid} rows=${answer.conditions} columns=${ofConditions} />`}`;
}

export function Paired({ at }) {
  const { view } = store;
  const run = runNamed(view.against) ?? at.run;
  const usual = run === at.run ? at.passes[at.passes.indexOf(at.pass) - 1] : counterpart(at, run);
  const pairWith = (one) => [at.run.name, at.pass.number, run.name, one.number];
  const others = run.passes.filter((one) => one !== at.pass && canAsk(["paired", ...pairWith(one)]));
  const other = others.find(({ number }) => number === Number(view.againstPass)) ?? usual;
  const answer = useView(other && ["paired", ...pairWith(other)]);
  const letters = lettersOf(at);
  const titles = cellTitles(letters);
  const cell = view.cell in titles ? view.cell : "both_wrong";
  const options = [
    ...(other ? [] : [[null, "none"]]),
    ...others.map((one) => [one.number, `${one.stage}, ${passTitle(run.passes, one)}`]),
  ];
  const pickers = html`
    <${Picker} label="Run ${letters[1]}" value=${run.name} options=${store.runs.map(({ name }) => name)} set=${(against) => go({ against, againstPass: null })} />
    <${Picker} label="Pass ${letters[1]}" value=${other?.number ?? null} options=${options} set=${(againstPass) => go({ against: run.name, againstPass })} />`;
  return html`
    <${Panel} title="${letters[0]} is the chosen pass: ${at.stage}, ${passTitle(at.passes, at.pass)}" action=${pickers}>
      ${
        !other
          ? html`<${Empty}>This is the first pass, so it has no earlier one. Choose another pass or run to compare it with.<//>`
          : html`<${Answer} of=${answer}>${() => html`
        <div class="cells">${Object.entries(titles).map(
          ([name, title]) => html`
          <button class="cell" aria-pressed=${name === cell} onClick=${() => go({ cell: name })}><b>${whole(answer.cells[name])}</b>${title}</button>`,
        )}
        </div>
        <${Differences} at=${at} answer=${answer} />`}<//>`
      }
    <//>
    ${
      answer?.cells &&
      html`<${Panel} title=${titles[cell]} note=${cell === "both_wrong" && "Wrong labels gather here."}>
      <${Gallery} at=${at} question=${["cell", ...pairWith(other), cell]} letters=${letters} />
    <//>`
    }`;
}
