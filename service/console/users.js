// Selection of a user, and polling of their stored history.

import { html, useRef } from "./vendor/preact-htm.js";
import { buildPath, useQuery } from "./api.js";
import { Form, Input, Notice, QueryResult } from "./components.js";
import { pluralize } from "./format.js";
import { buildCurrentHref, navigate } from "./router.js";

const SAMPLE_USER_COUNT = 6;

/** Returns the query of the user's newest events, with `id` and a `revision` of changes. */
export function useUser(id) {
  const query = useQuery(id ? buildPath("console/user", { id }) : null, { poll: true });
  const last = useRef({});
  if (last.current.id !== id) last.current = { id, revision: 0 };
  const historyJson = query.data && JSON.stringify(query.data);
  if (historyJson) {
    if (last.current.historyJson && last.current.historyJson !== historyJson)
      last.current.revision++;
    last.current.historyJson = historyJson;
  }
  return { ...query, id: id || undefined, revision: last.current.revision };
}

/** Sets the route's `user` parameter, together with the parameters in `resetParams`. */
export function UserPicker({ user, resetParams = {} }) {
  const samplesQuery = useQuery("console/users", { poll: (userIds) => !userIds.length });
  const buildUserHref = (userId) => buildCurrentHref({ ...resetParams, user: userId });
  const renderSample = (userId) => html`
    <li>
      <a class="chip" href=${buildUserHref(userId)}
        aria-current=${userId === user.id ? "true" : null}><bdi>${userId}</bdi></a>
    </li>
  `;
  const renderSamples = (userIds) =>
    userIds.length
      ? html`<ul class="chips" aria-label="Sample users">
          ${userIds.slice(0, SAMPLE_USER_COUNT).map(renderSample)}
        </ul>`
      : html`<p class="hint">No user has events yet.</p>`;
  const renderStatus = ({ count }) =>
    count
      ? html`<p class="hint" role="status">
          <bdi>${user.id}</bdi> has ${pluralize(count, "event")}.
        </p>`
      : html`<${UnknownUserNotice} userId=${user.id} buildUserHref=${buildUserHref} />`;
  return html`
    <${Form} class="input-group" onSubmit=${({ id }) => navigate({ ...resetParams, user: id })}>
      <${Input} name="id" aria-label="User id" placeholder="User id" value=${user.id}
        maxlength="256" autocapitalize="off" spellcheck=${false} required />
      <button>Look up</button>
    <//>
    ${!user.error && html`<${QueryResult} query=${samplesQuery}>${renderSamples}<//>`}
    <div id="user-status"><${QueryResult} query=${user}>${renderStatus}<//></div>
  `;
}

function UnknownUserNotice({ userId, buildUserHref }) {
  const trimmedId = userId.trim();
  return html`
    <${Notice} severity="warning">
      No events are stored for “<bdi>${userId}</bdi>”.${" "}
      ${
        trimmedId && trimmedId !== userId
          ? html`This id ${userId.trimEnd() === userId ? "starts" : "ends"} with a space.${" "}
            <a href=${buildUserHref(trimmedId)}>Look up “<bdi>${trimmedId}</bdi>”</a>`
          : "An id must match exactly, capitals included."
      }
    <//>
  `;
}
