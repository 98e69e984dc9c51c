// The list of tasks: filters, search and order.

const TASKS_AT_ONCE = 100, DOTS = 16;
const change = ({ means: [a, b] }) => (a === null || b === null ? 0 : b - a);
const ORDERS = {
  task: () => 0,
  newest: (task) => -index.number[task.rows[0]],
  low: (task) => task.means.at(-1) ?? Infinity,
  high: (task) => -(task.means.at(-1) ?? -Infinity),
  long: (task) => -largest(task.rows.map((row) => index.tokens[row])),
  gap: (task) => -largest(task.rows.map((row) => index.gap[row] ?? 0)),
  least: (task) => smallest(task.rows.map((row) => index.least[row] ?? 0)),
  gain: (task) => -change(task),
  loss: change,
};
const KINDS = {
  all: () => true,
  mixed: (row, task) => task.mixed[index.run[row]],
  flat: (row, task) => task.flat[index.run[row]],
  truncated: (row) => index.truncated[row],
  forked: (row) => index.forks[row].length,
  open: (row) => index.open[row],
  unscored: (row) => index.reward[row] === null,
};

let tasks, listed = [], searched = { key: "", rows: null }, searches = 0;

const searchPattern = () => new RegExp(state.q.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");
const searchKey = () => state.q && `${state.scope} ${state.q}`;
const isSearched = (isReply) => isReply || state.scope === "all";

// The rows of two runs as [A's, B's]. Equal seeds are paired first, as `compare` pairs them, and then equal numbers.
function pairs(rows) {
  const [a, b] = byRun(rows), twins = new Map(), taken = new Set();
  for (const column of ["seed", "repeat"]) {
    const waiting = Map.groupBy(b.filter((row) => !taken.has(row) && index[column][row] !== null), (row) => index[column][row]);
    for (const row of a.filter((row) => !twins.has(row))) {
      const twin = waiting.get(index[column][row])?.shift();
      if (twin !== undefined) (twins.set(row, twin), taken.add(twin));
    }
  }
  const found = [...a.map((row) => [row, twins.get(row) ?? null]), ...b.filter((row) => !taken.has(row)).map((row) => [null, row])];
  return found.sort((x, y) => index.repeat[x[0] ?? x[1]] - index.repeat[y[0] ?? y[1]]);
}

// A filter keeps a pair if it keeps either side.
function shownPairs(task) {
  const shown = new Set(task.shown);
  return task.pairs.filter((pair) => pair.some((row) => shown.has(row)));
}

// Numbers a task's rows and puts them in order. In a live page the newest comes first.
function orderRows(task) {
  if (IS_LIVE) {
    task.rows.sort((a, b) => index.number[b] - index.number[a]);
    return task.rows.forEach((row, place) => (index.repeat[row] = task.rows.length - 1 - place));
  }
  const unnumbered = new Set(twoRuns() ? task.rows.filter((row) => index.repeat[row] === null) : []);
  for (const rows of byRun(task.rows)) rows.forEach((row, place) => (index.repeat[row] ??= place));
  task.rows.sort((a, b) => index.repeat[a] - index.repeat[b]);
  if (!twoRuns()) return;
  task.pairs = pairs(task.rows);
  // A row's place in its file says nothing, so twins get one number.
  task.pairs.forEach((pair, place) => pair.forEach((row) => unnumbered.has(row) && (index.repeat[row] = place)));
  task.rows = task.pairs.flat().filter((row) => row !== null);
}

function buildTasks() {
  tasks = index.tasks.map(([label, title]) => ({ label, title, rows: [] }));
  index.task.forEach((task, row) => task !== null && tasks[task].rows.push(row));
  tasks = tasks.filter((task) => task.rows.length);
  for (const task of tasks) {
    orderRows(task);
    const rewards = byRun(task.rows).map(rewardsOf);
    task.means = rewards.map(mean);
    task.mixed = rewards.map((ofRun) => ofRun.some((reward) => reward !== ofRun[0]));
    task.flat = rewards.map((ofRun, run) => ofRun.length > 1 && !task.mixed[run]);
  }
  const { compare } = new Intl.Collator("en", { numeric: true });
  tasks.sort(IS_LIVE ? (a, b) => index.number[a.rows.at(-1)] - index.number[b.rows.at(-1)] : (a, b) => compare(a.label, b.label));
}

// Returns false if a newer search has taken over.
async function search() {
  const current = begin("search"), key = searchKey();
  if (key === searched.key) return true;
  const goesOn = (done, total) => current() && ($("count").textContent = `Searching… ${percent(done, total)}`);
  searches++;
  drawnFilters = null; // The count gives way to the search's progress.
  try {
    const found = key ? await findRows(state, goesOn) : { rows: null };
    if (current()) searched = { key, ...found };
    return current();
  } catch (error) {
    showDamage(error);
    return false;
  } finally {
    searches--;
  }
}

function filterTasks() {
  const kind = KINDS[state.show] ?? ((row) => index.forks[row].includes(state.show.replace("fork:", ""))), order = ORDERS[state.sort];
  const [low, high] = [state.low, state.high].map(parseFloat);
  const inRange = (x) => (x === null ? isNaN(low) && isNaN(high) : !(x < low || x > high));
  const isOfVersion = (row) => !state.version || index.version[row] === state.version;
  listed = [];
  for (const task of tasks) {
    task.shown = task.rows.filter((row) => kind(row, task) && inRange(index.reward[row]) && isOfVersion(row) && (searched.rows?.has(row) ?? true));
    if (twoRuns()) task.shown = shownPairs(task).flat().filter((row) => row !== null);
    if (task.shown.length) listed.push(Object.assign(task, { key: order(task) }));
  }
  listed.sort((a, b) => a.key - b.key);
  const rollouts = sum(listed.map((task) => countedOf(task.shown).length));
  $("count").textContent = `${count(listed.length, "task")}, ${count(rollouts, "rollout")}`;
}

const selectedTask = () => listed.find((task) => task.label === state.task) ?? listed[0];

// Draws at least `length` tasks. A written page's list also goes as far as the selected task.
async function drawList(length = TASKS_AT_ONCE) {
  const list = make("div", ""), pages = IS_LIVE ? 0 : Math.floor(listed.indexOf(selectedTask()) / TASKS_AT_ONCE) + 1;
  await paged(list, listed, TASKS_AT_ONCE, taskButton, 0, Math.max(pages * TASKS_AT_ONCE, length));
  $("tasks").replaceChildren(list);
}

// Keeps the list's length, the task at its upper edge, and the keyboard's focus.
async function refreshList() {
  const box = $("tasks"), buttons = () => [...box.querySelectorAll(".task")], hadFocus = box.contains(document.activeElement);
  const anchor = anchorIn(box, buttons()), { scrollTop } = box;
  await drawList(Math.max(buttons().length, TASKS_AT_ONCE));
  await markSelected(false);
  const anchored = anchor && buttons().find((button) => button.dataset.label === anchor.element.dataset.label);
  box.scrollTop = scrollTop;
  if (anchored) box.scrollTop += offsetIn(anchored, box) - anchor.offset;
  if (hadFocus) box.querySelector("[tabindex='0']")?.focus({ preventScroll: true });
}

// The list is one stop for Tab: its selected task.
async function markSelected(scrolls = true) {
  const place = listed.indexOf(selectedTask()), focused = $("tasks").contains(document.activeElement);
  const length = document.querySelectorAll(".task").length;
  // In a live page new tasks may have pushed the selected one far down, and that much is not drawn at each refresh.
  if (scrolls && place >= length && (!IS_LIVE || place < length + TASKS_AT_ONCE)) await drawList(length + TASKS_AT_ONCE);
  const stop = IS_LIVE && place >= document.querySelectorAll(".task").length ? 0 : place;
  document.querySelectorAll(".task").forEach((button, i) => {
    Object.assign(button, { ariaCurrent: i === place ? "true" : null, tabIndex: i === stop ? 0 : -1 });
    if (i !== place || !scrolls) return;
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
  button.dataset.label = task.label;
  return Object.assign(button, { onclick: () => go({ task: task.label }), tabIndex: -1 });
}
