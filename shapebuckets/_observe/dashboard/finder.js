// The compile finder: where time was lost, when each compile came, and what the process-wide mode made of it.

const TIMELINE_SECONDS = 900;
const MOST_LANES = 5;
const MOST_STALLS = 5;
const LONGEST_PAUSE_IN_A_STALL = 0.25;

function finderRow(row, most, data) {
  const detail = (name, text) => text && html("p", html("span.quiet", `${name}: `), prose(text));
  const { lost, warm_up_seconds: warmUp } = row;
  return withAttributes({ id: `row-${row.id}` }, keyed(row.id, html("li",
    html("div.cost",
      html("strong", duration(lost.seconds)),
      lost.compiles > 0 && html("span.quiet", plural(lost.compiles, "compile")),
      lost.loads > 0 && html("span.quiet", `${count(lost.loads)} from disk`),
      lost.traces > lost.compiles + lost.loads && html("span.quiet", plural(lost.traces, "trace")),
      warmUp > 1e-6 && html("span.quiet", `${duration(warmUp)} in warm-up`),
      meter(lost.seconds / (most || 1), `wide ${row.needs === "edit" ? "warn" : ""}`)),
    html("div.cause",
      html("p",
        row.function && [html("strong", row.card ? link(anchor(row.card), row.function) : row.function), " at "],
        html("span.where", row.where), html("span.quiet", ` · ${row.what}`)),
      row.code && html("p", code(row.code)),
      lost.seconds >= LEAST_SHOWN && html("p.losses", html("span.quiet", "Lost: "), breakdown(lost)),
      detail("Changed", row.changed),
      detail("Traced", row.traced),
      detail("Fix", row.needs ? remedy(row, data) : row.fix)))));
}

function finder(data) {
  const { rows, more_rows: more } = data;
  return keyed("finder", html("section.card.stack.finder",
    html("h3", "Where time is lost, the most first"),
    html("ol.scroll", rows.map((row) => finderRow(row, rows[0].lost.seconds, data))),
    more > 0 && html("p.quiet", code("sb.compile_report()"), ` has ${plural(more, "cheaper row")}.`)));
}

/** The bursts of each row of the report, the costliest row first. */
function byRow(bursts) {
  const groups = new Map();
  for (const burst of bursts) groups.set(burst.id, [...(groups.get(burst.id) ?? []), burst]);
  return [...groups.values()].sort((a, b) => secondsOf(b) - secondsOf(a));
}

const secondsOf = (bursts) => sum(bursts, (burst) => burst.seconds);

/** Runs of compiles with no pause between them, the longest first. */
function stalls(bursts) {
  const found = [];
  for (const burst of bursts.filter((each) => !each.is_warm_up).sort((a, b) => a.start - b.start)) {
    if (!(burst.start - found.at(-1)?.end < LONGEST_PAUSE_IN_A_STALL)) found.push({ start: burst.start, end: 0, bursts: [] });
    found.at(-1).end = Math.max(found.at(-1).end, burst.end);
    found.at(-1).bursts.push(burst);
  }
  return found.sort((a, b) => b.end - b.start - (a.end - a.start));
}

function timeline(data) {
  const now = nowOf(data);
  const bursts = data.bursts.filter((burst) => now - burst.end < TIMELINE_SECONDS);
  if (!bursts.length) return null;
  const start = Math.max(Math.min(...bursts.map((burst) => burst.start)), now - TIMELINE_SECONDS);
  const groups = byRow(bursts);
  const lane = (key, name, ofLane) => keyed(key, html("div.lane", html("p", name), laneChart(ofLane, start, now)));
  const others = groups.slice(MOST_LANES);
  const longest = stalls(bursts).slice(0, MOST_STALLS).map((stall) => [
    clockTime(stall.start), duration(stall.end - stall.start), count(sum(stall.bursts, (burst) => burst.compiles)),
    html("span.wraps", culprit(byRow(stall.bursts)[0][0], data)),
  ]);
  return keyed("timeline", html("section.card.split.timeline",
    html("div",
      html("h3", "When it compiled", bursts.some((burst) => burst.is_from_disk) && " or loaded from disk", bursts.some((burst) => burst.is_warm_up) && "; warm-up is grey"),
      groups.slice(0, MOST_LANES).map((group) => lane(group[0].id, culprit(group[0], data), group)),
      others.length > 0 && lane("others", plural(others.length, "other line"), others.flat()),
      html("div.heading.quiet", html("small", clockTime(start)), html("small", `${hasStopped(data) ? "" : "now, "}${clockTime(now)}`))),
    html("div.stalls",
      html("h3", "The longest stalls"),
      longest.length ? table(["Began", "Took", data.lost.loads ? "Programs" : "Compiles", "Mostly"], longest) : html("p.quiet", "None outside warm-up."))));
}

const isUnderTheMode = ({ causes }) => Object.entries(causes).some(([name, cause]) => name.startsWith("mode_") && cause.count);

function modeCard(data) {
  const { avoided, causes, mode } = data;
  const list = (cause, title, note, noun) => {
    const { lines, worst } = mode[cause];
    const items = worst.map((row) =>
      keyed(row.id, html("li", culprit(row, data),
        html("span.quiet", ` · ${plural(row.count, noun)}`, cause === "mode_unmasked" && `, because of ${row.reason}`))));
    return withAttributes({ "data-list": cause }, html("div",
      html("h3", `${title}: ${plural(lines, "line")}`),
      html("p.quiet", note),
      html("ul.scroll", items, lines > worst.length && html("li.quiet", `and ${count(lines - worst.length)} more`))));
  };
  const net = (name, title, text, note) => html("div", html("h3", title), figure(name, text), html("p.quiet", note));
  const spent = causes.mode_bucket.count + causes.mode_hot.count;
  return keyed("mode", html("section.card.stack.mode",
    html("h2", "The process-wide mode"),
    html("div.row",
      net("avoided", "Compiles avoided", count(avoided.count),
        `It served ${plural(avoided.count + spent, "shape")}, and paid ${plural(spent, "compile")} for that.`),
      net("saved", "Compile time saved", (avoided.seconds < 0 ? "−" : "") + duration(Math.abs(avoided.seconds)),
        "An estimate, from JAX's quickest compile of each program."),
      net("exact", "Left to JAX while new", count(causes.mode_new.count), "A program's first two shapes compile exactly.")),
    html("div.row",
      list("mode_bucket", "Runs bucketed", "New sizes in these buckets compile nothing.", "bucket"),
      list("mode_hot", "Went back to exact shapes", "These came often enough to pay for a compile.", "shape"),
      list("mode_unmasked", "Could not be masked", "Each new shape compiles, as in plain JAX.", "compile"))));
}

/** For a program that is only watched: what the mode could do for it. */
function couldAvoid({ absorbable }) {
  const why = ["by running under ", code("python -m shapebuckets"), ", without ", code("--watch"),
    `. ${plural(absorbable.count, "compile")} came from changes that it absorbs.`];
  return { tone: "plain", answer: `up to ${duration(absorbable.seconds)}`, why };
}
