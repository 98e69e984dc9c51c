// The state lives in the URL. A control changes the URL, and the page is drawn from that.

const FILTERS = { q: "search", scope: "scope", version: "version", show: "show", sort: "sort", low: "low", high: "high" }; // With their controls.

let state, drawnFilters;

function defaults() {
  const mode = index.has.logprob && index.has.text ? "logprob" : "messages";
  return { task: "", mode, q: "", scope: "all", version: "", show: "all", sort: IS_LIVE ? "newest" : "task", low: "", high: "" };
}

// A value that this page does not offer is taken for the default.
function readUrl() {
  const given = new URLSearchParams(location.hash.slice(1)), found = defaults();
  const offered = { mode: $("modes").children };
  for (const [key, id] of Object.entries(FILTERS)) if ($(id).options) offered[key] = $(id).options;
  for (const [key, value] of given) {
    const allowed = !Object.hasOwn(offered, key) || [...offered[key]].some((option) => option.value === value && !option.disabled);
    if (Object.hasOwn(found, key) && allowed) found[key] = value;
  }
  return found;
}

function writeUrl(changes, how) {
  const usual = defaults(), entries = Object.entries({ ...state, ...changes }).filter(([key, value]) => value !== usual[key]);
  const hash = `#${new URLSearchParams(entries)}`;
  if (hash !== (location.hash || "#")) history[`${how}State`](null, "", hash);
}

function go(changes, how = "push") {
  writeUrl(changes, how);
  return draw();
}

function showState() {
  state = readUrl();
  for (const [key, id] of Object.entries(FILTERS)) if ($(id).value !== state[key]) $(id).value = state[key];
  for (const button of $("modes").children) button.ariaPressed = String(button.value === state.mode);
}

async function draw() {
  showState();
  if (!(await search())) return;
  const filters = JSON.stringify(Object.keys(FILTERS).map((key) => state[key]));
  if (filters !== drawnFilters) {
    drawnFilters = filters;
    filterTasks();
    await drawList();
    $("tasks").scrollTop = 0;
  }
  await markSelected();
  await drawTask(selectedTask());
}

function drawIndex() {
  for (const button of $("modes").children) {
    button.disabled = index.has[button.value] === false;
    button.title = !button.disabled ? "" : button.value === "gap" ? "Needs trueroll view FILE --model MODEL" : "Not in these rollouts";
  }
  buildTasks();
  drawSummary();
}

// After the index has changed. The task that is being read stays, or follows its episode into a group.
async function refresh() {
  const shown = selectedTask(), asked = new URLSearchParams(location.hash.slice(1)).get("task");
  drawIndex();
  if (searches) return; // The page is drawn when the search ends.
  if (shown && (!asked || asked === shown.label)) {
    const label = tasks.some((task) => task.label === shown.label) ? shown.label : index.tasks[index.task[shown.rows[0]]]?.[0];
    const url = new URLSearchParams(location.hash.slice(1)); // It may name a version that has not been read yet.
    url.set("task", label ?? "");
    if (label !== asked) history.replaceState(null, "", `#${url}`);
  }
  showState();
  if (!(await search())) return;
  filterTasks();
  await refreshList();
  await drawTask(selectedTask(), true);
}

function listen() {
  let typing = null; // What is typed into one box is one step for Back.
  for (const button of $("modes").children) button.onclick = () => go({ mode: button.value });
  for (const [key, id] of Object.entries(FILTERS))
    $(id)[$(id).matches("select") ? "onchange" : "oninput"] = ({ target }) => {
      const startsAtTop = key === "sort" ? { task: "" } : {};
      go({ [key]: target.value, ...startsAtTop }, typing === target ? "replace" : "push");
      typing = target.matches("input") ? target : null;
    };
  $("filters").onsubmit = (event) => event.preventDefault();
  $("tasks").onkeydown = (event) => {
    const step = { ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
    if (step) (event.preventDefault(), stepTask(step));
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape") $("tip").hidden = true;
    if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "/") (event.preventDefault(), $("search").focus());
    if (event.key === "j" || event.key === "k") stepTask(event.key === "j" ? 1 : -1);
  };
  document.addEventListener("focusout", () => ((typing = null), ($("tip").hidden = true)));
  // Scrolling under a pointer that rests is no movement, so it leaves the tip where the keyboard put it.
  document.onpointermove = document.onpointerdown = ({ target }) => showTip(target);
  onpopstate = () => ((typing = null), draw());
  onpageshow = ({ persisted }) => persisted && draw();
}

async function start(loadedIndex) {
  index = loadedIndex;
  document.title = $("title").textContent = twoRuns() ? `A: ${index.runs[0]} · B: ${index.runs[1]}` : index.runs[0];
  $("subtitle").textContent = index.subtitle;
  const applies = { live: IS_LIVE, written: !IS_LIVE, paired: twoRuns() };
  for (const option of document.querySelectorAll("[data-only]")) if (!applies[option.dataset.only]) option.remove();
  drawIndex();
  listen();
  await draw();
  document.body.dataset.readyMs = Math.round(performance.now());
}
