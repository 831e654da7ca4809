// What to change. Advice on requests and compiles rests on the last minute, so it goes away once it
// has been followed. A loss that a pause does not mend keeps its advice; see `finder.py`.

const FEWEST_CALLS_TO_FIT = 10;
const MOST_NAMED = 3;
const STATUS_ADVICE = {
  400: "Check what the clients send: the worker's log has each reason.",
  401: "Check the clients' token.",
  403: "They named another site in Host or Origin. Behind a proxy, set a token.",
  404: "Check the model's name and version in the clients.",
  408: "A client sent its body, or read its stream, too slowly. Check its network, or raise `--max-queue-seconds`.",
  413: "Send less in each request, or raise `--max-body-bytes`.",
  415: "Have the clients compress with gzip or deflate, or not at all: the worker reads no other `Content-Encoding`.",
  429: "Add a replica: the queue has been full.",
  499: "The clients left before their answers. Raise their timeout, or add a replica.",
  500: "Read the worker's log for the model's error.",
  503: "The worker was not ready, or they waited too long in its queue.",
};
const OTHER_STATUS_ADVICE = "The worker's log has each reason.";

const item = (key, ...parts) => keyed(key, html("li", parts));

/** The first few of `items`, each as `show` has it, and how many are left. */
function some(items, show) {
  const more = items.length - MOST_NAMED;
  return [items.slice(0, MOST_NAMED).map((each, i) => [i ? ", " : "", show(each)]), more > 0 && ` and ${count(more)} more`];
}

function aboutTheWorker(data) {
  const stuck = data.models.filter((model) => model.stuck_seconds !== null);
  const unwell = data.models.filter((model) => model.queue >= 0.8 * model.max_queue && !stuck.includes(model));
  return [
    ...stuck.map(({ name, stuck_seconds: seconds }) =>
      item(`stuck ${name}`, code(name), ` has been stuck on one run for ${duration(seconds)}, and refuses requests. `,
        "Restart the worker. If the run is only slow, raise ", code("--max-run-seconds"), ".")),
    ...recentRequests(data).failed
      .filter(([status]) => !(status === "503" && stuck.length))
      .map(([status, n]) => item(status, `${plural(n, "request")} got ${status}. `, prose(STATUS_ADVICE[status] ?? OTHER_STATUS_ADVICE))),
    ...unwell.map(({ name }) => item(`queue ${name}`, "Add a replica: the queue of ", code(name), " is nearly full.")),
  ];
}

/** What a row of the compile report calls for. A warm-up would not outlast a cache that is too small. */
function remedy(row, { functions }) {
  if (row.needs === "edit") return row.fix;
  const isEvicting = functions.find((f) => f.name === row.card)?.recent.evictions;
  return isEvicting
    ? "warm buckets are being evicted; raise `sb.Cache(maxsize=...)`, or use fewer buckets"
    : "calls waited for a bucket; call `warmup` before the first, with sizes up to the largest";
}

/** Rows with one remedy are one item, and the item that has lost the most time comes first. */
function aboutCompiles(data) {
  const groups = new Map();
  for (const row of data.rows.filter(({ needs }) => needs)) {
    const fix = remedy(row, data);
    groups.set(fix, [...(groups.get(fix) ?? []), row]);
  }
  const lost = (rows) => sum(rows, (row) => row.lost.seconds);
  return [...groups]
    .sort(([, a], [, b]) => lost(b) - lost(a))
    .map(([fix, rows]) =>
      item(fix, html("strong", duration(lost(rows))), " lost by ", some(rows, (row) => culprit(row, data)), ": ", prose(fix), "."));
}

/** What a fitted ladder gains. The share is of the whole function's cost, by the engine's cost model. */
function promise(name, { suggested: { saving, padding, is_coarse: isCoarse }, curve }) {
  const saved = `save ${saving < 0.01 ? "under 1%" : `about ${percent(saving)}`} of the function's ${curve.measure}`;
  return isCoarse ? `cut the padding of ${name} to ${percent(padding)} and ${saved}` : saved;
}

function aboutLadders({ functions }) {
  const isCoarse = (f) => Object.values(f.sizes).some(({ suggested }) => suggested?.is_coarse);
  const worthIt = functions
    .filter((f) => f.better_buckets && (f.calls >= FEWEST_CALLS_TO_FIT || isCoarse(f)))
    .sort((a, b) => paddedOf(b) - paddedOf(a));
  const [first, rest] = [worthIt.slice(0, MOST_NAMED), worthIt.slice(MOST_NAMED)];
  const savings = (f) => Object.entries(f.sizes)
    .filter(([, dimension]) => dimension.is_worth_changing)
    .map(([name, dimension], i) => [i ? "; and " : "", ladder(dimension.suggested), ` for ${name}, to ${promise(name, dimension)}`]);
  return [
    ...first.map((f) => item(`ladder ${f.name}`, "Give ", code(f.name), " the buckets ", savings(f), ".", pasteable(f.better_buckets))),
    rest.length > 0 && item("ladders", "The cards of ", some(rest, (f) => link(anchor(f.name), f.name)), " have better buckets too."),
  ].filter(Boolean);
}

const changes = (data) => [...aboutTheWorker(data), ...aboutCompiles(data), ...aboutLadders(data)];
