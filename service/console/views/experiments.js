// Experiments: starting one from a shelf's draft, its verdict, and adopting the winning arm.

import { html, useState } from "../vendor/preact-htm.js";
import { buildResourcePath, fetchResource, sendMutation, useQuery } from "../api.js";
import {
  ActionButton,
  Badge,
  Card,
  FormField,
  Notice,
  QueryResult,
  Select,
  Table,
} from "../components.js";
import {
  formatCount,
  formatDateTime,
  formatMoney,
  formatPercent,
  formatRevenue,
  NO_VALUE,
} from "../format.js";
import { labelMessageField } from "../list-options.js";
import { Verdict } from "../results.js";
import { buildHref } from "../router.js";
import { isEqual, normalizeShelf } from "../shelf-draft.js";

const METRICS = {
  revenue_per_user: { label: "Revenue per user", format: formatMoney },
  conversion_rate: { label: "Share of users who buy", format: formatPercent },
  click_rate: { label: "Click rate", format: formatPercent },
};
const SHARE_OPTIONS = [
  ["0.5", "Half of the users"],
  ["0.25", "A quarter"],
  ["0.1", "A tenth"],
];
const MAX_NAME_PREFIX_LENGTH = 50; // a name has at most 64 characters

/** Returns a name such as home-test-2 that no shelf and no experiment has. */
async function generateTestName(shelfName) {
  const [shelves, experiments] = await Promise.all(["shelves", "experiments"].map(fetchResource));
  const takenNames = [...shelves.data.shelves, ...experiments.data.experiments].map(
    ({ name }) => name,
  );
  for (let suffix = 1; ; suffix++) {
    const name = `${shelfName.slice(0, MAX_NAME_PREFIX_LENGTH)}-test-${suffix}`;
    if (!takenNames.includes(name)) return name;
  }
}

/** Stores `draft` as a new shelf, and splits the users of `shelfName`. */
async function startExperiment(shelfName, draft, metric, share) {
  const name = await generateTestName(shelfName);
  const shelfPath = buildResourcePath("shelves", name);
  await sendMutation("PUT", shelfPath, draft, { "if-none-match": "*" });
  const arms = [
    { name: "current", share: 1 - share },
    { name: "draft", share, shelf: name },
  ];
  try {
    await sendMutation("PUT", buildResourcePath("experiments", name), {
      shelf: shelfName,
      metric,
      arms,
    });
  } catch (error) {
    if (!error.isTransient) await sendMutation("DELETE", shelfPath);
    throw error;
  }
}

/** `readDraft` returns the options to test, or throws. `onStart` gets those options. */
export function StartExperimentForm({ shelfName, readDraft, onStart }) {
  const [metric, setMetric] = useState("revenue_per_user");
  const [share, setShare] = useState(SHARE_OPTIONS[0][0]);
  async function handleStart() {
    try {
      const draft = readDraft();
      await startExperiment(shelfName, draft, metric, Number(share));
      onStart(draft);
    } catch (error) {
      throw new Error(labelMessageField(error.message));
    }
  }
  return html`
    <p class="hint">
      Some users get this draft, and the others keep the saved shelf, until you stop the experiment.
    </p>
    <div class="controls wide">
      <${FormField} label="Compare by">
        <${Select} value=${metric} onCommit=${setMetric}
          options=${Object.entries(METRICS).map(([name, { label }]) => [name, label])} />
      <//>
      <${FormField} label="Who gets the draft">
        <${Select} value=${share} options=${SHARE_OPTIONS} onCommit=${setShare} />
      <//>
    </div>
    <div class="toolbar"><${ActionButton} action=${handleStart}>Start experiment<//></div>
  `;
}

export function ExperimentsView() {
  const query = useQuery("experiments", { poll: true });
  const shelves = useQuery("shelves", { poll: true }).data?.shelves ?? [];
  const renderExperiment = (experiment) =>
    html`<${ExperimentCard} key=${experiment.name} experiment=${experiment} shelves=${shelves} />`;
  const renderExperiments = ({ experiments }) =>
    html`<div class="stack">${experiments.map(renderExperiment)}</div>`;
  return html`
    <${Card} title="Experiments">
      <p class="hint">
        An experiment splits a shelf's users between versions, and shows which does better. To start
        one, <a href=${buildHref("shelves")}>open a shelf</a>, change it, and choose “Test this
        draft first” instead of Save. A verdict is valid whenever you read it.
      </p>
    <//>
    <${QueryResult} query=${query}>${renderExperiments}<//>
  `;
}

/** Returns the best arm that beats the control, the control if every other arm lost, or nothing. */
function findWinner({ arms: [control, ...variants], sample_ratio_mismatch }) {
  if (sample_ratio_mismatch) return undefined;
  if (variants.every(({ verdict }) => verdict === "loss")) return control;
  return variants
    .filter(({ verdict }) => verdict === "gain")
    .sort((first, second) => second.value - first.value)[0];
}

const stopExperiment = (name) =>
  sendMutation("POST", `${buildResourcePath("experiments", name)}/stop`);

/** Stops first, so that the result does not report the adoption as a change during the test. */
async function adoptArm(experiment, arm) {
  const shelfPath = buildResourcePath("shelves", experiment.shelf);
  const paths = [shelfPath, buildResourcePath("shelves", arm.shelf)];
  const [target, source] = await Promise.all(paths.map(fetchResource));
  if (experiment.status === "running") await stopExperiment(experiment.name);
  await sendMutation("PUT", shelfPath, normalizeShelf(source.data), { "if-match": target.etag });
}

const renderShelfLink = (name) => html`<a href=${buildHref("shelves", { name })}>${name}</a>`;

function ExperimentCard({ experiment, shelves }) {
  const { name, description, shelf, status, built_in, started_at, stopped_at, arms } = experiment;
  const [control, ...variants] = arms;
  const metric = METRICS[experiment.metric];
  const isRunning = status === "running";
  const renderVerdict = ({ name, verdict, lift, interval }) => html`
    <${Verdict} subject="“${name}”" baseline="“${control.name}”" verdict=${verdict}
      lift=${lift} interval=${interval} metricName=${metric.label.toLowerCase()} />
  `;
  const renderShelfChange = (change) => html`
    <${Notice} severity="warning">
      The shelf ${change.shelf} was changed on ${formatDateTime(change.changed_at)}, while this
      experiment ran. The result mixes its rules from before and after.
    <//>
  `;
  const describeArm = (arm) =>
    arm.external ? "Another system" : shelf && html`Shelf ${renderShelfLink(arm.shelf ?? shelf)}`;
  const buildRow = (arm) => [
    html`<bdi>${arm.name}</bdi><span class="secondary">${describeArm(arm)}</span>`,
    formatPercent(arm.share),
    formatCount(arm.users),
    formatCount(arm.purchases),
    formatRevenue(arm),
    arm.users && arm.value !== null ? metric.format(arm.value) : NO_VALUE,
  ];
  const button = isRunning
    ? html`<${ActionButton} key="stop" action=${() => stopExperiment(name)}
        confirmation="Stop for good? Everyone gets the shelf ${shelf} again.">Stop<//>`
    : html`<${ActionButton} key="delete"
        action=${() => sendMutation("DELETE", buildResourcePath("experiments", name))}
        confirmation="Delete this experiment and its result? Its shelves stay.">Delete<//>`;
  return html`
    <section class="card" aria-label=${name}>
      <div class="heading">
        <h2>${name} <${Badge} severity=${isRunning ? "accent" : "neutral"}>${status}<//></h2>
        ${!built_in && button}
      </div>
      <p class="hint">
        ${description}${" "}
        ${built_in && html`Set by <code>NEXTITEM_HOLDOUT</code>, for all personal lists. `}
        ${started_at && `Started ${formatDateTime(started_at)}. `}
        ${stopped_at && `Stopped ${formatDateTime(stopped_at)}.`}
      </p>
      ${
        experiment.sample_ratio_mismatch &&
        html`<${Notice} severity="error">
          <strong>Do not trust this result.</strong> The numbers of users do not fit the shares, so
          some users are being lost or miscounted.
        <//>`
      }
      ${experiment.shelf_changes.map(renderShelfChange)} ${variants.map(renderVerdict)}
      ${!built_in && html`<${NextStep} experiment=${experiment} shelves=${shelves} />`}
      <${Table} label="Arms of ${name}" numeric rows=${arms.map(buildRow)}
        columns=${["Version", "Share", "Users", "Purchases", "Revenue", metric.label]} />
    </section>
  `;
}

function NextStep({ experiment, shelves }) {
  const winner = findWinner(experiment);
  const isRunning = experiment.status === "running";
  const renderText = (text) => html`<p class="next-step">${text}</p>`;
  if (!winner)
    return renderText(
      isRunning ? "There is no winner yet. Let it run." : "It ended with no winner.",
    );
  if (winner.external) return renderText(`The other system, “${winner.name}”, wins.`);
  const [targetOptions, winnerOptions] = [experiment.shelf, winner.shelf ?? experiment.shelf]
    .map((shelfName) => shelves.find(({ name }) => name === shelfName))
    .map((shelf) => shelf && normalizeShelf(shelf));
  if (!targetOptions || !winnerOptions) return renderText(`“${winner.name}” wins.`);
  if (isEqual(targetOptions, winnerOptions))
    return renderText(
      `“${winner.name}” wins, and the shelf ${experiment.shelf} has its rules.` +
        (isRunning ? " Stop the experiment to give them to everyone." : ""),
    );
  const confirmation =
    `Replace the rules of the shelf ${experiment.shelf} with those of “${winner.name}”` +
    `${isRunning ? ", and stop the experiment" : ""}?`;
  return html`
    <p class="next-step toolbar">
      “${winner.name}” wins.
      <${ActionButton} class="primary" confirmation=${confirmation}
        action=${() => adoptArm(experiment, winner)}>Adopt the winner<//>
    </p>
  `;
}
