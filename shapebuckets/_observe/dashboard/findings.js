// Reads the data as an operator would: is it compiling or failing, and what does that cost?

const HIGH_PADDING = 0.2;
const NOTABLE_SECONDS = 0.05;
const LEAST_SHOWN = 0.0005;
const LOSSES = [
  { key: "compile_seconds", name: "compiles" },
  { key: "load_seconds", name: "loads from disk" },
  { key: "trace_seconds", name: "traces" },
  { key: "padding_seconds", name: "padding", isEstimate: true },
  { key: "transfer_seconds", name: "transfers", isEstimate: true },
];

const code = (text) => html("code", text);
const ladder = ({ rungs, step }) => code(step ? `sb.Multiples(${step})` : `[${rungs.join(", ")}]`);
const callsOf = ({ hits, misses }) => hits + misses;
const paddedOf = (f) => sum(f.buckets, (row) => row.padded_elements);
const anchor = (name) => `function-${encodeURIComponent(name)}`;
const link = (id, ...children) => withAttributes({ href: `#${id}` }, html("a", children));
const nowOf = (data) => data.history.at(-1).time;
const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(seconds)} ago`);
const recently = (data) => `in the last ${duration(data.recent_seconds)}`;
const clockTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
const hasStopped = (data) => Boolean(data.ended_at || data.is_silent);

/** A row of the compile report by its function and line, with a link if it is on the page. */
function culprit({ id, function: name, where }, { rows }) {
  const line = rows.some((row) => row.id === id) ? link(`row-${id}`, where) : where;
  return name ? [code(name), " at ", line] : [line];
}

/** The first and last samples of the `seconds` that end at `history[end]`. */
function period(history, seconds, end = history.length - 1) {
  const start = history.findLast((sample) => history[end].time - sample.time >= seconds) ?? history[0];
  return [start, history[end]];
}

/** How the totals grew in the last `seconds` that had calls, and how long ago those ended. */
function latestCalls({ history }, seconds) {
  const end = history.findLastIndex((sample, i) => i && callsOf(sample) > callsOf(history[i - 1]));
  const now = history.at(-1);
  if (end < 0) return { ...now, when: "so far" };
  const [before, after] = period(history, seconds, end);
  const idle = now.time - after.time;
  const grown = Object.keys(now).map((key) => [key, after[key] - before[key]]);
  const when = idle < seconds ? `last ${duration(seconds)}` : `until ${duration(idle)} ago`;
  return { ...Object.fromEntries(grown), when };
}

/** Recent requests, and those of them that failed as `[status, count]`, the commonest first. */
function recentRequests(data) {
  const [before, now] = period(data.history, data.recent_seconds);
  const failed = Object.entries(now.statuses)
    .map(([status, n]) => [status, n - (before.statuses[status] ?? 0)])
    .filter(([status, n]) => status >= 400 && n > 0);
  return { requests: now.requests - before.requests, failed: failed.sort((a, b) => b[1] - a[1]) };
}

/** Costliest first. Cost is the mean of a function's shares of all compile time and all padding. */
function ranked(functions) {
  const measures = [(f) => f.compile_seconds, paddedOf]
    .map((measure) => [measure, sum(functions, measure)])
    .filter(([, total]) => total);
  const cost = (f) => sum(measures, ([measure, total]) => measure(f) / total / measures.length);
  return functions.map((f) => ({ ...f, cost: cost(f) })).sort((a, b) => b.cost - a.cost);
}

function compiling(data) {
  const last = data.bursts.findLast((burst) => !burst.is_from_disk);
  if (hasStopped(data)) {
    const why = last ? ["The last compile seen was of ", culprit(last, data), `, at ${clockTime(last.end)}.`] : "No compile was seen to end.";
    return { tone: "plain", answer: data.ended_at ? "No, it has ended" : "Not known", why };
  }
  const yes = (...why) => ({ tone: "warn", answer: "Yes", why });
  const program = (bucket) => (bucket === "exact" ? "one exact shape" : `the bucket ${bucket}`);
  // A brief trace is a template meeting a new size, and leads to no compile.
  const [running, ...others] = data.compiling.filter(({ kind, seconds }) => kind !== "trace" || seconds > 1);
  if (running) {
    const what = {
      trace: "being traced",
      bucketed: `compiling for ${program(running.bucket)}`,
      unbucketed: "compiling",
    }[running.kind];
    const where = running.where && ` at ${running.where}`;
    const more = others.length ? `, and ${count(others.length)} more` : "";
    const since = `${running.is_warm_up ? "in warm-up, " : ""}${duration(running.seconds)} so far`;
    return yes(code(running.function), where, ` is ${what} (${since})${more}.`);
  }
  const lost = data.latest_lost;
  if (lost && nowOf(data) - lost.time < data.recent_seconds) {
    return yes(culprit(lost, data), ` compiled ${ago(nowOf(data) - lost.time)}.`);
  }
  const why = last
    ? `The last compile was ${ago(nowOf(data) - last.end)}${last.is_warm_up ? ", in warm-up" : ""}.`
    : data.lost.compiles ? "The last compile was long ago." : "Nothing has compiled.";
  const loads = data.lost.loads > 0 && ` ${plural(data.lost.loads, "executable")} came from disk.`;
  return { tone: "good", answer: "No", why: [why, loads] };
}

/** What the time was lost to, the most first. */
function breakdown(lost) {
  const parts = LOSSES.filter(({ key }) => lost[key] >= LEAST_SHOWN).sort((a, b) => lost[b.key] - lost[a.key]);
  return phrases(parts.map(({ key, name, isEstimate }) => `${isEstimate ? "about " : ""}${duration(lost[key])} to ${name}`), ", ");
}

function lostTime({ lost, causes, warm_up_seconds: warmUp }) {
  const besides = causes.warm_up.count > 0 && html("div", `Warm-up took another ${duration(warmUp)}.`);
  const why = lost.seconds >= LEAST_SHOWN ? [breakdown(lost), "."] : "Next to nothing.";
  return { tone: "plain", answer: duration(lost.seconds), why: [why, besides] };
}

function failing(data) {
  const { requests, failed } = recentRequests(data);
  const failures = sum(failed, ([, n]) => n);
  const unready = data.models.filter((model) => !model.ready).map((model) => [" ", code(model.name), " is not ready."]);
  const loading = !data.models.length && " The models are loading.";
  const statuses = failures > 0 && [": ", phrases(failed.map(([status, n]) => `${count(n)} × ${status}`), ", ")];
  let tone = failures || unready.length || loading ? "warn" : "good";
  if (failures > 0.05 * requests) tone = "bad";
  const why = [requests ? "of " : "", `${plural(requests, "request")} ${recently(data)}`, statuses, ".", unready, loading];
  return { tone, answer: share(failures, requests), why };
}

function wasteOf({ history }) {
  const { padded_elements: padded, useful_elements: useful } = history.at(-1);
  return padded / (padded + useful) || 0;
}

/** Much padding is worth a warning only if it costs time, or if there is a better ladder. */
function padding(data) {
  const { padding_seconds: lost, useful_seconds: useful } = data.lost;
  const isCostly = (lost > NOTABLE_SECONDS && lost > HIGH_PADDING * useful) || aboutLadders(data).length > 0;
  const tone = wasteOf(data) <= HIGH_PADDING ? "good" : isCostly ? "warn" : "plain";
  const why = ["of the elements in varying arguments are padding, or spare slots in a batch.",
    lost > 0 && ` That has cost about ${duration(lost)}.`];
  return { tone, answer: percent(wasteOf(data), 1), why };
}
