// Lays the page out, and keeps it live.

const POLL_MS = 1500;
const main = document.querySelector("main");

function figure(name, text) {
  const node = html("div.figure", text);
  node.dataset.figure = name;
  return node;
}

function answers(data) {
  const card = (name, question, { tone, answer, why }) =>
    html(`section.card.answer.${tone}`, html("h3", question), figure(name, answer), html("p.quiet", why));
  const advice = changes(data).slice(0, 4);
  return html(
    "div.row.answers",
    card("compiling", "Still compiling?", compiling(data)),
    card("waste", "What does padding cost?", padding(data)),
    advice.length
      ? html("section.card.answer.warn", html("h3", "What to change"), html("ul", advice))
      : card("advice", "What to change", { tone: "good", answer: "Nothing", why: "Nothing stands out." }),
  );
}

function trends({ history, models }) {
  const now = history.at(-1);
  // The newest sample may come a moment after the last, which is too short for a rate.
  const even = history.length > 2 ? history.slice(0, -1) : history;
  const grown = (key) => (before, after) => after[key] - before[key];
  const tile = (name, title, text, note, ...chart) =>
    html("section.card", html("h3", title),
      html("div.heading", figure(name, text), html("span.quiet", note)), timeChart(even, ...chart));
  const calls = now.hits + now.misses;
  const hitRate = (a, b) => grown("hits")(a, b) / (grown("hits")(a, b) + grown("misses")(a, b));
  const requestRate = (a, b) => grown("requests")(a, b) / grown("time")(a, b);
  const perSecond = (rate) => `${rate.toFixed(rate < 10 ? 1 : 0)}/s`;
  const slowest = (key) => Math.max(...models.map((model) => model[key] ?? 0)) || null;
  const from = history[Math.max(history.length - 4, 0)];
  return [
    html("div.row",
      tile("hit-rate", "Hit rate", calls ? percent(now.hits / calls, 1) : "–", `of ${plural(calls, "call")}`, hitRate, percent, 1),
      tile("compiles", "Compiles", count(now.compiles), "in all", grown("compiles"), count),
      tile("compile-time", "Compile time", duration(now.compile_seconds), "in all", grown("compile_seconds"), duration)),
    models.length > 0 && html("div.row",
      tile("request-rate", "Request rate", perSecond(requestRate(from, now) || 0), `${count(now.requests)} in all`, requestRate, perSecond),
      tile("latency", models.length > 1 ? "Latency, p99 of the slowest model" : "Latency, p99", duration(slowest("p99_seconds")), `median ${duration(slowest("p50_seconds"))}`, (_, b) => b.p99_seconds || NaN, duration),
      tile("queue", "Queue", count(now.queue), `of ${count(sum(models, (model) => model.max_queue))}`, (_, b) => b.queue, count)),
  ];
}

function functionCard(f) {
  const pixels = main.clientWidth * (main.clientWidth > 760 ? 0.55 : 0.9);
  const sizes = Object.entries(f.sizes).filter(([, { observed }]) => observed.length).map(([name, dimension]) =>
    html("div",
      html("h3", `Calls by ${name}${dimension.rungs.length ? ", with each bucket's padding above it" : ""}`),
      sizeChart(dimension, pixels),
      isWorthwhile(dimension.suggested)
        ? html("p", html("span.suggested", "▲ "), "Fitted: ", ladder(dimension.suggested.rungs),
          ` would save ${percent(dimension.suggested.saving)}`)
        : dimension.suggested && html("p.quiet", "No ladder of this length would save much.")));
  const buckets = f.buckets.map((row) => [
    row.bucket, count(row.hits), count(row.misses), count(row.compiles),
    row.hits + row.misses ? [meter(row.waste, row.waste > 0.2 ? "warn" : "good"), percent(row.waste)] : "–",
  ]);
  const fallbacks = f.fallback_reasons.map(({ reason, detail, source, calls }) =>
    html("div.fallback",
      html("p", html("strong", reason), ` sent ${plural(calls, "call")} to the exact shape: `, prose(detail)),
      html("p.quiet", prose(source))));
  const facts = [plural(f.calls, "call"), plural(f.executables, "executable"), plural(f.evictions, "eviction")];
  return html("section.card.stack.function",
    html("div.heading", html("h2", f.name), html("span.quiet", facts.join(" · "))),
    fallbacks,
    html("div.split",
      html("div.stack", sizes.length ? sizes : html("p.quiet", "No varying sizes have been seen.")),
      html("div.scroll", table(["Bucket", "Hits", "Misses", "Compiles", "Padding"], buckets))));
}

function footer({ caches, functions, unbucketed, models }) {
  const occupancy = caches.map((cache) => {
    const evictions = sum(functions.filter((f) => f.cache === cache.identity), (f) => f.evictions);
    return html("div",
      html("p", `${count(cache.buckets)} of ${count(cache.maxsize)} executables`),
      meter(cache.buckets / cache.maxsize, "wide"),
      html("p.quiet", `${cache.fallbacks} of ${cache.max_fallbacks} fallbacks · ${plural(evictions, "eviction")}`));
  });
  const bypassed = Object.entries(unbucketed).map(([name, n]) => [name, count(n)]);
  const served = models.map(({ name, requests, p99_seconds: p99 }) => {
    const answered = requests[200] ?? 0;
    return [name, count(answered), count(sum(Object.values(requests)) - answered), duration(p99)];
  });
  const card = (title, ...body) => html("section.card.stack", html("h3", title), html("div.scroll.stack", ...body));
  return html("div.row",
    card("Cache", occupancy.length ? occupancy : html("p.quiet", "Empty.")),
    card("Compiles that bypassed the buckets",
      bypassed.length ? table(["Function", "Compiles"], bypassed) : html("p.quiet", "None.")),
    served.length > 0 && card("Models", table(["Name", "OK", "Failed", "p99"], served)));
}

function render(data) {
  const parts = data.functions.length || data.models.length
    ? [answers(data), trends(data), data.functions.toSorted((a, b) => b.calls - a.calls).map(functionCard)]
    : [html("section.card.empty", html("h2", "No data yet"),
      html("p.quiet", "Call a bucketed function in this process, and it will appear here."))];
  const scrolled = [...main.querySelectorAll(".scroll")].map((node) => node.scrollTop);
  main.replaceChildren();
  fill(main, {}, [...parts, footer(data)]);
  main.querySelectorAll(".scroll").forEach((node, i) => (node.scrollTop = scrolled[i] ?? 0));
}

function showStatus(text, trouble) {
  const [status, banner] = ["#status", "#trouble"].map((id) => document.querySelector(id));
  Object.assign(status, { textContent: text, className: trouble ? "bad" : "good" });
  Object.assign(banner, { textContent: trouble ?? "", hidden: !trouble });
  main.classList.toggle("stale", Boolean(trouble));
}

async function poll() {
  // Not a relative URL, which `fetch` refuses if the page's own has a password in it.
  const url = `${location.origin}${location.pathname}/data`;
  const response = await fetch(url, { signal: AbortSignal.timeout(10_000) }).catch(() => null);
  const data = response?.ok && (await response.json().catch(() => null));
  setTimeout(poll, POLL_MS);
  if (data) {
    showStatus("Live");
    if (getSelection().isCollapsed) render(data); // or nobody could copy a ladder
  } else if (response?.status === 401) {
    showStatus("Locked", "The worker wants its token. Reload, and give it as the password.");
  } else {
    showStatus("Not answering", "The process has gone, or cannot be reached. These are its last numbers. Still trying…");
  }
}

poll();
