"use strict";

/** About five round numbers from `low` to `high`: whole ones, if there are two. */
function roundNumbers(low, high) {
  const least = Math.floor(high) > Math.ceil(low) ? Math.max((high - low) / 6, 1) : (high - low) / 4;
  const power = 10 ** Math.floor(Math.log10(least));
  const stride = power * [1, 2, 5, 10].find((digit) => digit * power >= least);
  const first = Math.ceil(low / stride);
  return Array.from({ length: Math.floor(high / stride) - first + 1 }, (_, index) => (first + index) * stride);
}

/** The ticks of an axis of steps between two positions. The positions are those of StepAxis in axis.py. */
function stepTicks({ first, zeroOffset, perEpoch }, range) {
  const position = (step) =>
    zeroOffset ? zeroOffset * Math.min(step / first, 1) + Math.log10(Math.max(step / first, 1)) : step;
  const stepAt = (x) => (zeroOffset ? first * Math.min(x / zeroOffset, 1) * 10 ** Math.max(x - zeroOffset, 0) : x);
  const [low, high] = range.map(stepAt);
  let steps = roundNumbers(low, high);
  const decades = Math.log10(high / Math.max(low, first));
  if (zeroOffset && decades > 1) {
    const digits = decades < 2.5 ? [1, 2, 5] : [1];
    const round = Array.from({ length: 12 }, (_, power) => digits.map((digit) => digit * 10 ** power)).flat();
    steps = [0, ...round.filter((step) => step >= first)].filter((step) => low <= step && step <= high);
  }
  const text = (value, digits) => value.toLocaleString("en", { maximumSignificantDigits: digits });
  const label = (step) => text(step + 0, 9) + (perEpoch ? `<br>(${text(step / perEpoch + 0, 4)})` : "");
  return { tickvals: steps.map(position), ticktext: steps.map(label) };
}

/** What numbers an axis over `range`. The ticks that come with the page are for its whole range only. */
function ticksAfterZoom({ steps, names }, range) {
  if (steps) return stepTicks(steps, range);
  if (!names) return { tickmode: "auto", tickvals: undefined, ticktext: undefined, dtick: undefined };
  const inside = [...names.keys()].filter((index) => range[0] - 0.5 <= index && index <= range[1] + 0.5);
  const kept = inside.filter((_, place) => place % Math.ceil(inside.length / 16) === 0);
  // A band that is only partly in sight keeps its name.
  const margin = Math.min(0.5, (range[1] - range[0]) / 10);
  const tickvals = kept.map((index) => Math.min(Math.max(index, range[0] + margin), range[1] - margin));
  return { tickvals, ticktext: kept.map((index) => names[index]) };
}
