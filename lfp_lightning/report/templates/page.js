"use strict";

const PLAY_SECONDS = 12;
// Nothing on the page may offer to send a run elsewhere.
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showSendToCloud: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d", "resetScale2d"]],
};

const timeline = document.getElementById("timeline");
const slider = document.getElementById("slider");
const stops = timeline ? timeline.dataset.stops.split(" ").map(Number) : [];
const charts = [...document.querySelectorAll("figure.chart")].map((figure) => ({
  figure,
  plot: figure.querySelector(".plot"),
  drawnAt: undefined,
  ...JSON.parse(figure.querySelector("script").textContent),
}));

/** The chart's traces at its latest reading up to `step`. Diagnostics differ in schedule, so each says its own step. */
function tracesAt(chart, step) {
  if (!chart.frames.length) return chart.data;
  const frame = chart.frames.findLast((candidate) => candidate.step <= step);
  chart.figure.querySelector(".at").textContent = frame ? `at step ${frame.step.toLocaleString("en")}` : "not yet read";
  const moving = chart.frames[0].traces;
  return chart.data.map((trace, index) => (index in moving ? { ...trace, ...(frame?.traces[index] ?? { y: [] }) } : trace));
}

/** A vertical line at the slider's step, on charts over training. */
function cursorAt(chart, stop) {
  if (!chart.cursor || !timeline || stop === stops.length - 1) return [];
  const x = chart.cursor[stop];
  const line = { color: chart.data[0].type === "heatmap" ? "#fff" : "#444", width: 1.5, dash: "dot" };
  return [{ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line }];
}

function draw(chart, stop) {
  const layout = structuredClone(chart.layout);
  layout.shapes.push(...cursorAt(chart, stop));
  const config = { ...CONFIG, toImageButtonOptions: { format: "svg", filename: chart.figure.dataset.key } };
  Plotly.react(chart.plot, structuredClone(tracesAt(chart, stops[stop] ?? Infinity)), layout, config);
  chart.drawnAt = stop;
}

function onScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > -200 && top < innerHeight + 200;
}

/** Draws every open chart once; after that only those in sight follow the slider, which keeps it smooth. */
function refresh(everything = false) {
  const stop = timeline ? slider.valueAsNumber : 0;
  if (timeline) {
    const label = timeline.dataset.labels.split("|")[stop];
    document.getElementById("position").textContent = label;
    slider.setAttribute("aria-valuetext", label);
  }
  for (const chart of charts) {
    if (chart.drawnAt === stop || chart.figure.closest("details:not([open])")) continue;
    if (everything || chart.drawnAt === undefined || onScreen(chart.plot)) draw(chart, stop);
  }
}

function enablePlay(button) {
  let timer = null;
  const pause = () => {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  };
  const advance = () => {
    slider.stepUp();
    refresh();
    if (slider.value === slider.max) pause();
  };
  button.addEventListener("click", () => {
    if (timer !== null) return pause();
    if (slider.value === slider.max) slider.value = 0;
    refresh();
    button.textContent = "Pause";
    timer = setInterval(advance, Math.min(700, (1000 * PLAY_SECONDS) / stops.length));
  });
  slider.addEventListener("input", pause);
}

if (timeline) {
  enablePlay(document.getElementById("play"));
  slider.addEventListener("input", () => refresh());
  addEventListener("scroll", () => refresh(), { passive: true });
  addEventListener("resize", () => refresh());
  addEventListener("beforeprint", () => refresh(true));
}
addEventListener("toggle", () => refresh(), { capture: true });
refresh();
