// The cards of the page, from top to bottom. Each is a function of the data.

const figure = (name, text) => withAttributes({ "data-figure": name }, html("div.figure", text));
// A worker has no models while it loads them, but counts wrong tokens and names from the start.
const isWorker = (data) => data.models.length > 0 || Object.keys(data.unrouted).length > 0;
// A program with no bucketed call has no hits and no padding to show.
const hasBuckets = (data) => data.functions.length > 0 || callsOf(data.history.at(-1)) > 0;
const wasteCell = (waste) => [meter(waste, waste > HIGH_PADDING ? "warn" : "good"), html("span.share", percent(waste))];

function pasteable(text) {
  return html("div.paste", code(text), html("button", text === copied ? "Copied" : "Copy"));
}

function answers(data) {
  const card = (name, question, { tone, answer, why }) =>
    keyed(name, html(`section.card.answer.${tone}`, html("h3", question), figure(name, answer), html("p.quiet", why)));
  const advice = changes(data);
  return [
    keyed("answers", html("div.row",
      card("compiling", "Still compiling?", compiling(data)),
      isWorker(data)
        ? card("errors", "Are requests failing?", failing(data))
        : card("lost", "How much time was lost?", lostTime(data)),
      hasBuckets(data)
        ? card("waste", "What does padding cost?", padding(data))
        : data.absorbable.count > 0 && card("avoidable", "What could be avoided?", couldAvoid(data)))),
    keyed("advice", advice.length
      ? html("section.card.answer.advice.warn", html("h3", `What to change (${advice.length})`), html("ul.scroll", advice))
      : html("section.card.answer.advice.good", html("h3", "What to change"), html("p", "Nothing stands out.",
        wasteOf(data) > HIGH_PADDING && " There is much padding, but no other ladder is known to be worth the change."))),
  ];
}

function trends(data) {
  const { history, models } = data;
  const now = history.at(-1);
  // The newest sample may come a moment after the last, which is too short for a rate.
  const even = history.length > 2 ? history.slice(0, -1) : history;
  const grown = (key) => (before, after) => after[key] - before[key];
  const tile = (name, title, text, note, ...chart) =>
    html("section.card", html("h3", title),
      html("div.heading", figure(name, text), html("span.quiet", note)), timeChart(even, !hasStopped(data), ...chart));
  // Short, so that a change shows at once and is not drowned by the calls before it.
  const rateSeconds = data.recent_seconds / 6;
  const latest = latestCalls(data, rateSeconds);
  const hitRate = (a, b) => grown("hits")(a, b) / (callsOf(b) - callsOf(a));
  const requestRate = (a, b) => grown("requests")(a, b) / grown("time")(a, b);
  const perSecond = (rate) => `${rate.toFixed(rate < 10 ? 1 : 0)}/s`;
  const slowest = (key) => Math.max(0, ...models.map((model) => model[key] ?? 0)) || null;
  const generators = models.filter((model) => model.streams);
  const median = generators.length > 1 ? "median of the slowest model" : "median";
  return [
    keyed("calls", html("div.row",
      hasBuckets(data) && tile("hit-rate", `Hit rate, ${latest.when}`, share(latest.hits, callsOf(latest)),
        `${share(now.hits, callsOf(now))} of ${plural(callsOf(now), "call")} in all`, hitRate, percent, 1),
      tile("compiles", "Compiles", count(now.compiles),
        [`${duration(now.compile_seconds)} in the whole process`, now.loads > 0 && `, and ${count(now.loads)} from disk`], grown("compiles"), count),
      now.traces > 0 && tile("traces", "Traces", count(now.traces), "runs of the functions' Python", grown("traces"), count))),
    isWorker(data) && keyed("requests", html("div.row",
      tile("request-rate", "Request rate", perSecond(requestRate(...period(history, rateSeconds)) || 0),
        `${count(now.requests)} in all`, requestRate, perSecond),
      tile("latency", models.length > 1 ? "Latency, p99 of the slowest model" : "Latency, p99", duration(slowest("p99_seconds")),
        `median ${duration(slowest("p50_seconds"))}`, (_, b) => b.p99_seconds || NaN, duration),
      tile("queue", "Queue", count(now.queue), `of ${count(sum(models, (model) => model.max_queue))}`, (_, b) => b.queue, count))),
    generators.length > 0 && keyed("tokens", html("div.row",
      tile("first-token", "Time to first token", duration(slowest("first_token_seconds")), median,
        (_, b) => b.first_token_seconds || NaN, duration),
      tile("per-token", "Time per token", duration(slowest("token_seconds")), median, (_, b) => b.token_seconds || NaN, duration),
      tile("running", "Running sequences", count(now.running),
        `of ${count(sum(generators, (model) => model.max_running))}`, (_, b) => b.running, count))),
  ];
}

function summary(data) {
  const rows = data.functions.map((f) => [
    link(anchor(f.name), f.name), percent(f.cost),
    share(f.recent.hits, callsOf(f.recent)), wasteCell(f.waste), duration(f.compile_seconds),
    count(f.calls), count(f.traces), Object.keys(f.methods).join(", ") || "–",
  ]);
  return keyed("summary", html("section.card.stack.summary",
    html("h3", "Functions, the costliest first"),
    table(["Function", "Cost", "Hit rate", "Padding", "Compiling", "Calls", "Traces", "Method"], rows),
    html("p.quiet", "Cost is the mean of a function's shares of all compile time and of all padded elements. ",
      `Hit rate is of the calls ${recently(data)}.`)));
}

function functionCard(f, pixels) {
  const sizes = Object.entries(f.sizes).filter(([, { observed }]) => observed.length).map(([name, dimension]) =>
    keyed(name, html("div",
      html("h3", `Calls by ${name}`),
      sizeChart(dimension, pixels),
      dimension.is_worth_changing
        ? html("p", html("span.suggested", "▲ "), "Fitted: ", ladder(dimension.suggested), ` would ${promise(name, dimension)}`)
        : dimension.suggested && html("p.quiet", "No other ladder would save much."))));
  const buckets = f.buckets.map((row) => [
    phrases(row.bucket.split(","), ","), count(row.hits), count(row.misses), count(row.compiles),
    callsOf(row) ? wasteCell(row.waste) : "–",
  ]);
  const fallbacks = f.fallback_reasons.map(({ reason, detail, source, calls }) =>
    keyed(reason, html("div.fallback",
      html("p", html("strong", reason), ` sent ${plural(calls, "call")} to the exact shape: `, prose(detail)),
      html("p.quiet", prose(source)))));
  const methods = Object.entries(f.methods).map(([method, calls]) => plural(calls, `${method} call`));
  const facts = [
    ...(methods.length ? methods : [plural(f.calls, "call")]),
    f.is_automatic ? "under the process-wide mode" : plural(f.traces, "trace"),
    plural(f.executables, "executable"), plural(f.evictions, "eviction"),
  ];
  return withAttributes({ id: anchor(f.name) }, keyed(anchor(f.name), html("section.card.stack.function",
    html("div.heading", html("h2", f.name), html("span.quiet", phrases(facts, " · "))),
    fallbacks,
    keyed("split", html("div.split",
      html("div.stack", sizes.length ? sizes : html("p.quiet", "No varying sizes have been seen.")),
      table(["Bucket", "Hits", "Misses", "Compiles", "Padding"], buckets))),
    f.better_buckets && keyed("paste", pasteable(f.better_buckets)))));
}

function footer(data) {
  const occupancy = data.caches.map((cache) =>
    html("div",
      html("p", `${count(cache.buckets)} of ${count(cache.maxsize)} executables`),
      meter(cache.buckets / cache.maxsize, "wide"),
      html("p.quiet", `${cache.fallbacks} of ${cache.max_fallbacks} fallbacks`)));
  const unrouted = sum(Object.values(data.unrouted)) ? [{ name: "(unknown)", requests: data.unrouted, p99_seconds: null }] : [];
  const served = [...data.models, ...unrouted]
    .map(({ name, requests: { 200: answered = 0, ...others }, p99_seconds: p99 }) => {
      const failed = Object.entries(others).filter(([, n]) => n).map(([status, n]) => html("div", `${count(n)} × ${status}`));
      return [name, count(answered), failed.length ? failed : "0", duration(p99)];
    });
  const card = (title, body) => html("section.card.stack", html("h3", title), body);
  return keyed("footer", html("div.row",
    hasBuckets(data) && card(`Cache, with ${plural(data.history.at(-1).evictions, "eviction")} in all`,
      html("div.scroll.stack", occupancy.length ? occupancy : html("p.quiet", "Empty."))),
    isWorker(data) && card("Requests in all", table(["Model", "OK", "Failed", "p99"], served))));
}

/** `pixels` is the least width of a function's chart. */
function cards(given, pixels) {
  const data = { ...given, functions: ranked(given.functions) };
  const hasData = data.rows.length || data.functions.length || data.compiling.length || isWorker(data);
  if (!hasData) {
    return [html("section.card.empty", html("h2", "No data yet"),
      html("p.quiet", "Whatever JAX compiles in this process will appear here."))];
  }
  const found = data.rows.length > 0 && [finder(data), timeline(data)];
  // A worker that has compiled only in warm-up has nothing to find, so its traffic comes first.
  const isSteady = isWorker(data) && !data.latest_lost && !data.rows.some((row) => row.needs);
  return [
    answers(data),
    isUnderTheMode(data) && modeCard(data),
    isSteady ? [trends(data), found] : [found, trends(data)],
    data.functions.length > 1 && summary(data),
    data.functions.map((f) => functionCard(f, pixels)),
    footer(data),
  ].flat(Infinity).filter(Boolean);
}
