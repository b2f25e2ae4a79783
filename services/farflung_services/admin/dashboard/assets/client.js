// Calls to the admin API. The token lasts as long as the tab, and travels in a header alone.

const TIMEOUT_MS = 10000;

export function takeTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (!given.has("token")) return;
  sessionStorage.token = given.get("token").trim();
  given.delete("token");
  history.replaceState(null, "", location.pathname + (given.size ? `#${given}` : ""));
}

const failure = (message, status) => Object.assign(new Error(message), { status });

export async function call(method, path, body) {
  // A header cannot hold such a token, and fetch would fail as if the service were down.
  if (!/^[!-~]+$/.test(sessionStorage.token ?? "")) throw failure("the token is cut short or misspelt", 401);
  const response = await fetch(`v1/${path}`, {
    method,
    headers: { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch((error) => {
    const slow = error.name === "TimeoutError";
    throw failure(slow ? "the admin service, or its store, is too slow to answer" : "the admin service does not answer");
  });
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return reply;
  throw failure(reply?.detail ?? `the admin service answered ${response.status}`, response.status);
}

export function read(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  return call("GET", given.length ? `${path}?${new URLSearchParams(given)}` : path);
}
