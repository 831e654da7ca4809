// The two kinds of chart. Paths are drawn in a unit square that stretches to fit.

function stretched(y, height, ...paths) {
  return svg("svg", { y, height, viewBox: "0 0 1 1", preserveAspectRatio: "none" }, paths);
}

const label = (x, y, anchor, text, kind = "") =>
  svg("text", { x, y, "text-anchor": anchor, class: kind }, text);

/** `value(before, after)` is the height between two samples, or NaN for a gap. */
function timeChart(history, value, format, ceiling = 0) {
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
  const y = (step) => 1 - step.y / (most || 1);
  const trace = known.map(
    (step, i) => `${known[i - 1]?.to === step.from ? "L" : "M"}${step.from} ${y(step)}H${step.to}`,
  );
  const area = known.map((step) => `M${step.from} 1V${y(step)}H${step.to}V1Z`);
  return svg(
    "svg",
    { height: top + height + 15, role: "img", "aria-label": `Peak ${format(most)}` },
    svg("line", { class: "axis", x1: 0, x2: "100%", y1: top + height, y2: top + height }),
    stretched(
      top,
      height,
      svg("path", { class: "area", d: area.join("") }),
      svg("path", { class: "trace", d: trace.join("") }),
    ),
    label("100%", 10, "end", most ? `peak ${format(most)}` : ""),
    label(0, top + height + 14, "start", `${duration(span)} ago`),
    label("100%", top + height + 14, "end", "now"),
  );
}

/** Calls at each size, against the bucket edges. `pixels` is roughly the chart's width. */
function sizeChart({ observed, rungs, suggested }, pixels) {
  const [top, height] = [20, 120];
  const bottom = top + height;
  const last = Math.max(1, ...rungs, observed.at(-1)?.[0] ?? 0);
  // On a linear axis half the buckets of a ladder of doublings would be slivers.
  const x = (size) => Math.sqrt(Math.max(size, 0) / last);
  const at = (size) => percent(x(size), 3);
  const tallest = Math.max(...observed.map(([, calls]) => calls));
  const bars = observed.map(([size, calls]) => {
    const width = Math.max((x(size) - x(size - 1)) * 0.85, 1.2 / pixels);
    return `M${x(size)} 1v${-Math.max(calls / tallest, 0.015)}h${-width}V1Z`;
  });

  let labelled = -1;
  const buckets = rungs.map((rung, i) => {
    const low = rungs[i - 1] ?? 0;
    const width = x(rung) - x(low);
    const inside = observed.filter(([size]) => low < size && size <= rung);
    const waste = 1 - sum(inside, ([size, n]) => size * n) / sum(inside, ([, n]) => rung * n);
    const hasRoom = (x(rung) - labelled) * pixels > 8 * String(rung).length + 4;
    if (hasRoom) labelled = x(rung);
    const middle = percent(x(low) + width / 2, 3);
    return [
      i % 2 === 0 && svg("rect", { class: "band", x: at(low), y: 0, width: percent(width, 3), height: bottom }),
      svg("line", { class: "edge", x1: at(rung), x2: at(rung), y1: 0, y2: bottom + 4 }),
      hasRoom && label(at(rung), bottom + 26, "middle", String(rung)),
      inside.length > 0 && width * pixels > 30 && label(middle, 13, "middle", percent(waste)),
    ];
  });
  return svg(
    "svg",
    { height: bottom + 30, role: "img", "aria-label": `Calls by size, with bucket edges at ${rungs.join(", ")}` },
    buckets,
    stretched(top, height, svg("path", { class: "bars", d: bars.join("") })),
    svg("line", { class: "axis", x1: 0, x2: "100%", y1: bottom, y2: bottom }),
    !rungs.length && [observed[0], observed.at(-1)].map(([size]) => label(at(size), bottom + 16, "end", String(size))),
    (isWorthwhile(suggested) ? suggested.rungs : []).map((rung) =>
      label(at(rung), bottom + 12, "middle", "▲", "suggested"),
    ),
  );
}
