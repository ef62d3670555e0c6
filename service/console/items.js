// Rendering of an item: its title, image, price and availability.

import { html, useState } from "./vendor/preact-htm.js";
import { buildPath, sendMutation, useQuery } from "./api.js";
import { ActionButton, Badge, Form, Input, QueryResult } from "./components.js";
import { formatMoney } from "./format.js";
import { buildHref } from "./router.js";

// Normalized attribute names, in order of precedence.
const IMAGE_FIELDS = [
  "image",
  "imageurl",
  "imagesrc",
  "imagelink",
  "images",
  "picture",
  "thumbnail",
];
const PRICE_FIELDS = ["price", "saleprice", "variantprice", "regularprice", "unitprice"];
const MAX_SEARCH_RESULTS = 8;

const normalizeName = (name) => name.toLowerCase().replace(/[^a-z]/g, "");
export const isImageField = (name) => IMAGE_FIELDS.includes(normalizeName(name));

/** Returns the item's first number or non-empty string among the attributes `normalizedNames`. */
function findAttribute({ attributes }, normalizedNames) {
  const entries = Object.entries(attributes ?? {});
  return normalizedNames
    .map((expected) => entries.find(([name]) => normalizeName(name) === expected)?.[1])
    .map((value) => [value].flat()[0])
    .find((value) => typeof value === "number" || (typeof value === "string" && value));
}

/** Returns an http(s) or data URL, or null. A URL of the service is refused: it is an API call. */
export function getImageUrl(item) {
  const [text] = String(findAttribute(item, IMAGE_FIELDS)).split(/,\s*(?=https?:)/);
  if (/^data:image\//i.test(text)) return text;
  const url = URL.parse(text.replace(/^\/\//, `${location.protocol}//`));
  if (!url || !/^https?:$/.test(url.protocol)) return null;
  const isServiceUrl = (url.origin + url.pathname).startsWith(new URL(".", location.href).href);
  return isServiceUrl ? null : url.href;
}

function formatPrice(item) {
  const price = findAttribute(item, PRICE_FIELDS);
  if (price === undefined) return null;
  const amount = Number.isFinite(Number(price)) ? formatMoney(Number(price)) : price;
  const lacksCurrency = /^[-\d\s.,]+$/.test(amount);
  return [amount, lacksCurrency && findAttribute(item, ["currency"])].filter(Boolean).join(" ");
}

export const getTitle = (item) => item.title || item.item_id;
export const buildItemHref = (itemId) => buildHref("catalogue", { item: itemId });
export const ItemTitle = ({ item }) => html`<bdi class="item-title">${getTitle(item)}</bdi>`;

export function ItemImage({ item }) {
  const [failedUrl, setFailedUrl] = useState(null);
  const url = getImageUrl(item);
  return html`
    <span class="item-image">
      ${
        url &&
        url !== failedUrl &&
        html`<img referrerpolicy="no-referrer" loading="lazy" alt=""
          onError=${() => setFailedUrl(url)} src=${url} />`
      }
    </span>
  `;
}

export function AvailabilityBadge({ item }) {
  if (item.deleted) return html`<${Badge} severity="error">deleted<//>`;
  if (item.blocked) return html`<${Badge} severity="error">blocked<//>`;
  return item.available === false && html`<${Badge} severity="warning">unavailable<//>`;
}

/** Returns a function from an id to its item. An id that `items` lacks gives {item_id}. */
export function createItemLookup(items = []) {
  const itemsById = new Map(items.map((item) => [item.item_id, item]));
  return (itemId) => itemsById.get(itemId) ?? { item_id: itemId };
}

export function useItemLookup(itemIds) {
  const body = [...new Set(itemIds)].sort();
  return createItemLookup(useQuery(body.length ? "console/items" : null, { body }).previousData);
}

/** An item in a grid. Its title is a link with `href`, a button with `onClick` alone, or text. */
export function ItemCard({ item, showImage, rank, badges, href, onClick, tooltip, children }) {
  const tagName = href ? "a" : onClick ? "button" : "div";
  const price = formatPrice(item);
  return html`
    <li class="item-card">
      <${tagName} class="item-header" href=${href} title=${tooltip} onClick=${onClick}>
        ${showImage && html`<${ItemImage} item=${item} />`}<${ItemTitle} item=${item} />
      <//>
      <p class="item-meta">
        ${rank && html`<span class="rank">${rank}</span>`}
        ${price && html`<bdi class="price">${price}</bdi>`}
        <${AvailabilityBadge} item=${item} />${badges}
      </p>
      ${children}
    </li>
  `;
}

export function BlockButton({ item, class: className }) {
  const blocked = !item.blocked;
  const label = blocked ? "Block" : "Unblock";
  return html`
    <${ActionButton} class=${className} aria-label="${label} ${getTitle(item)}"
      confirmation=${blocked && "Keep this item out of every list, from now on?"}
      action=${() => sendMutation("PUT", "items", [{ item_id: item.item_id, blocked }])}>
      ${label}
    <//>
  `;
}

/** A search box for the text `text`, above its results. */
export function ItemSearch({ label, text, onChange, renderResult }) {
  const path = buildPath("items", { q: text.trim(), limit: MAX_SEARCH_RESULTS });
  const query = useQuery(text.trim() ? path : null);
  const renderResults = ({ items }) =>
    items.length
      ? html`<ul class="rows" aria-label="Matches">${items.map(renderResult)}</ul>`
      : html`<p class="hint" role="status">Nothing matches.</p>`;
  return html`
    <div onKeyDown=${({ key }) => key === "Escape" && onChange("")}>
      <${Form} class="input-group" role="search" onSubmit=${(fields) => onChange(fields.text)}>
        <${Input} name="text" type="search" aria-label=${label} placeholder="Search titles and ids"
          maxlength="256" debounced value=${text} onCommit=${onChange} />
      <//>
      <${QueryResult} query=${query} keepPrevious>${renderResults}<//>
    </div>
  `;
}
