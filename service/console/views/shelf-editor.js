// The editor of one shelf. A save is conditional on the ETag, so it overwrites no other change.

import { html, useLayoutEffect, useRef, useState } from "../vendor/preact-htm.js";
import { buildResourcePath, sendMutation, useQuery } from "../api.js";
import { appendUnique } from "../arrays.js";
import {
  ActionButton,
  Badge,
  Card,
  Disclosure,
  ignoreDoubleClick,
  Notice,
  QueryResult,
  Table,
  Tiles,
} from "../components.js";
import { formatDateTime } from "../format.js";
import { BlockButton, getTitle, ItemSearch, ItemTitle, useItemLookup } from "../items.js";
import {
  describeFilter,
  getOptionLabel,
  labelMessageField,
  SELECT_OPTIONS,
} from "../list-options.js";
import { getListKind, LIST_KINDS, ListKindTabs, RecommendationList } from "../recommendations.js";
import { buildCurrentHref, buildHref, navigate } from "../router.js";
import {
  getDraft,
  isEqual,
  mergeShelves,
  normalizeShelf,
  parseDraft,
  setDraft,
  storeDraft,
  validateShelf,
} from "../shelf-draft.js";
import { UserPicker, useUser } from "../users.js";
import { StartExperimentForm } from "./experiments.js";
import { addPin, getScheduleStatus, ShelfRules } from "./shelf-rules.js";

export const NEW_SHELF = { k: 8 };
const PREVIEW_KINDS = ["next", "together", "similar", "trending"];

export function ShelfEditor({ name, params, counts }) {
  const query = useQuery(buildResourcePath("shelves", name), { poll: true, allowMissing: true });
  const renderEditor = () =>
    html`<${LoadedEditor} name=${name} params=${params} counts=${counts} query=${query} />`;
  return query.data === undefined
    ? html`<${QueryResult} query=${query}>${renderEditor}<//>`
    : renderEditor();
}

/** Returns an input whose text is not in the draft: an unsubmitted or incomplete value. */
const findUncommittedInput = (container) =>
  [...container.querySelectorAll("input")].find(
    (input) => input.validity.badInput || (input.closest(".filter-form") && input.value),
  );

function describeUncommittedInput(input) {
  if (input.validity.badInput)
    return "A date, time or number is incomplete. Finish it, or clear it.";
  const submitLabel = input.form.querySelector("button").textContent;
  return `“${input.value}” is typed but not added. Choose “${submitLabel}”, or clear it.`;
}

function LoadedEditor({ name, params, counts, query }) {
  const path = buildResourcePath("shelves", name);
  const saved = query.data && normalizeShelf(query.data);
  const { draft, base } = parseDraft(params);
  const shelf = draft ?? saved ?? NEW_SHELF;
  const errors = validateShelf(shelf);
  const rulesRef = useRef();
  const [isSaving, setSaving] = useState(false);
  const [hasUncommittedInput, setHasUncommittedInput] = useState(false);
  const isModified = !isEqual(shelf, saved);
  const hasConflict = Boolean(draft) && isModified && !isSaving && !isEqual(base, saved);
  useLayoutEffect(() => {
    if (draft) storeDraft(name, { draft: isModified ? draft : null, base });
  }, [params, isModified]);

  function updateShelf(changes) {
    const latest = getDraft(name);
    const isRebased = !latest.draft || isEqual(latest.draft, saved);
    const updated = normalizeShelf({ ...(latest.draft ?? shelf), ...changes });
    // During a save, `saved` is about to change, so a draft that equals it is still an edit.
    setDraft(name, { draft: updated, base: isSaving ? null : isRebased ? saved : latest.base });
  }

  /** Returns the options to store, or throws an Error that says what to correct first. */
  function readValidShelf() {
    const input = findUncommittedInput(rulesRef.current);
    if (input) {
      input.closest("details")?.setAttribute("open", "");
      input.focus();
      throw new Error(describeUncommittedInput(input));
    }
    const latestShelf = getDraft(name).draft ?? shelf;
    if (Object.keys(validateShelf(latestShelf)).length) {
      rulesRef.current.querySelector("[aria-invalid=true]")?.focus();
      throw new Error("Correct the marked fields first.");
    }
    return latestShelf;
  }

  async function saveShelf() {
    const submitted = readValidShelf();
    if (hasConflict) throw new Error("Resolve the conflict below first.");
    setSaving(true);
    try {
      const precondition = saved ? { "if-match": query.etag } : { "if-none-match": "*" };
      const response = await sendMutation("PUT", path, submitted, precondition);
      const latestDraft = getDraft(name).draft;
      const remainingDraft = isEqual(latestDraft, submitted) ? null : latestDraft;
      query.setResponse(response);
      setDraft(
        name,
        { draft: remainingDraft, base: normalizeShelf(response.data) },
        { replace: true },
      );
    } catch (error) {
      setDraft(name, { draft: getDraft(name).draft ?? submitted, base: saved }, { replace: true });
      throw new Error(
        error.status === 412
          ? "Not saved, because someone else has changed this shelf."
          : labelMessageField(error.message),
      );
    } finally {
      setSaving(false);
    }
  }

  async function deleteShelf() {
    await sendMutation("DELETE", path, undefined, { "if-match": query.etag });
    storeDraft(name, { draft: null });
    location.hash = buildHref("shelves");
  }

  function handleExperimentStart(testedShelf) {
    if (!isEqual(getDraft(name).draft, testedShelf)) return; // it was edited meanwhile
    setDraft(name, { draft: null }, { replace: true });
    location.hash = buildHref("experiments");
  }

  const discardDraft = () => setDraft(name, { draft: null });
  const checkInputs = () => setHasUncommittedInput(Boolean(findUncommittedInput(rulesRef.current)));
  useLayoutEffect(checkInputs, [params]);
  const isUnsaved = isModified || hasUncommittedInput;
  const renderWarning = (warning) =>
    html`<${Notice} severity="warning">${labelMessageField(warning)}<//>`;
  return html`
    <div class="stack">
      <div id="save-bar" class="card heading">
        <h2>
          <bdi>${name}</bdi>${" "}
          <span id="save-status" role="status">
            <${Badge} severity=${isUnsaved ? "warning" : "success"}>
              ${isUnsaved ? "not saved" : "saved"}
            <//>
          </span>
        </h2>
        <${ActionButton} class=${isUnsaved ? "primary" : ""} action=${saveShelf}
          resetKey=${params.get("draft") + params.get("base")}>Save<//>
      </div>
      ${
        hasConflict &&
        html`<${ConflictCard} name=${name} base=${base} draft=${draft} saved=${saved} />`
      }
      <section class="card" aria-label="Shelf">
        <div class="heading">
          <a class="text-button" href=${buildHref("shelves")}>All shelves</a>
          ${
            saved &&
            html`<div class="toolbar">
              ${isModified && html`<button onClick=${discardDraft}>Discard changes</button>`}
              <${ActionButton} action=${deleteShelf}
                confirmation="Delete this shelf? Requests for it will then fail.">Delete<//>
            </div>`
          }
        </div>
        <p class="hint">
          A page of your shop uses it by adding <code>shelf=${name}</code> to its request.
        </p>
        ${query.data?.warnings?.map(renderWarning)}
        ${saved && html`<${Tiles} values=${counts} />`}
        ${
          saved &&
          isModified &&
          !hasConflict &&
          html`<${Disclosure} id="test-draft" summary="Test this draft first">
            <${StartExperimentForm} shelfName=${name} readDraft=${readValidShelf}
              onStart=${handleExperimentStart} />
          <//>`
        }
      </section>
      <div id="editor" class="split">
        <div class="stack" ref=${rulesRef} onInput=${checkInputs} onKeyUp=${checkInputs}
          onSubmit=${checkInputs}>
          <${ShelfRules} shelf=${shelf} errors=${errors} onChange=${updateShelf} />
        </div>
        <${ShelfPreview} shelf=${shelf} isValid=${!Object.keys(errors).length} params=${params}
          onChange=${updateShelf} />
      </div>
    </div>
  `;
}

/** Shown when `saved` is no longer the `base` of the draft. `saved` is null after a deletion. */
function ConflictCard({ name, base, draft, saved }) {
  const changedNames = Object.keys({ ...draft, ...saved }).filter(
    (option) => !isEqual(draft[option], saved?.[option]),
  );
  const itemIds = [draft, saved ?? {}].flatMap(({ pins = [], exclude = [] }) => [
    ...pins.map((pin) => pin.item_id),
    ...exclude,
  ]);
  const getItem = useItemLookup(itemIds);
  const buildRow = (option) => [
    getOptionLabel(option),
    ...[saved, draft].map(
      (shelf) => html`<bdi>${describeOption(option, shelf[option], getItem)}</bdi>`,
    ),
  ];
  const renderChoice = (label, resolved, className) => html`
    <button class=${className} onClick=${() => setDraft(name, { draft: resolved, base: saved })}>
      ${label}
    </button>
  `;
  if (!saved)
    return html`<${Card} id="conflict" title="Conflict">
      <${Notice} severity="error">This shelf was deleted while you were editing it.<//>
      ${renderChoice("Keep mine", draft, "primary")}
    <//>`;
  return html`
    <${Card} id="conflict" title="Conflict">
      <${Notice} severity="error">
        ${base ? "This shelf was changed" : "A shelf of this name was created"} after you began
        editing. Nothing is lost: choose what to keep, check the preview, and then save.
      <//>
      <${Table} label="Differences" columns=${["Rule", "Theirs", "Mine"]}
        rows=${changedNames.map(buildRow)} />
      <div class="toolbar">
        ${renderChoice("Combine both", mergeShelves(base ?? {}, draft, saved), "primary")}
        ${renderChoice("Keep mine", draft)} ${renderChoice("Keep theirs", null)}
      </div>
      <p class="hint">Combining keeps both sets of changes. If both set a value, yours stays.</p>
    <//>
  `;
}

function describeOption(option, value, getItem) {
  if (value === undefined) return "Not set";
  const describePeriod = ({ from, until }) =>
    (from ? ` from ${formatDateTime(from)}` : "") +
    (until ? ` until ${formatDateTime(until)}` : "");
  const describeElement = {
    filter: describeFilter,
    exclude: (itemId) => getTitle(getItem(itemId)),
    pins: ({ item_id, position, ...period }) =>
      `${getTitle(getItem(item_id))} at ${position ?? "no position"}${describePeriod(period)}`,
    boosts: ({ filter, factor, ...period }) =>
      `${filter.map(describeFilter).join(" and ")} × ${factor}${describePeriod(period)}`,
  }[option];
  const choices = new Map(SELECT_OPTIONS[option]?.getChoices([]));
  return (
    choices.get(String(value)) ??
    [value]
      .flat()
      .map(describeElement ?? String)
      .join("; ")
  );
}

function ShelfPreview({ shelf, isValid, params, onChange }) {
  const user = useUser(params.get("user"));
  const kind = getListKind(params);
  const { needsContext } = LIST_KINDS[kind];
  const { pins = [], exclude = [] } = shelf;
  const contextIds = needsContext ? params.getAll("item") : [];
  const getItem = useItemLookup([...contextIds, ...pins.map((pin) => pin.item_id)]);
  function renderMissingPins({ items }) {
    const isMissing = (pin) =>
      !getScheduleStatus(pin) && !items.some(({ item_id }) => item_id === pin.item_id);
    const renderNotice = (pin) => html`
      <${Notice} severity="warning">
        <${ItemTitle} item=${getItem(pin.item_id)} /> is pinned but not shown.${" "}
        ${
          pin.position > items.length
            ? "Its position is past the end of the list."
            : "It is unavailable, blocked or disliked, or a rule of this shelf leaves it out."
        }
      <//>
    `;
    return pins.filter(isMissing).map(renderNotice);
  }
  const renderSearchResult = (item) => html`
    <li class="row">
      <a href=${buildCurrentHref({ item: item.item_id, q: null })}><${ItemTitle} item=${item} /></a>
    </li>
  `;
  function renderActions(item, rank) {
    const otherPins = pins.filter((pin) => pin.item_id !== item.item_id);
    const renderButton = (label, changes) => html`
      <button class="text-button" aria-label="${label} ${getTitle(item)}"
        onClick=${ignoreDoubleClick(() => onChange(changes))}>${label}</button>
    `;
    return html`
      ${
        otherPins.length < pins.length
          ? renderButton("Unpin", { pins: otherPins })
          : renderButton("Pin", { pins: addPin(pins, item.item_id, rank) })
      }
      ${renderButton("Hide", { exclude: appendUnique(exclude, item.item_id) })}
      <${BlockButton} key=${item.item_id} item=${item} class="text-button" />
    `;
  }
  return html`
    <${Card} title="Preview">
      <p class="hint">
        Hide takes an item off this shelf. Block takes it out of every list at once, until you${" "}
        <a href=${buildHref("catalogue", { blocked: "true" })}>unblock it</a>.
      </p>
      <${ListKindTabs} kinds=${PREVIEW_KINDS} currentKind=${kind} />
      <div class="columns">
        <div><${UserPicker} user=${user} /></div>
        ${
          needsContext &&
          html`<div>
            <${ItemSearch} label="Item whose page this is" text=${params.get("q") ?? ""}
              renderResult=${renderSearchResult}
              onChange=${(q) => navigate({ q }, { replace: true })} />
            <p class="hint">
              ${
                contextIds.length
                  ? html`On the page of <${ItemTitle} item=${getItem(contextIds[0])} />.`
                  : "Find the item whose page this is."
              }
            </p>
          </div>`
        }
      </div>
      ${
        !isValid
          ? html`<${Notice} severity="warning">Correct the marked fields to see the preview.<//>`
          : (contextIds.length > 0 || !needsContext) &&
            html`<${RecommendationList} key=${JSON.stringify([user.id, kind, contextIds])}
              kind=${kind} contextIds=${contextIds} request=${{ draft: shelf, user_id: user.id }}
              revision=${user.revision} renderActions=${renderActions}
              renderNotices=${renderMissingPins} />`
      }
    <//>
  `;
}
