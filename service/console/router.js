// The URL fragment holds the console's state, as in #explore?user=ada&kind=similar&item=85123A.
// A browser never sends the fragment, so a shared link puts no user id in a server's log.

import { useLayoutEffect, useState } from "./vendor/preact-htm.js";

export function parseRoute(hash = location.hash) {
  const [, view, query] = hash.match(/^#?([^?]*)\??(.*)$/);
  return { view: view || "explore", params: new URLSearchParams(query) };
}

/** Returns the href of `view`. An array value repeats its parameter, and a falsy one omits it. */
export function buildHref(view, values = {}, params = new URLSearchParams()) {
  for (const [name, value] of Object.entries(values)) {
    params.delete(name);
    for (const element of [value].flat()) if (element) params.append(name, element);
  }
  return `#${view}${params.size ? `?${params}` : ""}`;
}

/** Returns the href of the current route with the parameters in `changes` replaced. */
export function buildCurrentHref(changes) {
  const { view, params } = parseRoute();
  return buildHref(view, changes, params);
}

/** Applies `changes` to the current route. With `replace`, no history entry is added. */
export function navigate(changes, { replace = false } = {}) {
  const href = buildCurrentHref(changes);
  if (href === location.hash) return;
  if (replace) history.replaceState(history.state, "", href);
  else history.pushState({ previousView: parseRoute().view }, "", href);
  dispatchEvent(new Event("hashchange"));
}

/** Whether the previous history entry belongs to the current view. */
export const canUndo = () => history.state?.previousView === parseRoute().view;

export function useRoute() {
  const [route, setRoute] = useState(parseRoute);
  useLayoutEffect(() => {
    addEventListener("hashchange", ({ oldURL }) => {
      const isLinkNavigation = oldURL && !history.state;
      if (isLinkNavigation)
        history.replaceState({ previousView: parseRoute(new URL(oldURL).hash).view }, "");
      setRoute(parseRoute());
    });
    if (!history.state) history.replaceState({ previousView: null }, "");
  }, []);
  return route;
}
