// Live request rates, the holdout's result, and click rates by shelf and by model.

import { html, useMemo, useRef } from "../vendor/preact-htm.js";
import { useQuery } from "../api.js";
import { sumField } from "../arrays.js";
import { Chart } from "../chart.js";
import { Card, Meter, Notice, QueryResult, Table, Tiles } from "../components.js";
import {
  formatCount,
  formatMoney,
  formatPercent,
  formatRevenue,
  NO_VALUE,
  pluralize,
} from "../format.js";
import { formatClickRate, formatShelfCounts, ShelfLabel, Verdict } from "../results.js";

const CHART_WINDOW_SECONDS = 120;
const MIN_SAMPLE_INTERVAL_SECONDS = 1.5; // a rate over less is mostly noise
const REPLICA_TIMEOUT_SECONDS = 15; // multiplied by the replica count, as a proxy alternates
const MIN_LISTS_TO_EXPECT_CLICK = 100;
const ARM_COLUMNS = ["Users", "Lists", "Clicks", "Click rate", "Purchases", "Revenue per user"];
const SOURCE_LABELS = {
  model: "Ranked by the model",
  trending: "Trending",
  holdout: "Holdout",
  external: "Another system",
};

export function TrafficView() {
  const trafficQuery = useQuery("console/traffic", { poll: true });
  const statsQuery = useQuery("stats", { poll: true });
  const samples = useRef({ replicas: new Map(), points: [] }).current;
  useMemo(() => trafficQuery.data && recordSample(samples, trafficQuery.data), [trafficQuery.data]);
  samples.wasInterrupted = Boolean(trafficQuery.error);
  const renderStats = ({ holdout, shelves, click_rates }) => html`
    <div class="stack">
      <${HoldoutCard} holdout=${holdout} />
      ${shelves.length > 0 && html`<${ShelfTable} shelves=${shelves} />`}
      <${ModelTable} clickRates=${click_rates} />
    </div>
  `;
  return html`
    <${Card} id="live" title="Live traffic">
      <${QueryResult} query=${trafficQuery}>${() => html`<${LiveTraffic} ...${samples} />`}<//>
    <//>
    <${QueryResult} query=${statsQuery}>${renderStats}<//>
  `;
}

/** Behind a proxy any replica may respond, so `totals` is compared with that replica's last. */
function recordSample(samples, totals) {
  const now = performance.now() / 1000;
  const { replicas } = samples;
  if (samples.wasInterrupted) replicas.clear(); // a restarted replica would count as two
  const previous = replicas.get(totals.replica)?.totals;
  const elapsedSeconds = previous && totals.clock - previous.clock;
  if (previous && elapsedSeconds < MIN_SAMPLE_INTERVAL_SECONDS) return;
  const computeRate = (field) => (totals[field] - previous[field]) / elapsedSeconds;
  const rates = previous && { requests: computeRate("requests"), events: computeRate("events") };
  replicas.set(totals.replica, { totals, rates, lastSeen: now });
  for (const [replicaId, { lastSeen }] of replicas)
    if (now - lastSeen > REPLICA_TIMEOUT_SECONDS * replicas.size) replicas.delete(replicaId);

  // Earlier points lack a replica that is seen for the first time, so they are dropped.
  samples.points = samples.points.filter(
    ({ time }) => previous && now - time <= CHART_WINDOW_SECONDS,
  );
  const replicaRates = [...replicas.values()].map((replica) => replica.rates);
  if (replicaRates.every(Boolean))
    samples.points.push({
      time: now,
      requests: sumField(replicaRates, "requests"),
      events: sumField(replicaRates, "events"),
    });
}

function LiveTraffic({ replicas, points }) {
  const replicaTotals = [...replicas.values()].map(({ totals }) => ({
    ...totals,
    latencyMs: totals.mean_latency_ms * totals.requests,
  }));
  const getTotal = (field) => sumField(replicaTotals, field);
  const formatListShare = (field) =>
    getTotal("lists") ? formatPercent(getTotal(field) / getTotal("lists")) : NO_VALUE;
  const tiles = {
    Requests: formatCount(getTotal("requests")),
    Events: formatCount(getTotal("events")),
    Lists: formatCount(getTotal("lists")),
    "Trending fallback": formatListShare("fallbacks"),
    ...(getTotal("held_out") && { Holdout: formatListShare("held_out") }),
    "Mean latency": getTotal("requests")
      ? `${(getTotal("latencyMs") / getTotal("requests")).toFixed(1)} ms`
      : NO_VALUE,
    "Server errors": formatCount(getTotal("errors")),
  };
  const buildSeries = (name, field) => ({
    name,
    points: points.map((point) => [point.time, point[field]]),
  });
  const series = [
    buildSeries("Requests a second", "requests"),
    buildSeries("Events a second", "events"),
  ];
  const latestTime = points.at(-1)?.time;
  const formatAge = (time) =>
    time === latestTime ? "now" : `${formatCount(latestTime - time)} s ago`;
  const scope =
    replicas.size > 1
      ? `the ${replicas.size} replicas that have answered this page, since each`
      : "this replica, since it";
  return html`
    <p class="hint">On ${scope} started. The console's own calls are not counted.</p>
    <${Tiles} values=${tiles} />
    ${
      points.length
        ? html`<${Chart} includeZero formatX=${formatAge} formatY=${formatCount}
            series=${series} />`
        : html`<p class="hint">Measuring…</p>`
    }
  `;
}

function HoldoutCard({ holdout }) {
  if (!holdout)
    return html`<${Card} title="Is it working?">
      <p class="hint">
        To find out, set <code>NEXTITEM_HOLDOUT=0.1</code>. A tenth of users then get the trending
        list, and this page compares them with the rest.
      </p>
    <//>`;
  const { share, served, held_out } = holdout;
  const describeClicks = (arm) =>
    `${pluralize(arm.clicks, "click")} in ${pluralize(arm.impressions, "list")}`;
  const describeRevenue = (arm) => `${formatRevenue(arm)} from ${pluralize(arm.users, "user")}`;
  const renderVerdict = (metricName, result, describeArm) => html`
    <${Verdict} subject="personal lists" baseline="the holdout"
      metricName=${metricName} ...${result}>
      Personal: ${describeArm(served)}. Holdout: ${describeArm(held_out)}.
    <//>
  `;
  const { revenue_verdict: verdict, revenue_lift: lift, revenue_interval: interval } = holdout;
  const buildRow = (label, arm) => [
    label,
    ...[arm.users, arm.impressions, arm.clicks].map(formatCount),
    formatClickRate(arm.clicks, arm.impressions),
    formatCount(arm.purchases),
    arm.revenue_per_user === null ? NO_VALUE : formatMoney(arm.revenue_per_user),
  ];
  return html`
    <${Card} id="lift" title="Is it working?"
      hint="The holdout is the ${formatPercent(share)} of users who get the trending list on
        purpose. Only lists for a user are compared here, not those about an item.">
      ${renderVerdict("clicks per list", holdout, describeClicks)}
      ${
        Boolean(served.revenue || held_out.revenue) &&
        renderVerdict("revenue per user", { verdict, lift, interval }, describeRevenue)
      }
      <${Table} label="The two groups" numeric
        rows=${[buildRow("Personal", served), buildRow("Holdout", held_out)]}
        columns=${["Group", ...ARM_COLUMNS]} />
    <//>
  `;
}

function ShelfTable({ shelves }) {
  const buildRow = (counts) => [
    html`<${ShelfLabel} shelf=${counts.shelf} />`,
    ...Object.values(formatShelfCounts(counts)),
  ];
  return html`
    <${Card} title="By shelf"
      hint="Revenue is the value of the purchases that name a list, less refunds.">
      <${Table} label="Shelves" numeric rows=${shelves.map(buildRow)}
        columns=${["Shelf", ...Object.keys(formatShelfCounts(shelves[0]))]} />
    <//>
  `;
}

function ModelTable({ clickRates }) {
  const maxRate = Math.max(...clickRates.map((row) => row.click_rate));
  const buildRow = ({ model_version, source, impressions, clicks, click_rate }) => [
    html`${SOURCE_LABELS[source] ?? source}
      <span class="secondary">${model_version ?? "No model"}</span>`,
    html`<${Meter} share=${click_rate / maxRate} isHighlighted=${source === "model"}>
      ${formatPercent(click_rate)}
    <//>`,
    formatCount(impressions),
    formatCount(clicks),
  ];
  const lacksClicks =
    sumField(clickRates, "impressions") >= MIN_LISTS_TO_EXPECT_CLICK &&
    !sumField(clickRates, "clicks");
  const hint = clickRates.length
    ? "Every kind of list is counted here, those about an item too."
    : "No list has been served yet.";
  return html`
    <${Card} id="clicks" title="By model" hint=${hint}>
      ${
        lacksClicks &&
        html`<${Notice} severity="warning">
          <strong>No click has been counted.</strong> Your shop must send a list's${" "}
          <code>recommendation_id</code> with the events that it leads to.
        <//>`
      }
      ${
        clickRates.length > 0 &&
        html`<${Table} label="Click rates" numeric rows=${clickRates.map(buildRow)}
          columns=${["Lists from", "Click rate", "Lists", "Clicks"]} />`
      }
    <//>
  `;
}
