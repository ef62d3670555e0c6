// Model versions: their evaluation, which one serves, activation and rollback.

import { html } from "../vendor/preact-htm.js";
import { buildPath, buildResourcePath, sendMutation, useQuery } from "../api.js";
import { Chart } from "../chart.js";
import { ActionButton, Badge, Card, Notice, QueryResult, Tiles } from "../components.js";
import { formatCount, formatDateTime } from "../format.js";
import { buildCurrentHref } from "../router.js";
import { describeVerdict, getServedRanking, PRIMARY_METRIC, ScoreCards } from "./scores.js";

const ACTION_LABELS = { trained: "Trained", activated: "Activated", rolled_back: "Rolled back to" };

export function ModelsView({ params, status: { plain_scores: plainScores } }) {
  const query = useQuery("models", { poll: true });
  function renderModels(registry) {
    const { models, damaged, serving, history } = registry;
    if (!models.length && !Object.keys(damaged).length) return html`<${NoModelCard} />`;
    const version = params.get("version") ?? serving ?? models[0]?.version;
    const model = models.find((candidate) => candidate.version === version);
    return html`
      <div class="stack">
        <${VerdictCard} registry=${registry} model=${model} plainScores=${plainScores} />
        <div class="split">
          <div class="stack">
            <${VersionList} registry=${registry} selected=${version} plainScores=${plainScores} />
            ${history.length > 0 && html`<${ActivationList} history=${history} />`}
          </div>
          <div id="model" class="stack">
            ${
              model
                ? html`<${ModelSummary} model=${model} registry=${registry} />
                    <${ScoreCards} model=${model} plainScores=${plainScores} />
                    <${TrainingCurves} points=${model.curve} />`
                : version &&
                  html`<${Card} title="Model ${version}"
                    hint=${damaged[version] ?? "It is no longer kept."} />`
            }
          </div>
        </div>
      </div>
    `;
  }
  return html`<${QueryResult} query=${query}>${renderModels}<//>`;
}

const NoModelCard = () => html`
  <${Card} title="No model yet">
    <p class="hint">
      Once there are events, run <code>nextitem train</code>, or leave${" "}
      <code>nextitem train --watch</code> running. Until then, lists show what is trending.
    </p>
  <//>
`;

function VerdictCard({ registry, model, plainScores }) {
  const { current, serving, previous, history } = registry;
  const [lastActivation] = history;
  const rollBack = () => sendMutation("POST", buildPath("models/rollback", { from: current }));
  const rollbackButton =
    previous &&
    html`<${ActionButton} key=${current} action=${rollBack}
      confirmation="Serve ${previous} instead, to all users?">Roll back<//>`;
  return html`
    <${Card} id="verdict" title="Verdict" action=${rollbackButton}>
      <${CurrentModelNotice} registry=${registry} />
      ${
        lastActivation?.action === "rolled_back" &&
        html`<${Notice} severity="warning">
          <strong>Rolled back</strong> from ${lastActivation.replaced} to ${lastActivation.version}
          ${" "}on ${formatDateTime(lastActivation.time)}.
        <//>`
      }
      ${
        model &&
        html`<p class="hint">
            On model ${model.version}, which ${model.version === serving ? "is" : "is not"} serving:
          </p>
          <p class="verdict">${describeVerdict(model, plainScores)}</p>`
      }
      <p class="hint">
        That is a test on past events. <a href="#traffic">Traffic</a> shows what real users do.
      </p>
    <//>
  `;
}

function CurrentModelNotice({ registry: { current, serving, previous, damaged } }) {
  if (!Object.hasOwn(damaged, current))
    return (
      current !== serving &&
      html`<${Notice} severity="warning">
        Model ${current} is current, but this replica has not loaded it yet.
      <//>`
    );
  const consequence = !serving
    ? "No model serves."
    : serving === current
      ? "It still serves, from memory."
      : `Model ${serving} serves instead.`;
  return html`
    <${Notice} severity="error">
      <strong>The current model is damaged.</strong> ${consequence}${" "}
      ${previous ? "Roll back, or train again." : "Train again."}${" "}
      <span class="secondary">${damaged[current]}</span>
    <//>
  `;
}

function VersionList({ registry: { models, damaged, history, serving }, selected, plainScores }) {
  const versions = [...new Set([...models.map((model) => model.version), ...Object.keys(damaged)])];
  function renderVersion(version) {
    const model = models.find((candidate) => candidate.version === version);
    const score = model?.report?.scores[getServedRanking(plainScores)]?.[PRIMARY_METRIC];
    const activation = history.find((entry) => [entry.version, entry.replaced].includes(version));
    const isRolledBack = activation?.action === "rolled_back" && activation.replaced === version;
    return html`
      <li key=${version}>
        <a class="menu-item" href=${buildCurrentHref({ version })}
          aria-current=${version === selected ? "true" : null}>
          <span>${version}</span>
          ${score !== undefined && html`<span class="secondary">NDCG@10 ${score.toFixed(3)}</span>`}
          ${version === serving && html`<${Badge} severity="success">serving<//>`}
          ${Object.hasOwn(damaged, version) && html`<${Badge} severity="error">damaged<//>`}
          ${isRolledBack && html`<${Badge} severity="warning">rolled back<//>`}
          ${!activation && model?.decision?.promoted === false && html`<${Badge}>not promoted<//>`}
        </a>
      </li>
    `;
  }
  return html`
    <${Card} title="Versions">
      <ul id="versions">${versions.sort().reverse().map(renderVersion)}</ul>
    <//>
  `;
}

function ActivationList({ history }) {
  const renderActivation = ({ time, action, version }) => html`
    <li class="activation">
      ${ACTION_LABELS[action]} ${version}<time class="secondary">${formatDateTime(time)}</time>
    </li>
  `;
  return html`
    <${Card} title="Activations">
      <ol id="activations" tabindex="0">${history.map(renderActivation)}</ol>
    <//>
  `;
}

function ModelSummary({ model, registry }) {
  const { version, created, data, seconds, include_seen, decision, started_from } = model;
  const isDamaged = Object.hasOwn(registry.damaged, version);
  const continuation = started_from ? `, continuing ${started_from}` : "";
  const origin = `Made ${formatDateTime(created)}${continuation}.`;
  const activateModel = () =>
    sendMutation("POST", `${buildResourcePath("models", version)}/activate`);
  const activateButton =
    version !== registry.current &&
    !isDamaged &&
    html`<${ActionButton} key=${version} action=${activateModel}
      confirmation="Serve this model to all users?">Serve this model<//>`;
  const tiles = {
    Events: formatCount(data.events),
    Users: formatCount(data.users),
    Items: formatCount(data.items),
    Training: `${formatCount(seconds)} s`,
    "Seen items": include_seen ? "included" : "left out",
  };
  return html`
    <${Card} title="Model ${version}" hint="${origin} ${decision?.reason ?? ""}"
      action=${activateButton}>
      ${isDamaged && html`<${Notice} severity="error">${registry.damaged[version]}<//>`}
      <${Tiles} values=${tiles} />
    <//>
  `;
}

function TrainingCurves({ points }) {
  function renderChart(name, field) {
    const measuredPoints = points
      .filter((point) => point[field] !== null)
      .map((point) => [point.step, point[field]]);
    return (
      measuredPoints.length > 1 &&
      html`<${Chart} series=${[{ name, points: measuredPoints }]}
        formatX=${(step) => `step ${formatCount(step)}`}
        formatY=${(value) => value.toPrecision(3)} />`
    );
  }
  return (
    points.length > 1 &&
    html`<${Card} title="Training curve" hint="The loss should fall as training goes on.">
      <div class="columns">
        ${renderChart("Loss", "loss")}${renderChart("NDCG@10 on validation events", "ndcg")}
      </div>
    <//>`
  );
}
