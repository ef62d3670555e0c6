// The application shell: navigation, the service's health, and the admin key form.

import { html, render, useErrorBoundary, useLayoutEffect, useRef } from "./vendor/preact-htm.js";
import { adminKey, refetchQueries, useQuery } from "./api.js";
import { Card, Form, Notice, QueryResult } from "./components.js";
import { formatLabel } from "./format.js";
import { buildHref, useRoute } from "./router.js";
import { ActivityView } from "./views/activity.js";
import { CatalogueView } from "./views/catalogue.js";
import { ExperimentsView } from "./views/experiments.js";
import { ExploreView } from "./views/explore.js";
import { ModelsView } from "./views/models.js";
import { ReportsView } from "./views/reports.js";
import { ShelvesView } from "./views/shelves.js";
import { TrafficView } from "./views/traffic.js";

const VIEWS = {
  explore: ExploreView,
  shelves: ShelvesView,
  experiments: ExperimentsView,
  reports: ReportsView,
  catalogue: CatalogueView,
  activity: ActivityView,
  traffic: TrafficView,
  models: ModelsView,
};

/** Labels of the health problems' codes. Any other code is shown by its name. */
const PROBLEM_LABELS = {
  redis_unavailable: "Redis is unavailable",
  writes_refused: "Events are refused",
  data_lost: "Data was lost",
  stale_copy: "Lists are out of date",
};

const isLocked = ({ error }) => error?.status === 401 || (error?.status === 403 && adminKey.get());

/** Returns [{label, detail}] for everything that is wrong with the service. */
function listProblems(statusQuery) {
  const { data, error } = statusQuery;
  if (isLocked(statusQuery)) return [];
  if (error) return [{ label: error.status ? "Failing" : "No response", detail: error.message }];
  const problems = (data?.problems ?? []).map(({ code, detail }) => ({
    label: PROBLEM_LABELS[code] ?? formatLabel(code),
    detail,
  }));
  if (data?.damaged)
    problems.push({
      label: "Damaged model",
      detail: html`<a href="#models">See what serves now.</a>`,
    });
  return problems;
}

/** Returns the [severity, label] of the status in the header. */
function summarizeStatus(statusQuery, problems) {
  const { data } = statusQuery;
  if (isLocked(statusQuery)) return ["neutral", "Locked"];
  if (problems.length > 1) return ["error", `${problems.length} problems`];
  if (problems.length) return ["error", problems[0].label];
  if (!data) return ["neutral", "Connecting…"];
  if (!data.model_version) return ["warning", "No model yet"];
  if (data.rolled_back) return ["warning", `Rolled back to ${data.model_version}`];
  return ["success", `Serving ${data.model_version}`];
}

function App() {
  const { view, params } = useRoute();
  const statusQuery = useQuery("console/status", { poll: true, timeoutSeconds: 3 });
  const status = statusQuery.data;
  const problems = listProblems(statusQuery);
  const [severity, statusLabel] = summarizeStatus(statusQuery, problems);
  useRefetchOnChange(
    status && `${status.model_version} ${status.problems.map(({ code }) => code)}`,
  );
  useLayoutEffect(() => {
    document.title = `${formatLabel(view)} · nextitem console`;
  }, [view]);
  const renderTab = (name) => html`
    <a href=${buildHref(name)}
      aria-current=${name === view ? "page" : null}>${formatLabel(name)}</a>
  `;
  const renderProblem = ({ label, detail }) =>
    html`<${Notice} severity="error"><strong>${label}.</strong> ${detail}<//>`;
  return html`
    <button class="skip-link primary" onClick=${focusContent}>Skip to the content</button>
    <header>
      <h1><img src="console/icon.svg" alt="" width="28" height="28" />nextitem</h1>
      <nav aria-label="Views">${Object.keys(VIEWS).map(renderTab)}<a href="docs">API</a></nav>
      <p id="status" class=${severity} role="status">${statusLabel}</p>
      ${
        adminKey.get() &&
        status &&
        html`<button class="text-button" onClick=${signOut}>Forget key</button>`
      }
    </header>
    <main tabindex="-1">
      <div id="problems">${problems.map(renderProblem)}</div>
      ${isLocked(statusQuery) && html`<${LoginCard} statusCode=${statusQuery.error.status} />`}
      ${
        status &&
        html`<${CurrentView} key=${view} name=${view} params=${params} status=${status} />`
      }
    </main>
  `;
}

const focusContent = () =>
  (document.querySelector("#list, #catalogue") ?? document.querySelector("main")).focus();

/** Lists are not polled, so they are refetched when the model or the service's health changes. */
function useRefetchOnChange(value) {
  const previous = useRef(value);
  useLayoutEffect(() => {
    if (previous.current && value) refetchQueries();
    previous.current = value;
  }, [value]);
}

function CurrentView({ name, params, status }) {
  const [error, resetError] = useErrorBoundary(console.error);
  useLayoutEffect(() => void (error && resetError()), [params]);
  if (!error && Object.hasOwn(VIEWS, name))
    return html`<${VIEWS[name]} params=${params} status=${status} />`;
  return html`
    <${Notice} severity="error">
      The console can't show this address. <a href="#explore">Start again.</a>
    <//>
  `;
}

function signOut() {
  adminKey.clear();
  location.reload();
}

function LoginCard({ statusCode }) {
  const query = useQuery("console/access", { poll: (access) => !access.admin_key });
  const renderAccess = (access) =>
    access.admin_key
      ? html`<${AdminKeyForm} statusCode=${statusCode} />`
      : html`<p class="hint">
          This service has only an API key, which is for your shop's calls and does not open the
          console. Ask whoever runs it to set <code>NEXTITEM_ADMIN_KEY</code> to a second secret and
          restart it. This page will then ask for that key.
        </p>`;
  return html`
    <${Card} title="The console needs the admin key" class="card login">
      <${QueryResult} query=${query}>${renderAccess}<//>
    <//>
  `;
}

function AdminKeyForm({ statusCode }) {
  const input = useRef();
  useLayoutEffect(() => input.current.focus(), []);
  function handleSubmit({ secret }, form) {
    adminKey.set(secret.trim());
    form.reset();
    refetchQueries();
  }
  const errorMessage =
    statusCode === 403
      ? "That is the API key or the write key, which is for your shop's calls. Enter the admin key."
      : "That key is wrong. Check it and try again.";
  return html`
    <p class="hint">
      Whoever runs this service set it as <code>NEXTITEM_ADMIN_KEY</code>. It stays in this tab
      until you close it.
    </p>
    <${Form} class="input-group" onSubmit=${handleSubmit}>
      <input ref=${input} name="secret" type="password" aria-label="Admin key"
        placeholder="Admin key" pattern="[ -~]+"
        title="Letters, digits and punctuation, without accents" autocomplete="off" required />
      <button class="primary">Unlock</button>
    <//>
    ${adminKey.get() && html`<${Notice} severity="error">${errorMessage}<//>`}
  `;
}

render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
