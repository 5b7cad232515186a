// Writes numbers and times for people. Each function gives a dash for an unknown value.

const known = (format) => (value) => (value == null ? "–" : format(value));
const round = (value) =>
  Number(value.toPrecision(3)).toLocaleString("en-US", { maximumFractionDigits: 4 });

export const count = known((value) => value.toLocaleString("en-US"));

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const rate = known((value) => (value >= 1000 ? `${round(value / 1000)}k` : round(value)));

export const percent = known((value) => `${Math.round(value)}%`);

export const bytes = known((value) =>
  value >= 1000 * 2 ** 20 ? `${round(value / 2 ** 30)} GiB` : `${round(value / 2 ** 20)} MiB`,
);

export const duration = known((seconds) => {
  if (seconds === 0) return "0";
  if (seconds < 1e-3) return `${round(seconds * 1e6)} µs`;
  if (seconds < 1) return `${round(seconds * 1e3)} ms`;
  if (seconds < 60) return `${round(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
});

export const roughDuration = known((seconds) => `~${duration(Number(seconds.toPrecision(2)))}`);

const CLOCK = new Intl.DateTimeFormat("en-US", { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric" });

export const clock = known((time) => CLOCK.format(time * 1000));

export const moment = known((time) => `${DAY.format(time * 1000)}, ${clock(time)}`);

/** Returns "hosts=16 × gpus=8". */
export const shape = ({ labels, sizes }) =>
  labels.map((label, index) => `${label}=${count(sizes[index])}`).join(" × ");
