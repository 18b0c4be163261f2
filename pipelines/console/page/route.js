// The page's state is in the URL's fragment, such as #page=history&camera=north&event=ID, so that any view can be linked.

export const getRoute = () => ({ page: "alerts", ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });

/** Return the fragment of the current route with `changes`. An empty value removes its key. */
export function buildLink(changes) {
  const entries = Object.entries({ ...getRoute(), ...changes }).filter(([key, value]) => value && `${key}=${value}` !== "page=alerts");
  return `#${new URLSearchParams(entries)}`;
}

/** Apply `changes` to the route without a new entry in the browser's history. */
export function replaceRoute(changes) {
  history.replaceState(null, "", buildLink(changes));
  dispatchEvent(new Event("hashchange"));
}
