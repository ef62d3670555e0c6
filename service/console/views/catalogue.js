// The paginated catalogue, and the details of one item.

import { html, useLayoutEffect } from "../vendor/preact-htm.js";
import { buildPath, useQuery } from "../api.js";
import { Card, FormField, Input, Notice, QueryResult, Select, Table } from "../components.js";
import { pluralize } from "../format.js";
import {
  AvailabilityBadge,
  BlockButton,
  getImageUrl,
  ItemCard,
  ItemImage,
  ItemTitle,
} from "../items.js";
import { CategorySelect, FilterList, useCatalogueSummary } from "../list-options.js";
import { buildCurrentHref, buildHref, navigate } from "../router.js";

const PAGE_SIZE = 48;
const SEARCH_PARAMS = ["q", "category", "filter", "blocked", "cursor"];
const MAX_VALUE_LENGTH = 300;
const BLOCKED_OPTIONS = [
  ["", "All items"],
  ["true", "Blocked items"],
];

/** {path, top, href}: the page of results, its scroll offset, and the item that was opened. */
let savedPosition = null;

export const CatalogueView = ({ params }) =>
  params.has("item")
    ? html`<${ItemDetails} itemId=${params.get("item")} />`
    : html`<${CataloguePage} params=${params} />`;

/** The browser restores the scroll offset before the items have loaded, when the page is short. */
function useScrollRestoration(path, isLoaded) {
  useLayoutEffect(() => {
    if (!isLoaded || savedPosition?.path !== path) return;
    const links = [...document.querySelectorAll("#catalogue a")];
    links.find((link) => link.href === savedPosition.href)?.focus({ preventScroll: true });
    scrollTo(0, savedPosition.top);
    savedPosition = null;
  }, [path, isLoaded]);
  return ({ currentTarget }) => (savedPosition = { path, top: scrollY, href: currentTarget.href });
}

function CataloguePage({ params }) {
  const catalogue = useCatalogueSummary();
  const searchParams = [...params].filter(([name]) => SEARCH_PARAMS.includes(name));
  const path = buildPath("items", [...searchParams, ["limit", PAGE_SIZE]]);
  const query = useQuery(path, { poll: ({ items }) => !items.length });
  const savePosition = useScrollRestoration(path, Boolean(query.data && catalogue.items));
  const updateSearch = (changes, options) => navigate({ ...changes, cursor: null }, options);
  const searchText = params.get("q") ?? "";
  function renderPage({ items, cursor, total }) {
    if (!items.length && !searchParams.length)
      return html`<${Notice}>
        The catalogue is empty, so items are known only by their ids. For titles, pictures and
        prices, load a product file with <code>nextitem import --items FILE</code>.
      <//>`;
    const showImages = items.some(getImageUrl);
    const renderCard = (item) => html`
      <${ItemCard} key=${item.item_id} item=${item} showImage=${showImages}
        href=${buildCurrentHref({ item: item.item_id })} onClick=${savePosition}>
        <bdi class="secondary">${[item.item_id, ...(item.categories ?? [])].join(" · ")}</bdi>
        <div class="actions"><${BlockButton} item=${item} class="text-button" /></div>
      <//>
    `;
    const renderPageLink = (cursor, label) => html`
      <a class="button" href=${buildCurrentHref({ cursor })}
        onClick=${() => scrollTo(0, 0)}>${label}</a>
    `;
    const showsTotal = typeof total === "number" && searchParams.length > 0;
    return html`
      <p class="hint" role="status">${showsTotal && `${pluralize(total, "item")}.`}</p>
      <ul id="catalogue" class="item-grid" tabindex="-1">${items.map(renderCard)}</ul>
      <nav class="toolbar" aria-label="Pages">
        ${params.has("cursor") && renderPageLink(null, "First page")}
        ${cursor && renderPageLink(cursor, "Next page")}
      </nav>
    `;
  }
  return html`
    <${Card} title="Catalogue" hint=${catalogue.items > 0 && describeCatalogue(catalogue)}>
      <div class="controls wide">
        <${FormField} label="Search the catalogue">
          <${Input} type="search" placeholder="Titles and ids" maxlength="256" debounced
            value=${searchText}
            onCommit=${(q) => q === searchText || updateSearch({ q }, { replace: true })} />
        <//>
        <${CategorySelect} catalogue=${catalogue} selected=${params.getAll("category")}
          onChange=${(category) => updateSearch({ category })} />
        <${FormField} label="Show">
          <${Select} value=${params.get("blocked")} options=${BLOCKED_OPTIONS}
            onCommit=${(blocked) => updateSearch({ blocked })} />
        <//>
      </div>
      <${FilterList} catalogue=${catalogue} filters=${params.getAll("filter")}
        onChange=${(filter) => updateSearch({ filter })} />
      <${QueryResult} query=${query} keepPrevious>${renderPage}<//>
    <//>
  `;
}

const describeCatalogue = ({ items, blocked, complete }) =>
  `${pluralize(items, "item")}, ${blocked || "none"} blocked. ` +
  (complete ? "Only these are ever listed." : "Items that only events name are listed too.");

function renderValue(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  const isTruncated = text.length > MAX_VALUE_LENGTH;
  return html`<bdi>${text.slice(0, MAX_VALUE_LENGTH)}${isTruncated && "…"}</bdi>`;
}

function ItemDetails({ itemId }) {
  const query = useQuery("console/items", { body: [itemId] });
  const { complete } = useCatalogueSummary();
  const renderExploreLink = (kind, label) =>
    html`<a class="button" href=${buildHref("explore", { kind, item: itemId })}>${label}</a>`;
  function renderItem([item]) {
    const fields = [
      ["id", itemId],
      ["categories", item.categories.join(", ")],
      ...Object.entries(item.attributes),
    ];
    return html`
      <div class="item-details">
        ${getImageUrl(item) && html`<${ItemImage} item=${item} />`}
        <div>
          <h2><${ItemTitle} item=${item} /> <${AvailabilityBadge} item=${item} /></h2>
          <p class="hint" role="status">${describeEligibility(item, complete)}</p>
          <div class="toolbar">
            ${renderExploreLink("similar", "Similar items")}
            ${renderExploreLink("together", "What goes with it")}
            ${!item.deleted && html`<${BlockButton} item=${item} />`}
          </div>
          <${Table} label="Fields" columns=${["Field", "Value"]}
            rows=${fields.map((field) => field.map(renderValue))} />
        </div>
      </div>
    `;
  }
  return html`
    <section class="card" aria-label="Item">
      <a class="text-button" href=${buildCurrentHref({ item: null })}>Back to the catalogue</a>
      <${QueryResult} query=${query}>${renderItem}<//>
    </section>
  `;
}

function describeEligibility(item, isCatalogueComplete) {
  const { deleted, blocked, available, catalogued, known, learned } = item;
  if (deleted)
    return "It was deleted from the catalogue, and is in no list until it is added again.";
  if (blocked)
    return "It is blocked, and is in no list until you unblock it. No feed changes that.";
  if (!available) return "The catalogue marks it unavailable, so it is in no list.";
  if (!catalogued && isCatalogueComplete)
    return "The catalogue lacks this id, so it is never listed.";
  if (!catalogued)
    return known ? "Events name this id, but the catalogue lacks it." : "No item has this id.";
  return learned ? "It can be listed." : "It can be listed. The model has not learned it yet.";
}
