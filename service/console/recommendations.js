// A preview of a recommendation list, with explanations. It counts as no impression.

import { html, useRef } from "./vendor/preact-htm.js";
import { useQuery } from "./api.js";
import { Badge, DescriptionList, Disclosure, Notice, QueryResult } from "./components.js";
import { formatLabel, formatSigned } from "./format.js";
import { createItemLookup, getImageUrl, getTitle, ItemCard, ItemTitle } from "./items.js";
import { labelMessageField } from "./list-options.js";
import { buildCurrentHref } from "./router.js";

const MIN_DISPLAYED_CONTRIBUTION = 0.05;
const MIN_DECISIVE_CAUSE_WEIGHT = 0.3; // a lighter history item is listed, but is not the reason
const PLACEMENT_REASONS = {
  pin: "Pinned on this shelf",
  explore: "Has few events, so is being tried",
};

/** For each key of an item's `signals`: its label, its definition, and the reason if it decided. */
const SIGNALS = {
  model: {
    label: "Taste",
    definition: "What the model expects from the whole history.",
    reason: "Fits their taste",
  },
  trend: {
    label: "Trend",
    definition: "How many users have had the item lately.",
    reason: "Popular now",
  },
  repeat: {
    label: "Own history",
    definition: "How often and how lately this user had the item.",
    reason: "They had it before",
  },
  follow: {
    label: "Often follows",
    definition: "How often other users had it with, or soon after, the same items.",
    reason: "Often follows their items",
  },
  content: {
    label: "Description",
    definition: "How like their items it is, by title, category and attributes.",
    reason: "Described like their items",
  },
  boost: {
    label: "Boost",
    definition: "The shelf's boosts.",
    reason: "Boosted on this shelf",
  },
  weight: {
    label: "Favoured field",
    definition: "The field that the list favours, such as a margin.",
    reason: "High in the favoured field",
  },
};

/** The request options of each kind of list. Those with `needsContext` are about given items. */
export const LIST_KINDS = {
  next: { label: "For you", buildOptions: () => ({}) },
  new: { label: "New to them", buildOptions: () => ({ seen: "exclude" }) },
  again: { label: "Buy again", buildOptions: () => ({ seen: "purchased" }) },
  together: {
    label: "Bought together",
    needsContext: true,
    buildOptions: (itemIds) => ({ together: itemIds }),
  },
  similar: {
    label: "Similar",
    needsContext: true,
    buildOptions: (itemIds) => ({ similar_to: itemIds[0] }),
  },
  trending: { label: "Trending", buildOptions: () => ({ trending: true }) },
};

export const getListKind = (params) =>
  Object.hasOwn(LIST_KINDS, params.get("kind")) ? params.get("kind") : "next";

export function ListKindTabs({ kinds, currentKind }) {
  const renderTab = (kind) => html`
    <a href=${buildCurrentHref({ kind: kind === "next" ? null : kind })}
      aria-current=${kind === currentKind ? "true" : null}>${LIST_KINDS[kind].label}</a>
  `;
  return html`<nav class="tabs" aria-label="Kinds of list">${kinds.map(renderTab)}</nav>`;
}

/**
 * `request` is the body of POST /console/preview, and `revision` changes with the stored history.
 * `renderActions(item, rank)` adds a card's buttons, `renderNotices(response)` adds notices above
 * the cards, and `createClickHandler(item)` makes a card's title a button.
 */
export function RecommendationList(props) {
  const { kind, contextIds, request, revision } = props;
  const { renderActions, renderNotices, createClickHandler } = props;
  const { buildOptions, needsContext } = LIST_KINDS[kind];
  const body = { ...request, ...buildOptions(contextIds), explain: true };
  const query = useQuery("console/preview", { body, revision, poll: ({ items }) => !items.length });
  const previousOrder = usePreviousOrder(query.data);
  function renderList(response) {
    const getItem = createItemLookup(response.entries);
    const { severity, text, hidesItems } = describeList(
      response,
      kind,
      body,
      contextIds.map(getItem),
    );
    const results = hidesItems ? [] : response.items;
    const showImages = results.some(({ item_id }) => getImageUrl(getItem(item_id)));
    function renderCard(result, index) {
      const item = getItem(result.item_id);
      return html`
        <${ItemCard} item=${item} rank=${index + 1} showImage=${showImages}
          badges=${renderBadge(result, index, previousOrder)}
          onClick=${createClickHandler?.(item)} tooltip=${createClickHandler && "Add to the visit"}>
          <${Explanation} result=${result} getItem=${getItem} hasContext=${needsContext} />
          <div class="actions">${renderActions(item, index + 1)}</div>
        <//>
      `;
    }
    return html`
      <div id="list-status">
        ${
          severity
            ? html`<${Notice} severity=${severity}>${text}<//>`
            : html`<p class="hint" role="status">${text}</p>`
        }
        ${!hidesItems && query.data && renderNotices?.(response)}
      </div>
      <ol id="list" class="item-grid" tabindex="-1" aria-label="The list">
        ${results.map(renderCard)}
      </ol>
      ${results.length > 0 && html`<${SignalLegend} />`}
    `;
  }
  return html`<${QueryResult} query=${query} keepPrevious formatError=${labelMessageField}>
    ${renderList}
  <//>`;
}

/** Returns the item ids of the list as it was before its order last changed. */
function usePreviousOrder(response) {
  const orders = useRef({});
  const latest = response?.items.map((item) => item.item_id);
  if (latest && JSON.stringify(latest) !== JSON.stringify(orders.current.latest))
    orders.current = { latest, previous: orders.current.latest };
  return orders.current.previous;
}

function renderBadge({ item_id, placed, signals }, index, previousOrder) {
  if (placed === "pin") return html`<${Badge} severity="accent">pinned<//>`;
  if (placed === "explore") return html`<${Badge} severity="accent">being tried<//>`;
  if (signals?.boost)
    return html`<${Badge} severity="accent">${signals.boost > 0 ? "boosted" : "buried"}<//>`;
  const rankGain = previousOrder?.includes(item_id) ? previousOrder.indexOf(item_id) - index : 0;
  if (rankGain > 0) return html`<${Badge} severity="success">up ${rankGain}<//>`;
  return rankGain < 0 && html`<${Badge}>down ${-rankGain}<//>`;
}

const getSignalLabel = (name) => SIGNALS[name]?.label ?? formatLabel(name);

function Explanation({ result, getItem, hasContext }) {
  const { item_id, score, placed, reason, because = [], signals = {} } = result;
  const renderRow = (label, value) => html`<div><dt>${label}</dt><dd>${value}</dd></div>`;
  const renderCause = (cause) => html`<bdi>${getTitle(getItem(cause.item_id))}</bdi>`;
  function renderReason() {
    if (placed) return PLACEMENT_REASONS[placed];
    if (hasContext || !reason) return "Why";
    const dependsOnOtherItems = ["model", "follow", "content"].includes(reason);
    const [topCause] = because;
    if (dependsOnOtherItems && topCause?.weight >= MIN_DECISIVE_CAUSE_WEIGHT)
      return topCause.item_id === item_id
        ? SIGNALS.repeat.reason
        : html`Because of ${renderCause(topCause)}`;
    return SIGNALS[reason]?.reason ?? getSignalLabel(reason);
  }
  const renderSignal = ([name, value]) => {
    const label = getSignalLabel(name);
    return renderRow(name === reason ? `${label} (decided)` : label, formatSigned(value, 2));
  };
  const isDisplayed = ([name, value]) =>
    name === reason || Math.abs(value) >= MIN_DISPLAYED_CONTRIBUTION;
  return html`
    <${Disclosure} class="explanation" summary=${renderReason()}>
      <dl>
        ${Object.entries(signals).filter(isDisplayed).map(renderSignal)}
        ${renderRow(html`<b>Score</b>`, html`<b>${score.toFixed(2)}</b>`)}
        ${because.map((cause) =>
          renderRow(html`Without ${renderCause(cause)}`, formatSigned(-cause.weight, 2)),
        )}
      </dl>
    <//>
  `;
}

function SignalLegend() {
  const entries = Object.values(SIGNALS).map(({ label, definition }) => [label, definition]);
  entries.push(["Without an item", "How the score would change if the history lacked that item."]);
  return html`
    <${Disclosure} id="signal-legend" summary="What the reasons mean">
      <p class="hint">
        An item's score adds up these signals. Its reason is the signal that lifts it most above
        the other items that could have been listed.
      </p>
      <${DescriptionList} class="glossary" entries=${Object.fromEntries(entries)} />
    <//>
  `;
}

/** Returns {text, severity, hidesItems}. A fallback that answers another question is hidden. */
function describeList(response, kind, request, contextItems) {
  const createWarning = (text, hidesItems) => ({ severity: "warning", text, hidesItems });
  const hasVisitor = request.user_id || request.history?.length;
  const { needsContext } = LIST_KINDS[kind];
  if (response.source === "trending" && needsContext && response.items.length)
    return createWarning(describeFallback(response, kind, contextItems), true);
  if (response.degraded && request.user_id)
    return createWarning("Redis is unavailable, so this list ignores the user's stored history.");
  if (!response.items.length) {
    if (!response.known_items)
      return createWarning(html`There are no items yet. Have your shop send events, or load a file
        with <code>nextitem import FILE</code>. This page will show them as they arrive.`);
    if (kind !== "again") return { text: "No item meets these rules." };
    if (!hasVisitor) return { text: "Choose a user to see what they may buy again." };
    return { text: "This user has bought nothing that meets these rules." };
  }
  if (kind === "trending") return { text: "What is popular now, the same for everyone." };
  if (needsContext && !contextItems.some((item) => item.learned))
    return {
      text: "The model has not learned this item yet, so these come from its text and events.",
    };
  if (kind === "similar") return { text: "The most alike come first." };
  if (kind === "together") return { text: "What goes in the same order, the likeliest first." };
  if (response.held_out)
    return createWarning(
      "This user is in the holdout, so gets the trending list on purpose, to measure the lift.",
    );
  if (response.source === "model") return { text: "Ranked by the model, from this history." };
  if (!response.model_version)
    return createWarning("This is what is trending, because there is no model yet.");
  if (!hasVisitor)
    return { text: "A new visitor gets what is trending. Choose a user, or click an item." };
  return {
    text: "This is what is trending, because the history has nothing that the model can use.",
  };
}

function describeFallback(response, kind, contextItems) {
  const titles = contextItems.map(
    (item, index) => html`${index > 0 && " and "}<${ItemTitle} item=${item} />`,
  );
  const reason = !response.model_version
    ? "there is no model yet"
    : contextItems.every((item) => !item.learned)
      ? "the model has not learned it yet"
      : "too few events link it to other items";
  return html`
    Nothing is known to ${kind === "similar" ? "be like" : "go with"} ${titles}, because ${reason}.
    Your shop gets <a href=${buildCurrentHref({ kind: "trending" })}>the trending list</a> instead.
  `;
}
