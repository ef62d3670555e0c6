// An unsaved shelf: its storage, validation, and merging with a concurrent change.
//
// The route's `draft` parameter holds the edited options as JSON, and `base` holds the saved
// options that the edit started from. A new shelf has no `base`.

import { navigate, parseRoute } from "./router.js";

const MAX_LIST_SIZE = 500;
const MAX_PIN_POSITION = 500;
const MAX_BOOST_FACTOR = 1e6;

const sortKeys = (_, value) =>
  value?.constructor === Object
    ? Object.fromEntries(
        Object.entries(value).sort(([first], [second]) => (first < second ? -1 : 1)),
      )
    : value;
const serialize = (value) => JSON.stringify(value, sortKeys);
export const isEqual = (first, second) => serialize(first) === serialize(second);

/** Returns only the options that are set, from a draft or from a response of /shelves. */
export function normalizeShelf({ name, warnings, ...options }) {
  const isSet = ([, value]) => value !== null && value !== undefined && value.length !== 0;
  return Object.fromEntries(Object.entries(options).filter(isSet));
}

/** Returns {draft, base} from the route's `params`. Either is null if it is absent. */
export const parseDraft = (params) => ({
  draft: JSON.parse(params.get("draft")),
  base: JSON.parse(params.get("base")),
});

export const buildDraftParams = ({ draft, base }) => ({
  draft: draft && serialize(draft),
  base: draft && base && serialize(base),
});

// The tab also keeps each shelf's latest draft, so that leaving the editor does not lose it.
const getStorageName = (shelfName) => `nextitem-draft:${location.pathname}:${shelfName}`;

export const loadDraft = (shelfName) =>
  JSON.parse(sessionStorage.getItem(getStorageName(shelfName))) ?? { draft: null, base: null };

export function storeDraft(shelfName, { draft, base }) {
  if (draft) sessionStorage.setItem(getStorageName(shelfName), JSON.stringify({ draft, base }));
  else sessionStorage.removeItem(getStorageName(shelfName));
}

function isEditorOpen(shelfName) {
  const { view, params } = parseRoute();
  return view === "shelves" && params.get("name") === shelfName;
}

/** Returns the latest {draft, base}, which may be newer than the last render's. */
export const getDraft = (shelfName) =>
  isEditorOpen(shelfName) ? parseDraft(parseRoute().params) : loadDraft(shelfName);

/** Replaces the draft. One that equals its base is no draft. */
export function setDraft(shelfName, { draft, base }, navigateOptions) {
  const state = { draft: isEqual(draft, base) ? null : draft, base };
  storeDraft(shelfName, state);
  if (isEditorOpen(shelfName)) navigate(buildDraftParams(state), navigateOptions);
}

/** A three-way merge. Arrays get both sides' additions and removals. Otherwise `local` wins. */
export function mergeShelves(base, local, remote) {
  function mergeOption(name) {
    const [baseValue, localValue, remoteValue] = [base, local, remote].map((shelf) => shelf[name]);
    if (isEqual(localValue, baseValue)) return remoteValue;
    if (!Array.isArray(localValue ?? baseValue)) return localValue;
    const contains = (array = [], element) => array.some((other) => isEqual(other, element));
    const isKept = (element) => contains(localValue, element) || !contains(baseValue, element);
    const isAdded = (element) => !contains(baseValue, element) && !contains(remoteValue, element);
    return [...(remoteValue ?? []).filter(isKept), ...(localValue ?? []).filter(isAdded)];
  }
  const names = Object.keys({ ...base, ...local, ...remote });
  return normalizeShelf(Object.fromEntries(names.map((name) => [name, mergeOption(name)])));
}

/** Returns an error message for each invalid field, keyed by a path such as "pins[0].position". */
export function validateShelf({ k, pins = [], boosts = [] }) {
  const errors = {};
  function checkInteger(path, value, max) {
    if (!Number.isInteger(value) || value < 1 || value > max)
      errors[path] = `Enter a whole number from 1 to ${max}.`;
  }
  function checkPeriod(path, { from, until }) {
    if (from && until && new Date(until) <= new Date(from))
      errors[`${path}.until`] = "The end must be later than the start.";
  }
  if (k !== undefined) checkInteger("k", k, MAX_LIST_SIZE);
  for (const [index, pin] of pins.entries()) {
    checkInteger(`pins[${index}].position`, pin.position, MAX_PIN_POSITION);
    checkPeriod(`pins[${index}]`, pin);
  }
  for (const [index, boost] of boosts.entries()) {
    if (!(boost.factor >= 1 / MAX_BOOST_FACTOR && boost.factor <= MAX_BOOST_FACTOR))
      errors[`boosts[${index}].factor`] =
        "Enter a number above 0 and up to a million, such as 2 to lift items or 0.5 to bury them.";
    checkPeriod(`boosts[${index}]`, boost);
  }
  return errors;
}
