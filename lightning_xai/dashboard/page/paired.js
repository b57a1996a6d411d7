// Paired errors between the chosen pass (A) and any other (B).
const CELL_TITLES = { both_right: "Both right", only_a: "Only A is right", only_b: "Only B is right", both_wrong: "Both wrong" };

// The pass of another run that belongs beside the chosen one: of the same stage, and the nearest in epoch.
function counterpart(at, run) {
  const ofStage = run.passes.filter((one) => one.stage === at.stage);
  const passes = ofStage.length ? ofStage : run.passes;
  const here = at.passes.find((one) => one.number === at.number);
  if (here === at.passes.at(-1)) return passes.at(-1);
  return passes.reduce((best, one) => (Math.abs(one.epoch - here.epoch) <= Math.abs(best.epoch - here.epoch) ? one : best));
}

function Paired({ at }) {
  const run = at.runs.find((one) => one.name === at.against) ?? at.run;
  const previous = at.passes[Math.max(at.passes.findIndex((one) => one.number === at.number) - 1, 0)];
  const other = run.passes.find((one) => one.number === at.againstNumber) ?? (run === at.run ? previous : counterpart(at, run));
  const both = [at.run.name, at.number, run.name, other.number];
  const answer = useView(["paired", ...both]);
  const { name: metric, title } = at.summary.headline;
  const cell = at.cell ?? "both_wrong";
  const pickers = html`<span class="controls">
    <${Picker} label="Run B" value=${run.name} options=${at.runs.map(({ name }) => [name, name])} set=${(against) => at.go({ against, againstNumber: null })} />
    <${Picker} label="Pass B" value=${other.number} set=${(againstNumber) => at.go({ against: run.name, againstNumber })}
      options=${run.passes.map((one) => [one.number, `${one.stage}, ${passTitle(run.passes, one)}`])} />
  </span>`;
  const columns = [textColumn("slice"), numberColumn("count", "count", whole), numberColumn("A", `${metric}_a`, fixed),
    numberColumn("B", `${metric}_b`, fixed), numberColumn("A - B", "difference", fixed), numberColumn("only A", "only_a", whole),
    numberColumn("only B", "only_b", whole), numberColumn("p", "p_value", pValue)];
  const ifRun = (value) => (value == null ? "not run" : fixed(value));
  const ifPaired = (format) => (value) => (value == null ? "" : format(value));
  return html`
    <${Panel} title="A is the chosen pass" action=${pickers}>
      <${Answer} of=${answer}>${({ cells, slices, conditions }) => html`
        <div class="cells">${Object.entries(CELL_TITLES).map(([name, title]) => html`
          <button class="cell ${name}" aria-pressed=${name === cell} onClick=${() => at.go({ cell: name })}><b>${whole(cells[name])}</b>${title}</button>`)}
        </div>
        <p class="note">${title} by slice. P-values are from ${at.summary.test}, respect groups, and are not corrected for the number of slices.</p>
        <${Grid} rows=${slices} columns=${columns} />
        ${conditions.length > 0 && html`<p /><${Grid} rows=${conditions}
          columns=${[textColumn("condition"), numberColumn("A", `${metric}_a`, ifRun), numberColumn("B", `${metric}_b`, ifRun),
            numberColumn("A - B", "difference", ifPaired(fixed)), numberColumn("95% from", "difference_low", ifPaired(fixed)),
            numberColumn("to", "difference_high", ifPaired(fixed)), numberColumn("p", "p_value", ifPaired(pValue))]} />`}`}<//>
    <//>
    ${answer?.cells && html`<${Panel} title=${CELL_TITLES[cell]} note=${cell === "both_wrong" && "Wrong labels gather here."}>
      <${Gallery} question=${["cell", ...both, cell]} prefixes=${["A ", "B "]} />
    <//>`}`;
}
