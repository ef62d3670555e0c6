// Components that every view shares. Preact renders strings as text, never as HTML.

import { html, useLayoutEffect, useRef, useState } from "./vendor/preact-htm.js";

const DEBOUNCE_MS = 200;

export const Card = ({ title, hint, action, children, ...attributes }) => html`
  <section class="card" aria-label=${title} ...${attributes}>
    <div class="heading"><h2>${title}</h2>${action}</div>
    ${hint && html`<p class="hint">${hint}</p>`} ${children}
  </section>
`;

/** `severity` is success, warning, error or neutral. */
export const Notice = ({ severity = "neutral", children }) => html`
  <p class="notice ${severity}" role=${severity === "error" ? "alert" : "status"}>${children}</p>
`;

export const Badge = ({ severity = "neutral", children }) =>
  html`<span class="badge ${severity}">${children}</span>`;

/**
 * Renders the data of a `useQuery` result with the function that is its child, or shows its error.
 * With `keepPrevious`, the previous data stays, dimmed, while the next request loads.
 */
export function QueryResult({
  query,
  keepPrevious = false,
  formatError = String,
  children: renderData,
}) {
  const { error, isLoading } = query;
  const data = isLoading && keepPrevious ? query.previousData : query.data;
  const hasData = data !== undefined;
  return html`
    <div class="query-result" aria-busy=${isLoading}>
      ${
        error &&
        html`<${Notice} severity="error">
          ${formatError(error.message)} ${hasData && "What is below may be out of date."}
        <//>`
      }
      ${isLoading && html`<p class="loading" role="status">Loading…</p>`}
      ${hasData && html`<div class=${isLoading || error ? "stale" : ""}>${renderData(data)}</div>`}
    </div>
  `;
}

/** Wraps a click handler. A second click would hit what the first moved under the pointer. */
export const ignoreDoubleClick = (handler) => (event) => event.detail > 1 || handler(event);

/** Calls `onCommit` with its text on Enter or blur, and with `debounced` also while typing. */
export function Input({ value, onCommit, debounced = false, ...attributes }) {
  const input = useRef();
  const timer = useRef();
  useLayoutEffect(() => {
    if (input.current.value !== String(value ?? "")) input.current.value = value ?? "";
  }, [value]);
  useLayoutEffect(() => () => clearTimeout(timer.current), []);
  function commitValue() {
    clearTimeout(timer.current);
    // A change event also fires as the input is unmounted, and for an incomplete date or number.
    if (input.current && !input.current.validity.badInput) onCommit?.(input.current.value);
  }
  function handleInput() {
    clearTimeout(timer.current);
    if (debounced) timer.current = setTimeout(commitValue, DEBOUNCE_MS);
  }
  function handleKeyDown({ key }) {
    if (key !== "Escape" || attributes.type !== "search") return;
    input.current.value = "";
    commitValue();
  }
  return html`
    <input ref=${input} autocomplete="off" onChange=${commitValue} onInput=${handleInput}
      onKeyDown=${handleKeyDown} ...${attributes} />
  `;
}

/** `options` is [[value, label], ...]. A `value` that is not among them is added, as it applies. */
export function Select({ value, options, onCommit, ...attributes }) {
  const selected = String(value ?? "");
  const isListed = options.some(([optionValue]) => optionValue === selected);
  const renderOption = ([optionValue, label]) =>
    html`<option key=${optionValue} value=${optionValue}>${label}</option>`;
  return html`
    <select value=${selected} onChange=${(event) => onCommit(event.target.value)} ...${attributes}>
      ${(isListed ? options : [...options, [selected, selected]]).map(renderOption)}
    </select>
  `;
}

export const FormField = ({ label, children }) =>
  html`<label class="form-field"><span>${label}</span>${children}</label>`;

export const FieldError = ({ message }) =>
  message ? html`<p class="field-error" role="alert">${message}</p>` : null;

/** Calls `onSubmit` with an object of its fields by name, and the form element. */
export function Form({ onSubmit, children, ...attributes }) {
  function handleSubmit(event) {
    event.preventDefault();
    onSubmit(Object.fromEntries(new FormData(event.target)), event.target);
  }
  return html`<form onSubmit=${handleSubmit} ...${attributes}>${children}</form>`;
}

/**
 * Runs the async `action`, after asking the `confirmation` if there is one.
 * Its error is shown until the next click, or until `resetKey` changes.
 */
export function ActionButton({ action, confirmation, resetKey, children, ...attributes }) {
  const [{ isConfirming, isPending, error }, setState] = useState({});
  const container = useRef();
  const wasConfirming = useRef(false);
  useLayoutEffect(() => {
    if (isConfirming || wasConfirming.current)
      container.current.querySelector("button:last-of-type").focus();
    wasConfirming.current = isConfirming;
  }, [isConfirming]);
  useLayoutEffect(() => void (error && setState({})), [resetKey]);
  async function runAction() {
    if (isPending) return;
    setState({ isPending: true });
    try {
      await action();
      setState({});
    } catch (error) {
      setState({ error });
    }
  }
  const resetState = () => setState({});
  const handleClick = confirmation ? () => setState({ isConfirming: true }) : runAction;
  return html`
    <span class="action ${isConfirming || error ? "open" : ""}" ref=${container}
      onKeyDown=${({ key }) => key === "Escape" && !isPending && resetState()}>
      ${
        isConfirming
          ? html`<span role="alert">${confirmation}</span>
              <button class="primary" onClick=${ignoreDoubleClick(runAction)}>Yes</button>
              <button onClick=${ignoreDoubleClick(resetState)}>Cancel</button>`
          : html`<button aria-busy=${Boolean(isPending)} onClick=${ignoreDoubleClick(handleClick)}
              ...${attributes}>${children}</button>`
      }
      ${error && html`<span class="action-error" role="alert">${error.message}</span>`}
    </span>
  `;
}

export const RemoveButton = ({ label, onClick }) => html`
  <button type="button" class="text-button remove" aria-label="Remove ${label}"
    onClick=${ignoreDoubleClick(onClick)}>×</button>
`;

/** A <details> element that Escape closes. */
export function Disclosure({ summary, children, ...attributes }) {
  function handleKeyDown({ key, currentTarget: details }) {
    if (key !== "Escape" || !details.open) return;
    details.open = false;
    details.querySelector("summary").focus();
  }
  return html`
    <details onKeyDown=${handleKeyDown} ...${attributes}>
      <summary>${summary}</summary>${children}
    </details>
  `;
}

/** Renders the object `entries` as a description list of its keys and values. */
export function DescriptionList({ entries, ...attributes }) {
  const renderEntry = ([term, value]) => html`<div><dt>${term}</dt> <dd>${value}</dd></div>`;
  return html`<dl ...${attributes}>${Object.entries(entries).map(renderEntry)}</dl>`;
}

export const Tiles = ({ values }) => html`<${DescriptionList} class="tiles" entries=${values} />`;

/** Each row is an array of cells, and the first is its header. `numeric` right-aligns the rest. */
export function Table({ label, columns, rows, numeric = false }) {
  const renderRow = ([header, ...cells]) => html`
    <tr>
      <th scope="row">${header}</th>
      ${cells.map((cell, index) => html`<td data-column=${columns[index + 1]}>${cell}</td>`)}
    </tr>
  `;
  return html`
    <div class="scroll" tabindex="0" role="region" aria-label=${label}>
      <table class=${numeric ? "numeric" : ""}>
        <thead><tr>${columns.map((name) => html`<th scope="col">${name}</th>`)}</tr></thead>
        <tbody>${rows.map(renderRow)}</tbody>
      </table>
    </div>
  `;
}

/** A bar that fills `share` of its width, with an error bar over `interval`, a pair of shares. */
export function Meter({ share, interval, isHighlighted = false, children }) {
  const formatWidth = (fraction) => `${100 * (fraction || 0)}%`;
  const errorBarStyle = interval && {
    left: formatWidth(interval[0]),
    width: formatWidth(interval[1] - interval[0]),
  };
  return html`
    <span class="meter ${isHighlighted ? "highlighted" : ""}">
      <span class="bar">
        <span style=${{ width: formatWidth(share) }} />
        ${interval && html`<i style=${errorBarStyle} />`}
      </span>
      <span class="meter-value">${children}</span>
    </span>
  `;
}
