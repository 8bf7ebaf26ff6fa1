// Requests to the server, with the viewer's token if there is one.

const BASE = new URL("../api/", import.meta.url);
const TOKEN_KEY = `blackboard token ${BASE.pathname}`;
const POLL_MS = 1000;

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

export const encode = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null && value !== ""));

export async function get(route, query, signal) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(new URL(`${route}?${encode(query)}`, BASE), { headers, signal });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.detail ?? `the server answered ${response.status}`);
  throw Object.assign(error, { status: response.status, code: body.error });
}

/** Run `work` one at a time. Calls made meanwhile become a single further run. */
export function coalesced(work, onError) {
  let running = false;
  let again = false;
  return async () => {
    again = true;
    if (running) return;
    running = true;
    while (again) {
      again = false;
      await work().catch(onError);
    }
    running = false;
  };
}

/** Call `work` now, and then every second that the page is in view, until the signal. */
export function poll(work, signal) {
  const timer = setInterval(() => document.hidden || work(), POLL_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  work();
}
