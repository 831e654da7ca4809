// Reads the data as an operator would: is it compiling, why, and what should change?

const RECENT_SECONDS = 60;
const isWorthwhile = (suggested) => suggested?.saving >= 0.03;
const ladder = (rungs) => html("code", `[${rungs.join(", ")}]`);

/** How much a running total has grown lately. */
function lately({ history }, key) {
  const now = history.at(-1);
  return now[key] - history.find((sample) => now.time - sample.time <= RECENT_SECONDS)[key];
}

function compiling(data) {
  const latest = data.functions
    .filter((f) => f.last_compile)
    .sort((a, b) => a.last_compile.seconds_ago - b.last_compile.seconds_ago)[0];
  if (data.models.some((model) => !model.ready)) {
    return { tone: "warn", answer: "Warming up", why: "Requests are refused until it is ready." };
  }
  const { seconds_ago: age = Infinity, bucket, is_warm_up: isWarmUp } = latest?.last_compile ?? {};
  const when = age < 1 ? "just now" : `${duration(age)} ago`;
  if (age < RECENT_SECONDS && !isWarmUp) {
    let cause = `needed the bucket ${bucket}`;
    if (bucket === "exact") cause = "compiled for one exact shape";
    else if (latest.evictions && lately(data, "evictions")) cause += ", and its cache is full";
    return { tone: "warn", answer: "Yes", why: [html("code", latest.name), ` ${cause}, ${when}.`] };
  }
  if (data.unbucketed_seconds_ago !== null && data.unbucketed_seconds_ago < Math.min(age, RECENT_SECONDS)) {
    return { tone: "warn", answer: "Yes", why: "Code outside the bucketed functions compiled in the last minute." };
  }
  const why = latest ? `The last compile was ${when}${isWarmUp ? ", in warm-up" : ""}.` : "Nothing has compiled.";
  return { tone: "good", answer: "No", why };
}

function padding({ functions }) {
  const rows = functions.flatMap((f) => f.buckets);
  const padded = sum(rows, (row) => row.padded_elements);
  const share = padded / (padded + sum(rows, (row) => row.useful_elements)) || 0;
  const why = "of the elements in varying arguments are padding.";
  return { tone: share > 0.2 ? "warn" : "good", answer: percent(share, 1), why };
}

/** The most urgent comes first. */
function changes(data) {
  const each = (advise) => data.functions.flatMap((f) => advise(f, html("code", f.name)) || []);
  const item = (...parts) => html("li", parts);
  const [bypass] = Object.entries(data.unbucketed).sort((a, b) => b[1] - a[1]);
  return [
    ...data.models
      .filter((model) => model.queue >= 0.8 * model.max_queue)
      .map((model) => item("Add a replica: the queue of ", html("code", model.name), " is nearly full.")),
    ...each(({ fallback_reasons: [first] }, name) =>
      first && item(name, ` compiles for each size because of ${first.reason}. Its card has the line and the way out.`)),
    ...each((f, name) =>
      f.evictions > 0 && !f.fallbacks && lately(data, "evictions") > 0 &&
      item("Give ", name, " a larger ", html("code", "sb.Cache"), ", or fewer buckets: it is losing warm ones.")),
    ...each((f, name) =>
      f.misses > 0 && !f.fallbacks && !f.evictions && f.last_compile?.seconds_ago < RECENT_SECONDS &&
      item("Warm ", name, ` up: ${plural(f.misses, "call")} found no executable ready.`)),
    ...data.functions.flatMap((f) =>
      Object.entries(f.sizes)
        .filter(([, { suggested }]) => isWorthwhile(suggested) && f.calls >= 100)
        .map(([dimension, { suggested }]) =>
          item("Give ", html("code", f.name), " the buckets ", ladder(suggested.rungs),
            ` for ${dimension}, to save ${percent(suggested.saving)} of its work.`))),
    bypass?.[1] >= 10 && lately(data, "unbucketed") > 0 &&
      item("Move ", html("code", bypass[0]), ` into a bucketed function: it has compiled ${count(bypass[1])} times.`),
  ].filter(Boolean);
}
