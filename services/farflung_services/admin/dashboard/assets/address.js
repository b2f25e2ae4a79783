// What the page shows is in its address, so that a link, a reload and the Back button keep it.

export const view = { since: null, until: null, learner: null };

export function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const time = (name) => (given.get(name) && given.get(name) >= 0 && given.get(name) <= 1e11 ? Number(given.get(name)) : null);
  Object.assign(view, { since: time("since"), until: time("until"), learner: given.get("learner") });
}

export function look(since, until) {
  const rounded = (time, round) => time && Math.max(0, round(1000 * time) / 1000);
  const wanted = { learner: view.learner, since: rounded(since, Math.floor), until: rounded(until, Math.ceil) };
  location.hash = new URLSearchParams(Object.entries(wanted).filter(([, value]) => value !== null));
}
