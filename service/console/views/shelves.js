// The stored shelves with their counts, and the form that starts a new one.

import { html, useState } from "../vendor/preact-htm.js";
import { useQuery } from "../api.js";
import { Badge, Card, FieldError, Form, QueryResult, Table } from "../components.js";
import { NO_VALUE } from "../format.js";
import { EMPTY_COUNTS, formatShelfCounts } from "../results.js";
import { buildHref, navigate } from "../router.js";
import { buildDraftParams, loadDraft } from "../shelf-draft.js";
import { NEW_SHELF, ShelfEditor } from "./shelf-editor.js";

const COUNT_HEADINGS = Object.keys(formatShelfCounts(EMPTY_COUNTS));

export function ShelvesView({ params }) {
  const stats = useQuery("stats", { poll: true }).data;
  function getCounts(name) {
    if (!stats) return Object.fromEntries(COUNT_HEADINGS.map((heading) => [heading, NO_VALUE]));
    return formatShelfCounts(stats.shelves.find(({ shelf }) => shelf === name) ?? EMPTY_COUNTS);
  }
  const name = params.get("name");
  return name
    ? html`<${ShelfEditor} key=${name} name=${name} params=${params} counts=${getCounts(name)} />`
    : html`<${ShelfList} getCounts=${getCounts} />`;
}

function ShelfList({ getCounts }) {
  const query = useQuery("shelves", { poll: true });
  function buildRow({ name }) {
    const draftParams = buildDraftParams(loadDraft(name));
    return [
      html`<a href=${buildHref("shelves", { name, ...draftParams })}><bdi>${name}</bdi></a>${" "}
        ${draftParams.draft && html`<${Badge} severity="warning">unsaved changes<//>`}`,
      ...Object.values(getCounts(name)),
    ];
  }
  const renderShelves = ({ shelves }) => html`
    ${
      shelves.length
        ? html`<${Table} label="Shelves" numeric columns=${["Shelf", ...COUNT_HEADINGS]}
            rows=${shelves.map(buildRow)} />`
        : html`<p class="hint">There are none yet.</p>`
    }
    <${NewShelfForm} existingNames=${shelves.map(({ name }) => name)} />
  `;
  return html`
    <${Card} title="Shelves"
      hint="A shelf is a named set of rules for a list in your shop. Changes apply once saved.">
      <${QueryResult} query=${query}>${renderShelves}<//>
    <//>
  `;
}

function NewShelfForm({ existingNames }) {
  const [errorMessage, setErrorMessage] = useState(null);
  function handleSubmit({ name }) {
    if (existingNames.includes(name))
      return setErrorMessage(
        `A shelf named ${name} exists. Open it above, or choose another name.`,
      );
    navigate({ name, ...buildDraftParams({ draft: loadDraft(name).draft ?? NEW_SHELF }) });
  }
  return html`
    <${Form} class="input-group narrow" onSubmit=${handleSubmit}
      onInput=${() => setErrorMessage(null)}>
      <input name="name" aria-label="Name of a new shelf" placeholder="Name, such as home-page"
        required pattern="[A-Za-z0-9][A-Za-z0-9_.\\-]*" maxlength="64" autocomplete="off"
        autocapitalize="off"
        title="Letters, digits, dots, hyphens and underscores, with no spaces" />
      <button class="primary">New shelf</button>
    <//>
    <${FieldError} message=${errorMessage} />
  `;
}
