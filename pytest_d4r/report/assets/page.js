// The list of launches, and the one that is open.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("run").textContent);
const lines = (items) => make("pre", {}, items.join("\n"));

const rows = run.launches.map((launch, number) => make(
  "tr",
  {
    className: launch.outcome,
    tabIndex: 0,
    onclick: () => show(number),
    onkeydown: (event) => event.key === "Enter" && show(number),
  },
  ...launch.cells.map((cell, column) => make("td", {}, cell || (column ? "" : launch.outcome))),
));

async function show(number) {
  const launch = run.launches[number], stored = byId(`pictures-${number}`);
  const pictures = stored ? JSON.parse(stored.textContent) : {};
  rows.forEach((row, other) => row.setAttribute("aria-selected", other === number));
  const sections = launch.outputs.map((output) => make("section", {}, make("h3", {}, output.title), lines(output.lines)));
  byId("detail").replaceChildren(
    make("h2", {}, `${launch.cells[1]}: ${launch.cells[0] || launch.outcome}`),
    lines(launch.lines),
    make("div", { className: "quiet" }, launch.times),
    ...sections,
    make("section", {}, make("h3", {}, "Run it again"), lines([launch.rerun])),
  );
  for (const [index, output] of launch.outputs.entries()) {
    const picture = pictures[output.key];
    sections[index].append(...(picture
      ? [picture.views ? await surfaceViewer(picture) : allocationMap(picture), histogram(picture.histogram)]
      : [make("p", { className: "quiet" }, "The page had no room for this picture. Run this launch alone to see it.")]));
  }
}

function filter() {
  const word = byId("search").value.toLowerCase(), state = byId("verdict").value;
  run.launches.forEach((launch, number) => {
    rows[number].hidden = !launch.cells[1].toLowerCase().includes(word) || Boolean(state && state !== launch.state);
  });
  byId("shown").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

document.title = byId("headline").textContent = run.headline;
byId("devices").textContent = run.lines.join("\n");
byId("columns").append(...run.columns.map((name) => make("th", {}, name)));
byId("launches").append(...rows);
byId("verdict").append(...[...new Set(run.launches.map((launch) => launch.state))].map((state) => new Option(state)));
byId("search").oninput = byId("verdict").oninput = filter;
filter();
const firstOf = (test) => run.launches.findIndex(test);
const opening = [firstOf((l) => l.outcome === "failed"), firstOf((l) => l.outputs.length), 0].find((n) => n >= 0);
if (rows.length) show(opening);
