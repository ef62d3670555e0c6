// HTTP requests to the service, and the hook that keeps a response in step with its request.

import { useLayoutEffect, useRef, useState } from "./vendor/preact-htm.js";

const ADMIN_KEY_STORAGE_NAME = "nextitem-key";
const POLL_INTERVAL_MS = 2000;
const MAX_REPLICA_LAG_MS = 1200;

export const adminKey = {
  get: () => sessionStorage.getItem(ADMIN_KEY_STORAGE_NAME),
  set: (value) => sessionStorage.setItem(ADMIN_KEY_STORAGE_NAME, value),
  clear: () => sessionStorage.removeItem(ADMIN_KEY_STORAGE_NAME),
};

/** `status` is 0 if the service did not respond, even if a proxy did. */
class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    this.isTransient = status === 0 || status >= 500;
  }
}

/**
 * Returns {data, etag} of a successful response, or throws an ApiError.
 * `path` is relative, so that a proxy may serve the service under any prefix.
 */
async function sendRequest(method, path, options = {}) {
  const { body, signal, timeoutSeconds = 10, asBlob = false } = options;
  const headers = {
    "content-type": "application/json",
    "x-nextitem-console": "1",
    ...(adminKey.get() && { authorization: `Bearer ${adminKey.get()}` }),
    ...options.headers,
  };
  const timeout = AbortSignal.timeout(1000 * timeoutSeconds);
  let response, data;
  try {
    response = await fetch(path, {
      method,
      headers,
      body: JSON.stringify(body),
      signal: signal ? AbortSignal.any([signal, timeout]) : timeout,
    });
    if (response.status === 204) data = null;
    else data = await (asBlob && response.ok ? response.blob() : response.json());
  } catch {
    if (timeout.aborted)
      throw new ApiError(0, `The service did not respond within ${timeoutSeconds} seconds.`);
    if (!response) throw new ApiError(0, "The service is unreachable.");
  }
  // A proxy that compresses a response marks its ETag as weak, and If-Match needs the strong form.
  const etag = response.headers.get("etag")?.replace(/^W\//, "");
  if (response.ok && data !== undefined) return { data, etag };
  if (typeof data?.detail === "string") throw new ApiError(response.status, data.detail);
  throw new ApiError(0, `The service is unreachable. A proxy returned status ${response.status}.`);
}

export const refetchQueries = () => dispatchEvent(new Event("refetch"));

/** Sends a write. Queries are refetched even after an error, since the write may have run. */
export async function sendMutation(method, path, body, headers) {
  try {
    return await sendRequest(method, path, { body, headers });
  } finally {
    setTimeout(refetchQueries); // after the caller has handled the response
    setTimeout(refetchQueries, MAX_REPLICA_LAG_MS);
  }
}

export const fetchResource = (path) => sendRequest("GET", path);

/** Saves a response as a file. A plain link would not send the admin key. */
export async function downloadFile(path, filename) {
  const { data } = await sendRequest("GET", path, { asBlob: true, timeoutSeconds: 60 });
  const href = URL.createObjectURL(data);
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  URL.revokeObjectURL(href);
}

export const buildPath = (path, params) => `${path}?${new URLSearchParams(params)}`;
export const buildResourcePath = (collection, name) => `${collection}/${encodeURIComponent(name)}`;

/**
 * Fetches `path` with GET, or with POST if there is a `body`. A null `path` fetches nothing.
 *
 * Options: `poll` is true, or a predicate of the data, to fetch again every POLL_INTERVAL_MS. A new
 * `revision` also fetches again. With `allowMissing`, a 404 gives null data and no error.
 *
 * Returns {data, etag, error, isLoading, previousData, setResponse}. `data` always belongs to the
 * current request, and `previousData` to the last one that completed. A transient error is retried,
 * and stays in `error` until a request succeeds. `setResponse` takes the result of a write.
 */
export function useQuery(path, { body, poll, revision, timeoutSeconds, allowMissing } = {}) {
  const queryKey = JSON.stringify([path, body]);
  const [state, setState] = useState({});
  const controller = useRef();
  useLayoutEffect(() => {
    if (path === null) return;
    let timer;
    function cancelFetch() {
      controller.current?.abort();
      clearTimeout(timer);
    }
    function scheduleFetch() {
      timer = setTimeout(() => (document.hidden ? scheduleFetch() : runFetch()), POLL_INTERVAL_MS);
    }
    function handleMissing(error) {
      if (allowMissing && error.status === 404) return { data: null };
      throw error;
    }
    async function runFetch() {
      cancelFetch();
      const { signal } = (controller.current = new AbortController());
      try {
        const options = { body, signal, timeoutSeconds };
        const response = await sendRequest(body ? "POST" : "GET", path, options).catch(
          handleMissing,
        );
        if (signal.aborted) return;
        setState({ queryKey, ...response });
        if (poll === true || poll?.(response.data)) scheduleFetch();
      } catch (error) {
        if (signal.aborted) return;
        const canKeepData = (previous) => previous.queryKey === queryKey && error.isTransient;
        setState((previous) => ({ ...(canKeepData(previous) && previous), queryKey, error }));
        if (error.isTransient) scheduleFetch();
      }
    }
    runFetch();
    addEventListener("refetch", runFetch);
    return () => {
      cancelFetch();
      removeEventListener("refetch", runFetch);
    };
  }, [queryKey, revision]);
  function setResponse(response) {
    controller.current?.abort(); // a read in flight may predate the write
    setState({ queryKey, ...response });
  }
  if (state.queryKey !== queryKey) return { isLoading: path !== null, previousData: state.data };
  return { ...state, isLoading: false, previousData: state.data, setResponse };
}
