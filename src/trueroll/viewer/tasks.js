// The list of tasks: filters, search and order.

const TASKS_AT_ONCE = 100, DOTS = 16;
const change = ({ means: [a, b] }) => (a === null || b === null ? 0 : b - a);
const ORDERS = {
  task: () => 0,
  low: (task) => task.means.at(-1) ?? Infinity,
  high: (task) => -(task.means.at(-1) ?? -Infinity),
  long: (task) => -largest(task.rows.map((row) => index.tokens[row])),
  gap: (task) => -largest(task.rows.map((row) => index.gap[row] ?? 0)),
  gain: (task) => -change(task),
  loss: change,
};
const KINDS = {
  all: () => true,
  mixed: (row, task) => task.mixed[index.run[row]],
  flat: (row, task) => task.flat[index.run[row]],
  truncated: (row) => index.truncated[row],
  forked: (row) => index.forks[row],
  unscored: (row) => index.reward[row] === null,
};

let tasks, listed = [], searched = { q: "", rows: null };

const searchPattern = () => new RegExp(state.q.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");

function buildTasks() {
  tasks = index.tasks.map(([label, title]) => ({ label, title, rows: [] }));
  index.task.forEach((task, row) => tasks[task].rows.push(row));
  for (const task of tasks) {
    for (const rows of byRun(task.rows)) rows.forEach((row, place) => (index.repeat[row] ??= place));
    task.rows.sort((a, b) => index.repeat[a] - index.repeat[b]);
    const rewards = byRun(task.rows).map(rewardsOf);
    task.means = rewards.map(mean);
    task.mixed = rewards.map((ofRun) => new Set(ofRun).size > 1);
    task.flat = rewards.map((ofRun, run) => ofRun.length > 1 && !task.mixed[run]);
  }
  const { compare } = new Intl.Collator("en", { numeric: true });
  tasks.sort((a, b) => compare(a.label, b.label));
}

// Returns false if a newer search has taken over.
async function search() {
  const current = begin("search"), { q } = state, pattern = searchPattern(), rows = new Set();
  if (q === searched.q) return true;
  for (let row = 0; q && row < index.task.length; row++) {
    if (row % 2000 === 0) $("count").textContent = `Searching… ${percent(row, index.task.length)}`;
    const episode = await loadEpisode(row).catch((error) => ({ messages: showDamage(error) }));
    if (!current()) return false;
    const texts = [episode.name ?? "", ...pieces(episode.messages).flatMap((piece) => piece.atoms.map(([, text]) => text))];
    if (texts.some((text) => text.search(pattern) >= 0)) rows.add(row);
  }
  searched = { q, rows: q ? rows : null };
  return true;
}

function filterTasks() {
  const kind = KINDS[state.show], order = ORDERS[state.sort];
  const [low, high] = [state.low, state.high].map(parseFloat);
  const inRange = (x) => (x === null ? isNaN(low) && isNaN(high) : !(x < low || x > high));
  listed = [];
  for (const task of tasks) {
    task.shown = task.rows.filter((row) => kind(row, task) && inRange(index.reward[row]) && (searched.rows?.has(row) ?? true));
    if (task.shown.length) listed.push(Object.assign(task, { key: order(task) }));
  }
  listed.sort((a, b) => a.key - b.key);
  const rollouts = sum(listed.map((task) => countedOf(task.shown).length));
  $("count").textContent = `${count(listed.length, "task")}, ${count(rollouts, "rollout")}`;
}

const selectedTask = () => listed.find((task) => task.label === state.task) ?? listed[0];

// Draws the list as far as the selected task.
async function drawList() {
  const list = make("div", ""), pages = Math.floor(listed.indexOf(selectedTask()) / TASKS_AT_ONCE) + 1;
  $("tasks").replaceChildren(list);
  await paged(list, listed, TASKS_AT_ONCE, taskButton, 0, Math.max(pages, 1) * TASKS_AT_ONCE);
}

// The list is one stop for Tab: its selected task.
async function markSelected() {
  const place = listed.indexOf(selectedTask()), focused = $("tasks").contains(document.activeElement);
  if (place >= document.querySelectorAll(".task").length) await drawList();
  document.querySelectorAll(".task").forEach((button, i) => {
    Object.assign(button, { ariaCurrent: i === place ? "true" : null, tabIndex: i === place ? 0 : -1 });
    if (i !== place) return;
    const above = button.getBoundingClientRect().top - $("tasks").getBoundingClientRect().top;
    $("tasks").scrollTop += Math.min(above, 0) || Math.max(above + button.offsetHeight - $("tasks").clientHeight, 0);
    if (focused) button.focus();
  });
}

function stepTask(by) {
  const next = listed[Math.max(0, Math.min(listed.indexOf(selectedTask()) + by, listed.length - 1))];
  if (next) go({ task: next.label }, "replace");
}

function taskButton(task) {
  const lines = byRun(task.shown).map((rows, run) => {
    const dots = rows.slice(0, DOTS).map((row) => rewardTint(make("i", "dot"), index.reward[row]));
    const absent = !task.rows.some((row) => index.run[row] === run);
    const figure = make("b", "", absent ? "absent" : (task.means[run]?.toFixed(2) ?? "unscored"));
    return make("span", "note", twoRuns() && `${"AB"[run]} `, ...dots, rows.length > DOTS && "…", figure);
  });
  const button = make("button", "task", make("span", "", make("span", "label", task.label), task.title), ...lines);
  return Object.assign(button, { onclick: () => go({ task: task.label }), tabIndex: -1 });
}
