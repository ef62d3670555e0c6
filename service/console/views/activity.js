// Incoming events and rejected requests, with the signs of a broken integration first.

import { html } from "../vendor/preact-htm.js";
import { useQuery } from "../api.js";
import { sumField } from "../arrays.js";
import { Badge, Card, Notice, QueryResult, Table, Tiles } from "../components.js";
import {
  formatCount,
  formatDateTime,
  formatLabel,
  formatMoney,
  formatPercent,
  formatRelativeTime,
  NO_VALUE,
  pluralize,
} from "../format.js";
import { buildItemHref, ItemTitle, useItemLookup } from "../items.js";
import { buildHref } from "../router.js";

const RECENT_MS = 3_600_000;
const SEVERE_MISSING_SHARE = 0.1; // of the stored events
const MAX_EXAMPLES = 3;
const ROLE_DESCRIPTIONS = {
  view: "A view",
  cart: "Put in the cart",
  purchase: "A purchase",
  like: "A like",
  dislike: "A dislike, which hides the item",
  undo: "Taken out of the cart",
  refund: "A refund of a purchase",
  passive: "Shown only, so no sign of interest",
};
/** What happened to the events or calls of each warning's code. */
const WARNING_SUMMARIES = {
  missing_product: (count) => `${pluralize(count, "Segment event")} named no product.`,
  order_conflict: (count) => `${pluralize(count, "order line")} came again with another total.`,
  not_anonymous: (count) => `${pluralize(count, "event")} with the write key named a known user.`,
};
/** Why a purchase's recommendation_id credits no list, by the keys of `unattributed_purchases`. */
const UNATTRIBUTED_REASONS = {
  invalid_id: "the id is cut short, changed or made up",
  other_user: "the list was given to another user",
  item_not_in_list: "the item was not in that list",
  expired: "the list is too old",
};

export function ActivityView() {
  const unattributedCounts = useQuery("stats", { poll: true }).data?.unattributed_purchases ?? {};
  const query = useQuery("activity", { poll: true });
  const renderActivity = (activity) => html`
    <div class="stack">
      <${Summary} activity=${activity} unattributedCounts=${unattributedCounts} />
      <${RejectionTable} rejections=${activity.rejected} />
      <${WarningTable} warnings=${activity.warnings} />
      <div class="columns">
        <${TypeTable} types=${activity.types} />
        <${MissingItemTable} items=${activity.missing_items} />
      </div>
      <${EventTable} events=${activity.events} />
    </div>
  `;
  return html`<${QueryResult} query=${query}>${renderActivity}<//>`;
}

const isRecent = (time) => Date.now() - new Date(time) < RECENT_MS;
const renderTime = (time) =>
  html`<time title=${formatDateTime(time)}>${formatRelativeTime(time)}</time>`;
const renderExamples = (texts, separator) =>
  texts
    .slice(0, MAX_EXAMPLES)
    .map((text, index) => html`${index > 0 && separator}<bdi>${text}</bdi>`);

/** Yields [severity, observation, advice] for each sign of a broken integration. */
function* generateFindings(activity, unattributedCounts) {
  const { last_event, stored, duplicates, too_old, without_product, not_in_catalogue } = activity;
  const { rejected, warnings, types, missing_items } = activity;
  if (rejected.length)
    yield [
      isRecent(rejected[0].time) ? "error" : "warning",
      `${pluralize(sumField(rejected, "count"), "call")} rejected, the latest ` +
        `${formatRelativeTime(rejected[0].time)}.`,
      "The reasons are below.",
    ];
  for (const [code, group] of Map.groupBy(warnings, (warning) => warning.code))
    yield [
      isRecent(group[0].time) ? "error" : "warning",
      WARNING_SUMMARIES[code]?.(sumField(group, "count")) ?? `${formatLabel(code)}.`,
      renderExamples(
        group.map((warning) => warning.detail),
        " ",
      ),
    ];
  for (const [reason, count] of Object.entries(unattributedCounts))
    if (count)
      yield [
        "warning",
        `${pluralize(count, "purchase")} in the last 7 days credited no list.`,
        html`Each had a <code>recommendation_id</code>, but ${UNATTRIBUTED_REASONS[reason]}.`,
      ];
  if (!last_event)
    yield [
      "warning",
      "No events are arriving.",
      "Your shop should send one for each view and purchase. Imported files are not shown here.",
    ];
  else if (!isRecent(last_event))
    yield [
      "warning",
      `The last event came ${formatRelativeTime(last_event)}.`,
      "If your shop has had visitors since, it has stopped sending.",
    ];
  if (missing_items.length)
    yield [
      not_in_catalogue > SEVERE_MISSING_SHARE * stored ? "error" : "warning",
      `${formatPercent(Math.min(1, not_in_catalogue / stored))} of events name an item that the ` +
        "catalogue lacks.",
      html`Events and the catalogue must use the same ids. It lacks${" "}
        ${renderExamples(
          missing_items.map((item) => item.item_id),
          ", ",
        )}
        ${missing_items.length > MAX_EXAMPLES && " and more"}.`,
    ];
  const unknownTypes = types.filter(({ known }) => !known);
  if (unknownTypes.length)
    yield [
      "warning",
      `${pluralize(unknownTypes.length, "unknown type")} of event.`,
      html`If one is misread below, give it its role in <code>NEXTITEM_TYPES</code>.`,
    ];
  if (duplicates > Math.max(stored, 10))
    yield [
      "warning",
      "Most events are duplicates.",
      "Each event needs an event id or a time of its own.",
    ];
  if (too_old)
    yield [
      "warning",
      `${pluralize(too_old, "event")} too old to keep.`,
      "Check the times that your shop sends.",
    ];
  if (without_product && !stored)
    yield [
      "error",
      `${pluralize(without_product, "Segment call")} came, and none named a product.`,
      "Product events need a product_id or a sku.",
    ];
}

function Summary({ activity, unattributedCounts }) {
  const findings = [...generateFindings(activity, unattributedCounts)];
  if (!findings.length && !activity.problems.length)
    findings.push(["success", "Events are arriving,", "and nothing looks wrong."]);
  const renderFinding = ([severity, observation, advice]) =>
    html`<${Notice} severity=${severity}><strong>${observation}</strong> ${advice}<//>`;
  const { last_event, without_product, conflicts, suppressed } = activity;
  const tiles = {
    "Last event": last_event ? formatRelativeTime(last_event) : NO_VALUE,
    "Events stored": formatCount(activity.stored),
    Duplicates: formatCount(activity.duplicates),
    "Calls rejected": formatCount(sumField(activity.rejected, "count")),
    ...(without_product && { "Calls with no product": formatCount(without_product) }),
    ...(conflicts && { "Conflicting order lines": formatCount(conflicts) }),
    ...(suppressed && { "Events of erased users": formatCount(suppressed) }),
  };
  return html`
    <${Card} id="findings" title="What is arriving"
      hint="On all replicas, since ${formatDateTime(activity.since)}.">
      ${findings.map(renderFinding)}
      <${Tiles} values=${tiles} />
    <//>
  `;
}

/** Renders nothing if there are no rows. */
const TableCard = ({ title, ...tableProps }) =>
  tableProps.rows.length > 0 &&
  html`<${Card} title=${title} aria-label=${null}><${Table} label=${title} ...${tableProps} /><//>`;

function RejectionTable({ rejections }) {
  const buildRow = ({ method, route, status, detail, count, time }) => [
    html`<bdi>${detail}</bdi>`,
    html`<code><bdi>${method} ${route}</bdi></code> <span class="secondary">${status}</span>`,
    formatCount(count),
    renderTime(time),
  ];
  return html`<${TableCard} title="Rejected calls" columns=${["Reason", "Call", "Times", "Latest"]}
    rows=${rejections.map(buildRow)} />`;
}

function WarningTable({ warnings }) {
  const buildRow = ({ detail, count, time }) => [
    html`<bdi>${detail}</bdi>`,
    formatCount(count),
    renderTime(time),
  ];
  return html`<${TableCard} title="Accepted with a warning"
    columns=${["Reason", "Times", "Latest"]} rows=${warnings.map(buildRow)} />`;
}

function TypeTable({ types }) {
  const buildRow = ({ type, role, count, known }) => [
    type === null ? html`<span class="secondary">No type</span>` : html`<bdi>${type}</bdi>`,
    html`${ROLE_DESCRIPTIONS[role] ?? formatLabel(role)}${" "}
      ${!known && html`<${Badge} severity="warning">unknown type<//>`}`,
    formatCount(count),
  ];
  return html`<${TableCard} title="Types of event" columns=${["Type", "Read as", "Events"]}
    rows=${types.map(buildRow)} />`;
}

function MissingItemTable({ items }) {
  const buildRow = ({ item_id, count }) => [
    html`<bdi class="raw-id">${item_id}</bdi>`,
    formatCount(count),
  ];
  return html`<${TableCard} title="Ids that the catalogue lacks" numeric
    columns=${["Item id", "Events"]} rows=${items.map(buildRow)} />`;
}

function EventTable({ events }) {
  const getItem = useItemLookup(events.map((event) => event.item_id));
  const buildRow = ({ user_id, item_id, type, role, timestamp, value, in_catalogue }) => [
    html`<a href=${buildHref("explore", { user: user_id })}><bdi>${user_id}</bdi></a>`,
    html`<a href=${buildItemHref(item_id)}><${ItemTitle} item=${getItem(item_id)} /></a>${" "}
      ${!in_catalogue && html`<${Badge} severity="warning">not in the catalogue<//>`}`,
    html`<bdi>${type ?? role}</bdi>${" "}
      ${type && type !== role && html`<span class="secondary">${role}</span>`}`,
    value === null ? "" : formatMoney(value),
    renderTime(timestamp),
  ];
  return html`<${TableCard} title="Latest events"
    columns=${["User", "Item", "Type", "Value", "Time"]} rows=${events.map(buildRow)} />`;
}
