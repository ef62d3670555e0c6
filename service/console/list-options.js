// Controls for a list's options. Their choices come from the catalogue's categories and fields.

import { html, useState } from "./vendor/preact-htm.js";
import { useQuery } from "./api.js";
import { appendUnique, removeAt } from "./arrays.js";
import { Form, FormField, RemoveButton, Select } from "./components.js";
import { formatCount, formatLabel } from "./format.js";
import { isImageField } from "./items.js";

const OPERATOR_LABELS = {
  "=": "is",
  "!=": "is not",
  "<": "is under",
  "<=": "is at most",
  ">": "is over",
  ">=": "is at least",
};

const toChoices = (names) => [...new Set(names)].map((name) => [name, name]);

/** The options that a select sets. `getChoices` takes the catalogue's fields. "" is the default. */
export const SELECT_OPTIONS = {
  seen: {
    label: "Seen items",
    getChoices: () => [
      ["", "Default"],
      ["exclude", "Left out"],
      ["include", "Included"],
      ["only", "Only those"],
      ["purchased", "Only those bought"],
    ],
  },
  objective: {
    label: "Rank by",
    getChoices: () => [
      ["", "Next interest"],
      ["purchase", "Next purchase"],
    ],
  },
  weight_by: {
    label: "Favour higher",
    getChoices: (fields) => [
      ["", "Nothing"],
      ...toChoices(fields.filter(({ type }) => type === "number").map(({ name }) => name)),
    ],
  },
  weight: {
    label: "Favour by",
    isNumeric: true,
    getChoices: () => [
      ["0.25", "A little"],
      ["", "Some"],
      ["1", "Much"],
    ],
  },
  distinct: {
    label: "One item per",
    getChoices: (fields) => [
      ["", "No limit"],
      ...toChoices(["category", ...fields.map(({ name }) => name)]),
    ],
  },
  diversity: {
    label: "Variety",
    isNumeric: true,
    getChoices: () => [
      ["", "None"],
      ["0.3", "Some"],
      ["0.6", "Much"],
      ["1", "Most"],
    ],
  },
  explore: {
    label: "Share of new items",
    isNumeric: true,
    getChoices: () => [
      ["", "None"],
      ["0.1", "1 in 10"],
      ["0.125", "1 in 8"],
      ["0.2", "1 in 5"],
      ["0.5", "Half"],
    ],
  },
  personalization: {
    label: "Reorder search results",
    isNumeric: true,
    getChoices: () => [
      ["0", "Not at all"],
      ["0.3", "A little"],
      ["0.6", "Much"],
      ["", "Fully"],
    ],
  },
};

const OTHER_OPTION_LABELS = {
  k: "How many items",
  filter: "Only items where",
  exclude: "Hidden on this shelf",
};

export const getOptionLabel = (name) =>
  SELECT_OPTIONS[name]?.label ?? OTHER_OPTION_LABELS[name] ?? formatLabel(name);

/** Replaces the field path that starts a message, such as "pins[0].item_id: ", with its label. */
export const labelMessageField = (message) =>
  message.replace(/^(?:draft\.)?(\w+)(?:\[(\d+)\])?\S*: /, (_, name, index) =>
    index && ["pins", "boosts"].includes(name)
      ? `${formatLabel(name.slice(0, -1))} ${Number(index) + 1}: `
      : `${getOptionLabel(name)}: `,
  );

/** Returns GET /catalogue without its image fields, and empty arrays until it has loaded. */
export function useCatalogueSummary() {
  const { data } = useQuery("catalogue", { poll: ({ items }) => !items });
  const fields = data?.fields.filter(({ name }) => !isImageField(name)) ?? [];
  return { categories: [], ...data, fields };
}

/** Renders the selects `names`. `onChange` gets the changed options, with null for the default. */
export function OptionSelects({ names, catalogue, options, onChange }) {
  function renderSelect(name) {
    const { label, getChoices, isNumeric } = SELECT_OPTIONS[name];
    function handleCommit(text) {
      const value = text === "" ? null : isNumeric ? Number(text) : text;
      onChange({ [name]: value, ...(name === "weight_by" && !value && { weight: null }) });
    }
    return html`
      <${FormField} key=${name} label=${label}>
        <${Select} value=${options[name]} options=${getChoices(catalogue.fields)}
          onCommit=${handleCommit} />
      <//>
    `;
  }
  return names.filter((name) => name !== "weight" || options.weight_by).map(renderSelect);
}

/** Turns "price<5" into "price is under 5". */
export function describeFilter(filter) {
  const [, field, operator, value] = filter.match(/^(.+?)(<=|>=|!=|=|<|>)(.*)$/s) ?? [];
  const text = value?.replace(/\\([\\|=<>])|\|/g, (_, escaped) => escaped ?? " or ");
  return field ? `${field} ${OPERATOR_LABELS[operator]} ${text}` : filter;
}

/** Escapes a filter's value, so that "S|M" is one size and not two. */
const escapeFilterValue = (value) => value.replace(/[\\|]|^[=<>]/g, "\\$&");

export function Chips({ values, onChange, format = String }) {
  const renderChip = (value, index) => html`
    <li class="chip">
      <bdi>${format(value)}</bdi>
      <${RemoveButton} label=${format(value)} onClick=${() => onChange(removeAt(values, index))} />
    </li>
  `;
  return html`<ul class="chips">${values.map(renderChip)}</ul>`;
}

/** With `multiple`, a choice is appended to `selected`, which the caller displays. */
export function CategorySelect({ catalogue, selected, onChange, multiple = false }) {
  const options = [
    ["", multiple && selected.length ? "Add another…" : "Any category"],
    ...catalogue.categories.map(({ name, items }) => [name, `${name} (${formatCount(items)})`]),
  ];
  const handleCommit = (name) =>
    onChange(multiple ? appendUnique(selected, name).filter(Boolean) : [name]);
  return html`
    <${FormField} label="Category">
      <${Select} value=${multiple ? "" : selected.join(" or ")} options=${options}
        onCommit=${handleCommit} />
    <//>
  `;
}

/** A form that builds one filter, such as price<5, and passes it to `onAdd`. */
export function FilterForm({ catalogue, submitLabel, onAdd }) {
  const categories = catalogue.categories.map(({ name }) => name);
  const builtInFields = [
    ...(categories.length ? [{ name: "category", type: "text", examples: categories }] : []),
    { name: "age_days", type: "number" },
  ];
  const isBuiltIn = ({ name }) => builtInFields.some((field) => field.name === name);
  const fields = [...catalogue.fields.filter((field) => !isBuiltIn(field)), ...builtInFields];
  const [fieldName, setFieldName] = useState("price");
  const [datalistId] = useState(() => `examples-${Math.random()}`);
  const field = fields.find(({ name }) => name === fieldName) ?? fields[0];
  const isText = field.type === "text";
  const operators = Object.entries(OPERATOR_LABELS).slice(0, isText ? 2 : undefined);
  const renderOperator = ([operator, label]) => html`
    <option value=${operator} defaultSelected=${operator === (isText ? "=" : "<")}>${label}</option>
  `;
  function handleSubmit({ operator, value }, form) {
    form.elements.value.value = "";
    const isExample = field.examples?.includes(value);
    onAdd(`${field.name}${operator}${isExample ? escapeFilterValue(value.trim()) : value.trim()}`);
  }
  return html`
    <${Form} class="filter-form" aria-label=${submitLabel} onSubmit=${handleSubmit}>
      <${Select} aria-label="Field" value=${field.name} onCommit=${setFieldName}
        options=${toChoices(fields.map(({ name }) => name))} />
      <select key=${field.type} name="operator" aria-label="Comparison">
        ${operators.map(renderOperator)}
      </select>
      <input name="value" aria-label="Value" placeholder="Value" type=${field.type} step="any"
        list=${datalistId} autocomplete="off" required />
      <datalist id=${datalistId}>
        ${field.examples?.map((example) => html`<option value=${example} />`)}
      </datalist>
      <button>${submitLabel}</button>
    <//>
  `;
}

export const FilterList = ({ catalogue, filters, onChange, showForm = true }) => [
  showForm &&
    html`<${FilterForm} catalogue=${catalogue} submitLabel="Add filter"
      onAdd=${(filter) => onChange(appendUnique(filters, filter))} />`,
  html`<${Chips} values=${filters} format=${describeFilter} onChange=${onChange} />`,
];
