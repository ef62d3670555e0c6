// Previews each kind of list for a stored user, or for a visit that is simulated by clicking items.

import { html, useLayoutEffect, useRef, useState } from "../vendor/preact-htm.js";
import { useQuery } from "../api.js";
import { appendUnique, removeAt } from "../arrays.js";
import { Card, FormField, ignoreDoubleClick, RemoveButton, Select } from "../components.js";
import { formatRelativeTime, pluralize } from "../format.js";
import {
  AvailabilityBadge,
  buildItemHref,
  getImageUrl,
  getTitle,
  ItemImage,
  ItemSearch,
  ItemTitle,
  useItemLookup,
} from "../items.js";
import {
  CategorySelect,
  FilterList,
  OptionSelects,
  SELECT_OPTIONS,
  useCatalogueSummary,
} from "../list-options.js";
import { getListKind, LIST_KINDS, ListKindTabs, RecommendationList } from "../recommendations.js";
import { buildCurrentHref, buildHref, canUndo, navigate } from "../router.js";
import { UserPicker, useUser } from "../users.js";

const POSITIVE_ROLES = ["view", "cart", "purchase", "like"];
const ADVANCED_OPTIONS = ["objective", "weight_by", "weight", "distinct", "diversity", "explore"];

export function ExploreView({ params }) {
  const user = useUser(params.get("user"));
  const clickedIds = params.getAll("clicked"); // oldest first
  const storedEvents = user.data?.events ?? []; // newest first
  const kind = getListKind(params);
  const { needsContext } = LIST_KINDS[kind];
  const latestId =
    clickedIds.at(-1) ?? storedEvents.find(({ role }) => POSITIVE_ROLES.includes(role))?.item_id;
  const selectedIds = params.has("item") ? params.getAll("item") : [latestId].filter(Boolean);
  const contextIds = !needsContext ? [] : kind === "similar" ? selectedIds.slice(-1) : selectedIds;
  const getItem = useItemLookup([
    ...clickedIds,
    ...contextIds,
    ...storedEvents.map((event) => event.item_id),
  ]);
  const contextRef = useFocusOnChange(params.getAll("item").join("\n"));
  const options = parseListOptions(params);

  const createClickHandler = ({ item_id }) =>
    ignoreDoubleClick(() => {
      if (item_id !== clickedIds.at(-1)) navigate({ clicked: [...clickedIds, item_id] });
    });
  const renderLinks = (item) =>
    html`<${RelatedLinks} item=${item} basketIds=${kind === "together" ? contextIds : []} />`;
  const renderSearchResult = (item) =>
    html`<${ItemRow} item=${item} onClick=${createClickHandler(item)}>${renderLinks(item)}<//>`;
  const renderActions = (item) => html`
    ${renderLinks(item)}
    <a class="text-button" href=${buildItemHref(item.item_id)}
      aria-label="Details of ${getTitle(item)}">Details</a>
  `;

  return html`
    <div id="explore" class="split">
      <div class="stack">
        <${Card} title="Visitor" action=${html`<${UndoControls} params=${params} />`}>
          <${UserPicker} user=${user} resetParams=${{ clicked: null }} />
          <${History} clickedIds=${clickedIds} user=${user} getItem=${getItem}
            renderLinks=${renderLinks} />
        <//>
        <${Card} title="Find an item">
          <${ItemSearch} label="Search the catalogue" text=${params.get("q") ?? ""}
            renderResult=${renderSearchResult}
            onChange=${(q) => navigate({ q }, { replace: true })} />
        <//>
      </div>
      <section class="card" aria-label="Lists">
        <${ListKindTabs} kinds=${Object.keys(LIST_KINDS)} currentKind=${kind} />
        <${ListControls} options=${options} kind=${kind} />
        ${
          needsContext &&
          html`<${ContextItems} containerRef=${contextRef} kind=${kind}
            items=${contextIds.map(getItem)} />`
        }
        ${
          (contextIds.length > 0 || !needsContext) &&
          html`<${RecommendationList} key=${JSON.stringify([user.id, kind, contextIds])}
            kind=${kind} contextIds=${contextIds}
            request=${{ ...options, user_id: user.id, history: clickedIds }}
            revision=${user.revision} renderActions=${renderActions}
            createClickHandler=${createClickHandler} />`
        }
      </section>
    </div>
  `;
}

/** Returns only the options that are set, since one in the request overrides a stored shelf's. */
function parseListOptions(params) {
  const options = {};
  for (const [name, text] of params) {
    if (name === "category" || name === "filter") options[name] = params.getAll(name);
    else if (name === "shelf" || Object.hasOwn(SELECT_OPTIONS, name))
      options[name] = SELECT_OPTIONS[name]?.isNumeric ? Number(text) : text;
  }
  return options;
}

/** Returns a ref that gets the focus when `value` changes, since the focused link is unmounted. */
function useFocusOnChange(value) {
  const element = useRef();
  const previous = useRef(value);
  useLayoutEffect(() => {
    if (previous.current !== value) element.current?.focus();
    previous.current = value;
  }, [value]);
  return element;
}

const UndoControls = ({ params }) => html`
  <span>
    ${canUndo() && html`<button class="text-button" onClick=${() => history.back()}>Undo</button>`}
    ${params.size > 0 && html`<a class="text-button" href=${buildHref("explore")}>Start again</a>`}
  </span>
`;

function RelatedLinks({ item, basketIds }) {
  const renderLink = (changes, labelPrefix, text) => html`
    <a class="text-button" href=${buildCurrentHref(changes)}
      aria-label="${labelPrefix} ${getTitle(item)}">${text}</a>
  `;
  const togetherParams = { kind: "together", item: appendUnique(basketIds, item.item_id) };
  return [
    renderLink({ kind: "similar", item: item.item_id }, "Similar to", "Similar"),
    basketIds.length
      ? renderLink(togetherParams, "Add to basket:", "Add to basket")
      : renderLink(togetherParams, "Goes with", "Goes with"),
  ];
}

function ItemRow({ item, caption, onClick, onRemove, children }) {
  const title = html`<${ItemTitle} item=${item} />`;
  return html`
    <li class="row ${onRemove ? "simulated" : ""}">
      ${getImageUrl(item) && html`<${ItemImage} item=${item} />`}
      <div>
        ${
          onClick
            ? html`<button class="item-header" title="Add to the visit" onClick=${onClick}>
                ${title}
              </button>`
            : title
        }
        <p class="item-meta">
          ${caption && html`<span class="secondary">${caption}</span>`}
          <${AvailabilityBadge} item=${item} />
          <span>${children}</span>
        </p>
      </div>
      ${onRemove && html`<${RemoveButton} label=${getTitle(item)} onClick=${onRemove} />`}
    </li>
  `;
}

function History({ clickedIds, user, getItem, renderLinks }) {
  const { count: eventCount = 0, events = [] } = user.data ?? {};
  const renderClick = (itemId, index) => html`
    <${ItemRow} item=${getItem(itemId)}
      onRemove=${() => navigate({ clicked: removeAt(clickedIds, index) })}>
      ${renderLinks(getItem(itemId))}
    <//>
  `;
  function renderEvent({ item_id, title, type, role, timestamp }) {
    const item = { title, ...getItem(item_id) };
    const time = timestamp && ` · ${formatRelativeTime(timestamp)}`;
    const caption = html`<bdi>${type ?? role}</bdi>${time}`;
    return html`<${ItemRow} item=${item} caption=${caption}>${renderLinks(item)}<//>`;
  }
  if (!clickedIds.length && !eventCount)
    return html`<p class="hint">Or click items to simulate a visit. Nothing is stored.</p>`;
  return html`
    <ol id="history" class="rows" aria-label="History, newest first">
      ${clickedIds.map(renderClick).reverse()}${events.map(renderEvent)}
      ${
        eventCount > events.length &&
        html`<li class="hint">And ${pluralize(eventCount - events.length, "older event")}.</li>`
      }
    </ol>
  `;
}

function ListControls({ options, kind }) {
  const catalogue = useCatalogueSummary();
  const shelves = useQuery("shelves").data?.shelves ?? [];
  const [expandedByUser, setExpanded] = useState(null);
  const isExpanded = expandedByUser ?? ADVANCED_OPTIONS.some((name) => name in options);
  const renderSelects = (names) => html`
    <${OptionSelects} names=${names} catalogue=${catalogue} options=${options}
      onChange=${navigate} />
  `;
  return html`
    <div class="controls">
      <${CategorySelect} catalogue=${catalogue} selected=${options.category ?? []}
        onChange=${(category) => navigate({ category })} />
      ${!LIST_KINDS[kind].buildOptions([]).seen && renderSelects(["seen"])}
      ${
        (shelves.length > 0 || options.shelf) &&
        html`<${FormField} label="Shelf">
          <${Select} value=${options.shelf} onCommit=${(shelf) => navigate({ shelf })}
            options=${[["", "None"], ...shelves.map(({ name }) => [name, name])]} />
        <//>`
      }
      <button class="text-button" aria-expanded=${isExpanded}
        onClick=${() => setExpanded(!isExpanded)}>
        ${isExpanded ? "Fewer rules" : "More rules"}
      </button>
    </div>
    ${isExpanded && html`<div class="controls">${renderSelects(ADVANCED_OPTIONS)}</div>`}
    <${FilterList} catalogue=${catalogue} filters=${options.filter ?? []} showForm=${isExpanded}
      onChange=${(filter) => navigate({ filter })} />
  `;
}

function ContextItems({ containerRef, kind, items }) {
  const [linkText, heading] =
    kind === "similar" ? ["Similar", "Similar to"] : ["Goes with", "Goes with"];
  const itemIds = items.map((item) => item.item_id);
  const renderChip = (item, index) => html`
    <li class="chip">
      <${ItemTitle} item=${item} />
      ${
        items.length > 1 &&
        html`<${RemoveButton} label=${getTitle(item)}
          onClick=${() => navigate({ item: removeAt(itemIds, index) })} />`
      }
    </li>
  `;
  return html`
    <div id="context-items" class="heading" tabindex="-1" ref=${containerRef}>
      ${
        items.length
          ? html`<ul class="chips"><li>${heading}</li>${items.map(renderChip)}</ul>`
          : html`<p class="hint">Find an item, and choose “${linkText}” beside it.</p>`
      }
      <a class="text-button" href=${buildCurrentHref({ kind: null, item: null })}>
        Back to recommendations
      </a>
    </div>
  `;
}
