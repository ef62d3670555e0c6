// The controls for a shelf's options, pins and boosts. `onChange` gets the options that changed.

import { html, useState } from "../vendor/preact-htm.js";
import { appendUnique, removeAt, updateAt } from "../arrays.js";
import {
  Badge,
  Card,
  Disclosure,
  FieldError,
  FormField,
  ignoreDoubleClick,
  Input,
  RemoveButton,
} from "../components.js";
import { AvailabilityBadge, getTitle, ItemSearch, ItemTitle, useItemLookup } from "../items.js";
import {
  CategorySelect,
  Chips,
  describeFilter,
  FilterForm,
  FilterList,
  OptionSelects,
  SELECT_OPTIONS,
  useCatalogueSummary,
} from "../list-options.js";

const DEFAULT_BOOST_FACTOR = 2;
const TIME_ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

/** Returns `pins` with the item at `position`, or at the next position that is free. */
export function addPin(pins, itemId, position = 1) {
  if (pins.some((pin) => pin.item_id === itemId)) return pins;
  while (pins.some((pin) => pin.position === position)) position++;
  return [...pins, { item_id: itemId, position }];
}

/** Returns "not started" or "ended" if a pin or a boost is outside its period, or null. */
export function getScheduleStatus({ from, until }) {
  if (from && new Date(from) > Date.now()) return "not started";
  return until && new Date(until) <= Date.now() ? "ended" : null;
}

const NumberField = ({ label, value, errorMessage, onCommit, ...attributes }) => html`
  <${FormField} label=${label}>
    <${Input} type="number" value=${value} aria-invalid=${String(Boolean(errorMessage))}
      onCommit=${(text) => onCommit(text === "" ? null : Number(text))} ...${attributes} />
  <//>
`;

/** `errors` is the result of `validateShelf`. */
export function ShelfRules({ shelf, errors, onChange }) {
  const catalogue = useCatalogueSummary();
  const { k, category = [], filter = [], exclude = [], pins = [], boosts = [] } = shelf;
  const getItem = useItemLookup([...exclude, ...pins.map((pin) => pin.item_id)]);
  const setCategory = (category) => onChange({ category });
  return html`
    <${Card} title="Rules">
      <div class="controls">
        <${NumberField} label="How many items" min="1" placeholder="10" value=${k}
          errorMessage=${errors.k} onCommit=${(k) => onChange({ k })} />
        <${FieldError} message=${errors.k} />
        <${OptionSelects} names=${Object.keys(SELECT_OPTIONS)} catalogue=${catalogue}
          options=${shelf} onChange=${onChange} />
        <${CategorySelect} multiple catalogue=${catalogue} selected=${category}
          onChange=${setCategory} />
      </div>
      <${Chips} values=${category} onChange=${setCategory} />
      <h3>Only items where</h3>
      <${FilterList} catalogue=${catalogue} filters=${filter}
        onChange=${(filter) => onChange({ filter })} />
      ${exclude.length > 0 && html`<h3>Hidden on this shelf</h3>`}
      <${Chips} values=${exclude} format=${(itemId) => getTitle(getItem(itemId))}
        onChange=${(exclude) => onChange({ exclude })} />
    <//>
    <${PinsCard} pins=${pins} errors=${errors} getItem=${getItem}
      onChange=${(pins) => onChange({ pins })} />
    <${BoostsCard} boosts=${boosts} errors=${errors} catalogue=${catalogue}
      onChange=${(boosts) => onChange({ boosts })} />
  `;
}

function PinsCard({ pins, errors, getItem, onChange }) {
  const [searchText, setSearchText] = useState("");
  function renderSearchResult(item) {
    const handleClick = ignoreDoubleClick(() => {
      setSearchText("");
      onChange(addPin(pins, item.item_id));
    });
    return html`
      <li class="row">
        <button class="item-header" onClick=${handleClick}><${ItemTitle} item=${item} /></button>
      </li>
    `;
  }
  function renderPin(pin, index) {
    const item = getItem(pin.item_id);
    return html`
      <${ScheduledRule} rule=${pin} description="the pin of ${getTitle(item)}"
        heading=${html`<${ItemTitle} item=${item} /> <${AvailabilityBadge} item=${item} />`}
        field="position" label="Position" min="1" step="1"
        getError=${(field) => errors[`pins[${index}].${field}`]}
        onChange=${(changes) => onChange(updateAt(pins, index, changes))}
        onRemove=${() => onChange(removeAt(pins, index))} />
    `;
  }
  return html`
    <${Card} title="Pins"
      hint="A pinned item holds its position. Find one here, or choose Pin in the preview.">
      <ul id="pins">${pins.map(renderPin)}</ul>
      <${ItemSearch} label="Item to pin" text=${searchText} onChange=${setSearchText}
        renderResult=${renderSearchResult} />
    <//>
  `;
}

function BoostsCard({ boosts, errors, catalogue, onChange }) {
  function renderBoost(boost, index) {
    const updateBoost = (changes) => onChange(updateAt(boosts, index, changes));
    const condition = boost.filter.map(describeFilter).join(" and ");
    return html`
      <${ScheduledRule} rule=${boost} description="the boost where ${condition}"
        heading=${html`<bdi>${condition}</bdi>`} field="factor" label="Factor" min="0" step="any"
        getError=${(field) => errors[`boosts[${index}].${field}`]}
        onChange=${updateBoost} onRemove=${() => onChange(removeAt(boosts, index))}>
        <${FilterForm} catalogue=${catalogue} submitLabel="Add condition"
          onAdd=${(filter) => updateBoost({ filter: appendUnique(boost.filter, filter) })} />
      <//>
    `;
  }
  const addBoost = (filter) =>
    onChange([...boosts, { filter: [filter], factor: DEFAULT_BOOST_FACTOR }]);
  return html`
    <${Card} title="Boosts"
      hint="A factor of 2 doubles the odds of the items that match. One below 1 buries them.">
      <ul id="boosts">${boosts.map(renderBoost)}</ul>
      <${FilterForm} catalogue=${catalogue} submitLabel="Add boost" onAdd=${addBoost} />
    <//>
  `;
}

/** A pin or a boost: the number `rule[field]`, and the period in which the rule applies. */
function ScheduledRule(props) {
  const { rule, heading, description, field, label, min, step } = props;
  const { getError, onChange, onRemove, children } = props;
  const status = getScheduleStatus(rule);
  return html`
    <li class="scheduled-rule">
      <div class="row">
        <div>${heading} ${status && html`<${Badge} severity="warning">${status}<//>`}</div>
        <${NumberField} label=${label} min=${min} step=${step} value=${rule[field]}
          errorMessage=${getError(field)} onCommit=${(value) => onChange({ [field]: value })} />
        <${RemoveButton} label=${description} onClick=${onRemove} />
      </div>
      <${FieldError} message=${getError(field)} />
      <${Disclosure} summary=${children ? "Dates and conditions" : "Dates"}>
        <${DateTimeField} label="From" value=${rule.from} defaultTime="00:00"
          onCommit=${(from) => onChange({ from })} />
        <${DateTimeField} label="Until" value=${rule.until} defaultTime="23:59"
          onCommit=${(until) => onChange({ until })} />
        <p class="hint">Times are in your time zone, ${TIME_ZONE}.</p>
        ${children}
      <//>
      <${FieldError} message=${getError("until")} />
    </li>
  `;
}

/** Two inputs, because a datetime-local input has no value until its time is filled in too. */
function DateTimeField({ label, value, defaultTime, onCommit }) {
  const [date, time] = value ? formatLocalDateTime(value).split("T") : [];
  const commitParts = (date, time) =>
    onCommit(date ? formatUtcDateTime(new Date(`${date}T${time || defaultTime}`)) : undefined);
  return html`
    <div class="controls">
      <${FormField} label="${label} date">
        <${Input} type="date" max="9999-12-30" value=${date}
          onCommit=${(date) => commitParts(date, time)} />
      <//>
      <${FormField} label="${label} time">
        <${Input} type="time" value=${time} disabled=${!date}
          onCommit=${(time) => commitParts(date, time)} />
      <//>
    </div>
  `;
}

/** The form that the service returns, so that a saved draft equals the response. */
const formatUtcDateTime = (date) => date.toISOString().replace(".000", "");

function formatLocalDateTime(time) {
  const date = new Date(time);
  return new Date(date - 60_000 * date.getTimezoneOffset()).toISOString().slice(0, 16);
}
