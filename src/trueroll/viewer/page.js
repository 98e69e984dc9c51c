// The state lives in the URL. A control changes the URL, and the page is drawn from that.

const FILTERS = { q: "search", show: "show", sort: "sort", low: "low", high: "high" }; // With their controls.

let state, drawnFilters;

function defaults() {
  const mode = index.has.logprob && index.has.text ? "logprob" : "messages";
  return { task: "", mode, q: "", show: "all", sort: "task", low: "", high: "" };
}

// A value that this page does not offer is taken for the default.
function readUrl() {
  const given = new URLSearchParams(location.hash.slice(1)), found = defaults();
  const offered = { mode: $("modes").children, show: $("show").options, sort: $("sort").options };
  for (const [key, value] of given) {
    const allowed = !Object.hasOwn(offered, key) || [...offered[key]].some((option) => option.value === value && !option.disabled);
    if (Object.hasOwn(found, key) && allowed) found[key] = value;
  }
  return found;
}

function go(changes, how = "push") {
  const usual = defaults(), entries = Object.entries({ ...state, ...changes }).filter(([key, value]) => value !== usual[key]);
  const hash = `#${new URLSearchParams(entries)}`;
  if (hash !== (location.hash || "#")) history[`${how}State`](null, "", hash);
  return draw();
}

async function draw() {
  state = readUrl();
  for (const [key, id] of Object.entries(FILTERS)) if ($(id).value !== state[key]) $(id).value = state[key];
  for (const button of $("modes").children) button.ariaPressed = String(button.value === state.mode);
  if (!(await search())) return;
  const filters = JSON.stringify(Object.keys(FILTERS).map((key) => state[key]));
  if (filters !== drawnFilters) {
    drawnFilters = filters;
    filterTasks();
    await drawList();
  }
  await markSelected();
  await drawTask(selectedTask());
}

function listen() {
  let typing = null; // What is typed into option box is one step for Back.
  for (const button of $("modes").children) button.onclick = () => go({ mode: button.value });
  for (const [key, id] of Object.entries(FILTERS))
    $(id)[$(id).matches("select") ? "onchange" : "oninput"] = ({ target }) => {
      go({ [key]: target.value }, typing === target ? "replace" : "push");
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
  document.onpointerover = ({ target }) => showTip(target);
  onpopstate = () => ((typing = null), draw());
  onpageshow = ({ persisted }) => persisted && draw();
}

async function start() {
  index = await unpack("index");
  document.title = $("title").textContent = twoRuns() ? `A: ${index.runs[0]} · B: ${index.runs[1]}` : index.runs[0];
  $("subtitle").textContent = index.subtitle;
  for (const button of $("modes").children) {
    button.disabled = index.has[button.value] === false;
    if (button.disabled) button.title = button.value === "gap" ? "Needs view --model MODEL" : "Not in this file";
  }
  for (const option of [...$("sort").options]) if (!twoRuns() && ["gain", "loss"].includes(option.value)) option.remove();
  buildTasks();
  drawSummary();
  listen();
  await draw();
  document.body.dataset.readyMs = Math.round(performance.now());
}

addEventListener("DOMContentLoaded", () => $("end") || showDamage());
start().catch(showDamage);
