// The three kinds of chart. Paths are drawn in a unit square that stretches to fit.

function stretched(y, height, ...paths) {
  return svg("svg", { y, height, viewBox: "0 0 1 1", preserveAspectRatio: "none" }, paths);
}

const label = (x, y, anchor, text, kind = "") =>
  svg("text", { x, y, "text-anchor": anchor, class: kind }, text);

/** `value(before, after)` is the height between two samples, or NaN for a gap. */
function timeChart(history, isLive, value, format, ceiling = 0) {
  const [top, height] = [16, 44];
  const start = history[0].time;
  const span = Math.max(history.at(-1).time - start, 1);
  const steps = history.slice(1).map((after, i) => ({
    from: (history[i].time - start) / span,
    to: (after.time - start) / span,
    y: value(history[i], after),
  }));
  const known = steps.filter((step) => Number.isFinite(step.y));
  const most = Math.max(ceiling, ...known.map((step) => step.y));
  const scale = ceiling ? `0 to ${format(ceiling)}` : `peak ${format(most)}`;
  const y = (step) => 1 - step.y / (most || 1);
  const trace = known.map(
    (step, i) => `${known[i - 1]?.to === step.from ? "L" : "M"}${step.from} ${y(step)}H${step.to}`,
  );
  const area = known.map((step) => `M${step.from} 1V${y(step)}H${step.to}V1Z`);
  return svg(
    "svg",
    { height: top + height + 15, role: "img", "aria-label": `History, ${scale}` },
    svg("line", { class: "axis", x1: 0, x2: "100%", y1: top + height, y2: top + height }),
    stretched(
      top,
      height,
      svg("path", { class: "area", d: area.join("") }),
      svg("path", { class: "trace", d: trace.join("") }),
    ),
    label("100%", 10, "end", most ? scale : ""),
    label(0, top + height + 14, "start", isLive ? `${duration(span)} ago` : clockTime(start)),
    label("100%", top + height + 14, "end", isLive ? "now" : clockTime(history.at(-1).time)),
  );
}

/** A bar for each burst of compiles between two times. */
function laneChart(bursts, start, end) {
  const at = (time) => clamp((time - start) / Math.max(end - start, 1e-3), 0, 1);
  const bars = bursts.map((burst) =>
    svg("rect",
      { class: burst.is_warm_up ? "burst warm-up" : "burst", x: percent(at(burst.start), 2), width: percent(Math.max(at(burst.end) - at(burst.start), 1e-4), 2), height: 10 },
      svg("title", {}, `${clockTime(burst.start)}: ${plural(burst.compiles, burst.is_from_disk ? "load" : "compile")} took ${duration(Math.min(burst.seconds, burst.end - burst.start))} at ${burst.where}`)));
  const description = `${plural(sum(bursts, (burst) => burst.compiles), "compile")} over time`;
  return svg("svg", { height: 10, role: "img", "aria-label": description }, svg("rect", { class: "band", width: "100%", height: 10 }), bars);
}

/** Those of `sizes` whose labels do not overprint, keeping the largest. `place` gives pixels. */
function legible(sizes, place, width) {
  let edge = Infinity;
  return sizes.toReversed().filter((size) => {
    const fits = place(size) + width(size) / 2 < edge;
    if (fits) edge = place(size) - width(size) / 2;
    return fits;
  });
}

/** Calls at each size, against the bucket edges. The chart is at least `pixels` wide. */
function sizeChart({ observed, rungs, suggested, is_worth_changing: isWorthChanging }, pixels) {
  const [top, bottom] = [6, 126];
  const ends = [...rungs, observed[0][0], observed.at(-1)[0]];
  const [least, most] = [Math.min(...ends), Math.max(1, ...ends)];
  // The axis spans only what is in use, so that sizes which are close together spread out.
  const first = Math.max(least - 1 - (most - least) / 20, 0);
  // On a linear axis half the buckets of a ladder of doublings would be slivers.
  const stretch = (size) => Math.sqrt(Math.max(size, first)) - Math.sqrt(first);
  const x = (size) => stretch(size) / stretch(most);
  const at = (size) => percent(x(size), 3);
  const tallest = Math.max(...observed.map(([, calls]) => calls));
  const bars = observed.map(([size, calls]) => {
    const width = clamp((x(size) - x(size - 1)) * 0.85, 1.2 / pixels, 16 / pixels);
    return `M${x(size)} 1v${-Math.max(calls / tallest, 0.015)}h${-width}V1Z`;
  });
  const buckets = rungs.map((rung, i) => {
    const low = rungs[i - 1] ?? 0;
    return [
      i % 2 === 0 && svg("rect", { class: "band", x: at(low), y: 0, width: percent(x(rung) - x(low), 3), height: bottom }),
      svg("line", { class: "edge", x1: at(rung), x2: at(rung), y1: 0, y2: bottom + 4 }),
    ];
  });

  const width = (size) => 7.5 * String(size).length + 6;
  const inside = (size) => clamp(x(size) * pixels, width(size) / 2 - 12, pixels + 12 - width(size) / 2);
  const numbers = legible([...new Set([least, ...rungs, most])], inside, width)
    .map((size) => label(percent(inside(size) / pixels, 3), bottom + 27, "middle", String(size)));
  const marks = legible(isWorthChanging ? suggested.rungs : [], (size) => x(size) * pixels, () => 10)
    .map((rung) => label(at(rung), bottom + 12, "middle", "▲", "suggested"));
  return svg(
    "svg",
    { height: bottom + 31, role: "img", "aria-label": `Calls by size, with bucket edges at ${rungs.join(", ")}` },
    buckets,
    stretched(top, bottom - top, svg("path", { class: "bars", d: bars.join("") })),
    svg("line", { class: "axis", x1: 0, x2: "100%", y1: bottom, y2: bottom }),
    numbers,
    marks,
  );
}
