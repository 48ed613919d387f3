// Why the run failed, and all else that belongs to no single launch.

const HEADER_REASONS = 2;

/** One item for each reason, as its text and links. */
function reasonsForFailure(run) {
  const noun = run.isCompileOnly ? ["module"] : ["launch", "launches"];
  const failures = run.failures.map(({ verdict, count, worst }) => {
    const launch = run.launches[worst];
    const reason = (launch.reasons[0] ?? "see pytest's output").split("\n")[0];
    return [
      `${counted(count, ...noun)} failed as ${verdict}${count > 1 ? "; the worst is" : ":"} `,
      linkTo({ launch: launch.address }, launch.cells[1]),
      `: ${reason}`,
    ];
  });
  return [...run.problems.map((problem) => [problem]), ...failures];
}

/** However many reasons and captures there are, the header stays a few lines tall. */
function fillHeader(run) {
  document.title = run.headline;
  byId("headline").textContent = run.headline;
  byId("headline").className = run.hasFailed ? "failed" : "";
  const reasons = reasonsForFailure(run);
  const shown = reasons.slice(0, HEADER_REASONS);
  if (reasons.length > shown.length) {
    const more = counted(reasons.length - shown.length, "more reason");
    shown.push([linkTo({ view: "summary" }, `and ${more}`)]);
  }
  shown.push(...run.warnings.slice(0, 1).map((warning) => [warning]));
  byId("why").append(...shown.map((reason) => make("li", {}, reason)));
  byId("to-summary").replaceWith(linkTo({ view: "summary" }, "Summary of the run"));
}

function listSection(title, items) {
  if (!items.length) return null;
  const list = make("ul", {}, items.map((item) => make("li", {}, item)));
  return make("section", {}, make("h3", {}, title), list);
}

function tableSection({ title, columns, textColumns, rows }) {
  const table = plainTable(title, columns, rows, (column) => column >= textColumns);
  return make("section", {}, make("h3", {}, title), table);
}

class SummaryView {
  constructor(run) {
    const kernels = run.code ? kernelsOfRun(run) : [];
    this.kernels = kernels.length ? new KernelsView(run.code, kernels) : null;
    this.element = make(
      "div",
      {},
      make("h2", {}, "Summary of the run"),
      run.isCompileOnly && nothingRanNotice(),
      Boolean(run.code?.changed) && make("p", { class: "sentence" }, `${run.code.changed}.`),
      listSection("Why it failed", reasonsForFailure(run)),
      listSection("Not gated", run.warnings),
      run.code && totalsSection(run.code, run.code.totals),
      this.kernels && this.kernels.element,
      run.tables.map(tableSection),
      listSection("Remarks", run.remarks),
      listSection("Devices and inputs", run.devices),
      listSection("Notes", run.notes),
    );
  }

  followAddress() {
    this.kernels?.followAddress();
  }
}
