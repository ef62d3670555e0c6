// Rendering of what lists earned, and of an experiment's verdict.

import { html } from "./vendor/preact-htm.js";
import { Notice } from "./components.js";
import { formatChange, formatCount, formatPercent, formatRevenue, NO_VALUE } from "./format.js";

export const EMPTY_COUNTS = { lists: 0, clicks: 0, purchases: 0, refunds: 0, revenue: 0 };

export const formatClickRate = (clicks, lists) =>
  lists ? formatPercent(clicks / lists) : NO_VALUE;

/** Returns a shelf's formatted counts, keyed by their column headings. */
export const formatShelfCounts = (counts) => ({
  Lists: formatCount(counts.lists),
  Clicks: formatCount(counts.clicks),
  "Click rate": formatClickRate(counts.clicks, counts.lists),
  Purchases: formatCount(counts.purchases),
  Revenue: formatRevenue(counts),
});

/** Lists that name no shelf are counted under their route, such as /together. */
export const ShelfLabel = ({ shelf }) => html`
  <bdi>${shelf}</bdi>${shelf.startsWith("/") && html`<span class="secondary">with no shelf</span>`}
`;

/** States how the arm named `subject` compares with `baseline` on `metricName`. */
export function Verdict({ subject, baseline, metricName, verdict, lift, interval, children }) {
  const [severity, headline] = {
    too_early: ["neutral", `Too early to compare ${subject} with ${baseline} on ${metricName}.`],
    unclear: [
      "neutral",
      `No clear difference between ${subject} and ${baseline} in ${metricName}.`,
    ],
    gain: ["success", `A win for ${subject} over ${baseline} on ${metricName}.`],
    loss: ["error", `A loss for ${subject} against ${baseline} on ${metricName}.`],
  }[verdict];
  const estimate = !interval
    ? ""
    : lift === null || interval[1] === null
      ? `The lift is at least ${formatChange(interval[0])}, with 95% confidence.`
      : `The lift is ${formatChange(lift)}, and with 95% confidence between ` +
        `${interval.map(formatChange).join(" and ")}.`;
  return html`
    <${Notice} severity=${severity}><strong>${headline}</strong> ${estimate} ${children}<//>
  `;
}
