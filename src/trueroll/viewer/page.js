"use strict";
// The page holds an index of every rollout, then their tokens in chunks that are unpacked when shown.
// Whatever came from the file reaches the page as a text node or a property, never as markup.

const TASKS_AT_ONCE = 100, CARDS_AT_ONCE = 32, DOTS = 16, BINS = 20;
const SCALES = {
  logprob: { rgb: "240 130 30", ends: ["0", "−6"], field: "logprobs", heat: (x) => Math.sqrt(-x / 6) },
  mask: { rgb: "130 90 240", ends: ["1 id", "256"], field: "widths", heat: (x) => Math.log2(x) / 8 },
  gap: { rgb: "230 50 70", ends: ["0", "1"], field: "gaps", heat: (x) => (x === "outside" ? 1 : x && 0.1 + Math.sqrt(Math.abs(x))) },
};
const ORDERS = {
  task: () => 0,
  low: (group) => group.mean ?? Infinity,
  high: (group) => -(group.mean ?? -Infinity),
  long: (group) => -largest(group.rows.map((row) => index.tokens[row])),
  gap: (group) => -largest(group.rows.map((row) => index.gap[row] ?? 0)),
};
const KINDS = {
  all: () => true,
  mixed: (row, group) => group.mixed,
  flat: (row, group) => group.flat,
  truncated: (row) => index.truncated[row],
  forked: (row) => index.forks[row],
  unscored: (row) => index.reward[row] === null,
};

let index, groups, rewardRange, selected, mode, matches = null;
const chunks = new Map(), tips = new WeakMap(), latest = {};

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const number = (x) => (x === null ? "–" : String(Number(x.toPrecision(4))));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const rewardsOf = (rows) => rows.map((row) => (index.counted[row] ? index.reward[row] : null)).filter((x) => x !== null);
const tint = (rgb, heat) => `rgb(${rgb} / ${0.75 * Math.min(1, heat || 0)})`;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

// Returns a test of whether this is still the newest call of its kind.
function begin(kind) {
  const mine = (latest[kind] = {});
  return () => latest[kind] === mine;
}

async function unpack(id) {
  // A large page is usable while the browser is still reading its end.
  while (document.readyState === "loading" && !$(id)?.nextSibling) await new Promise((go) => setTimeout(go, 20));
  const packed = atob($(id).textContent), bytes = new Uint8Array(packed.length);
  for (let i = 0; i < packed.length; i++) bytes[i] = packed.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function episode(row) {
  const chunk = Math.floor(row / index.chunk);
  if (!chunks.has(chunk)) chunks.set(chunk, unpack(`chunk-${chunk}`));
  const episodes = chunks.get(chunk);
  if (chunks.size > 64) chunks.delete(chunks.keys().next().value);
  return (await episodes)[row % index.chunk];
}

// Fills `parent` a page at a time, with a button for the next page.
async function paged(parent, items, size, draw, start = 0) {
  parent.append(...(await Promise.all(items.slice(start, start + size).map(draw))));
  if (start + size >= items.length) return;
  const more = make("button", "more", `Show more (${items.length - start - size} left)`);
  more.onclick = () => (more.remove(), paged(parent, items, size, draw, start + size));
  parent.append(more);
}

function buildGroups() {
  groups = index.tasks.map(([label, title]) => ({ label, title, rows: [] }));
  index.task.forEach((task, row) => groups[task].rows.push(row));
  for (const group of groups) {
    group.rows.sort((a, b) => index.repeat[a] - index.repeat[b]);
    const rewards = rewardsOf(group.rows);
    group.mean = rewards.length ? sum(rewards) / rewards.length : null;
    group.mixed = new Set(rewards).size > 1;
    group.flat = rewards.length > 1 && !group.mixed;
  }
  groups.sort((a, b) => a.label - b.label);
}

function drawSummary() {
  const total = index.task.length, rewards = rewardsOf([...index.task.keys()]);
  const compared = groups.filter((group) => group.mixed || group.flat);
  const stats = {
    Rollouts: sum(index.counted).toLocaleString("en"),
    Tasks: groups.length.toLocaleString("en"),
    "Mean reward": number(rewards.length ? sum(rewards) / rewards.length : null),
    "No variance": percent(compared.filter((group) => group.flat).length, compared.length),
    Truncated: percent(sum(index.truncated), total),
    "Sampled tokens": index.has.logprob ? sum(index.tokens).toLocaleString("en") : "no ids",
    Forks: String(sum(index.forks)),
  };
  const unscored = sum(index.counted) - rewards.length;
  if (unscored) stats.Unscored = unscored.toLocaleString("en");
  if (index.has.gap) stats["Largest gap"] = number(largest(index.gap.map((x) => x ?? 0)));
  for (const [name, value] of Object.entries(stats))
    $("stats").append(make("div", "", make("dt", "", name), make("dd", "", value)));

  const [low, high] = (rewardRange = [Math.min(0, -largest(rewards.map((x) => -x))), Math.max(1, largest(rewards))]);
  const bins = Array.from({ length: BINS }, () => []);
  for (const x of rewards) bins[Math.min(BINS - 1, Math.floor(((x - low) / (high - low)) * BINS))].push(x);
  const tallest = largest(bins.map((bin) => bin.length));
  for (const bin of bins) {
    const bar = make("i", ""), button = make("button", "", bar);
    $("histogram").append(button);
    if ((button.disabled = !bin.length)) continue;
    const from = -largest(bin.map((x) => -x)), to = largest(bin);
    bar.style.height = `max(2px, ${(100 * bin.length) / tallest}%)`;
    button.title = `${count(bin.length, "rollout")} with reward ${number(from)}${to > from ? ` to ${number(to)}` : ""}`;
    button.onclick = () => (($("low").value = from), ($("high").value = to), drawTasks());
  }
  $("axis").append(...[number(low), "Reward", number(high)].map((text) => make("span", "", text)));
}

function rewardTint(element, reward) {
  const [low, high] = rewardRange;
  if (reward === null) element.classList.add("unscored");
  else element.style.background = `rgb(50 135 230 / ${(reward - low) / (high - low) / (element.textContent ? 3 : 1)})`;
  return element;
}

function drawTasks() {
  const kind = KINDS[$("show").value], order = ORDERS[$("sort").value];
  const low = $("low").valueAsNumber, high = $("high").valueAsNumber;
  const inRange = (x) => (x === null ? isNaN(low) && isNaN(high) : !(x < low || x > high));
  const shown = [];
  for (const group of groups) {
    group.shown = group.rows.filter((row) => kind(row, group) && inRange(index.reward[row]) && (matches?.has(row) ?? true));
    if (group.shown.length) shown.push(Object.assign(group, { key: order(group) }));
  }
  shown.sort((a, b) => a.key - b.key);
  $("count").textContent = `${count(shown.length, "task")}, ${count(sum(shown.map((group) => group.shown.length)), "rollout")}`;
  if (!shown.includes(selected)) selected = shown[0];
  const list = make("div", "");
  $("tasks").replaceChildren(list);
  paged(list, shown, TASKS_AT_ONCE, taskButton);
  return drawGroup();
}

function taskButton(group) {
  const dots = group.shown.slice(0, DOTS).map((row) => rewardTint(make("i", "dot"), index.reward[row]));
  const mean = make("b", "", group.mean === null ? "unscored" : group.mean.toFixed(2));
  const title = make("span", "", group.title || `Task ${group.label}`);
  const button = make("button", "task", title, make("span", "note", ...dots, group.shown.length > DOTS && "…", mean));
  if (group === selected) button.ariaCurrent = "true";
  button.onclick = () => {
    document.querySelector(".task[aria-current]")?.removeAttribute("aria-current");
    button.ariaCurrent = "true";
    selected = group;
    drawGroup();
  };
  return button;
}

async function search() {
  const current = begin("search"), query = $("search").value.toLowerCase(), found = new Set();
  for (let row = 0; query && row < index.task.length; row++) {
    if (row % 2000 === 0) $("count").textContent = `Searching… ${percent(row, index.task.length)}`;
    const { messages } = await episode(row);
    if (!current()) return;
    if (messages.some(([, text]) => text.toLowerCase().includes(query))) found.add(row);
  }
  matches = query ? found : null;
  drawTasks();
}

// One span per token. A character that is split over several tokens appears with the last of them.
function tokens(ids, start, turn) {
  const box = make("div", `tokens ${turn ? "sampled" : "context"}`), scale = SCALES[mode];
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  ids.forEach((id, i) => {
    const bytes = index.vocabulary[id];
    const text = bytes ? decoder.decode(Uint8Array.from(bytes, (c) => c.charCodeAt(0)), { stream: true }) : `${id} `;
    const span = make("span", "", turn ? text.replaceAll("\n", "↵\n") || "·" : text);
    const value = turn?.[scale.field]?.[i];
    if (value !== undefined && value !== null) span.style.background = tint(scale.rgb, scale.heat(value));
    tips.set(span, () => describe(id, text, start + i, turn, i));
    box.append(span);
  });
  return box;
}

function describe(id, text, position, turn, i) {
  const lines = [`${JSON.stringify(text)}  id ${id}`, `position ${position}, ${turn ? "sampled" : "context"}`];
  const [logprob, width, gap] = ["logprobs", "widths", "gaps"].map((field) => turn?.[field]?.[i] ?? null);
  if (logprob !== null) lines.push(`logprob ${number(logprob)}, p = ${number(Math.exp(logprob))}`);
  if (width !== null) lines.push(`mask of ${count(width, "id")}`);
  if (gap !== null) lines.push(gap === "outside" ? "outside the recomputed mask" : `gap ${number(gap)}`);
  const span = turn?.versions.find(([, start, end]) => start <= i && i < end);
  if (span) lines.push(`weights ${span[0]}`);
  return lines.join("\n");
}

function turnParts(turn, promptShown) {
  const start = turn.kept + turn.context.length;
  return [
    turn.fork && make("div", "fork", `Fork: ${turn.fork}`),
    turn.context.length > 0 && !promptShown && tokens(turn.context, turn.kept),
    tokens(turn.ids, start, turn),
  ];
}

const messageBox = ([role, text, byModel]) =>
  make("div", byModel ? "message model" : "message", make("div", "note", role), make("p", "", text));
const asTokens = ({ turns }) => mode !== "messages" && turns.length > 0;
const promptOf = (one) => (asTokens(one) ? one.turns[0].context : one.messages.slice(0, one.inputs));

const fieldBox = (fields) => fields.length > 0 && make("div", "fields", ...fields.map((text) => make("span", "", text)));

async function card(row, sharedPrompt, sharedFields) {
  const one = await episode(row), reward = index.reward[row];
  const shared = JSON.stringify(promptOf(one)) === sharedPrompt;
  const size = one.turns.length ? count(index.tokens[row], "token") : "no token ids";
  const head = make(
    "div", "head",
    make("b", "", `#${index.repeat[row]}`),
    rewardTint(make("span", "badge", reward === null ? "unscored" : `reward ${number(reward)}`), reward),
    ...[index.truncated[row] && "truncated", one.branch, one.unused && "unused", index.forks[row] && "fork"]
      .filter(Boolean).map((text) => make("span", "badge", text)),
    make("span", "note", `${size} · line ${one.line}`),
  );
  const body = asTokens(one)
    ? one.turns.flatMap((turn, place) => turnParts(turn, shared && place === 0))
    : one.messages.slice(shared ? one.inputs : 0).map(messageBox);
  return make("section", "card episode", head, ...body, fieldBox(one.fields.filter((text) => !sharedFields.includes(text))));
}

async function drawGroup() {
  const current = begin("group"), group = selected, scale = SCALES[mode];
  for (const button of $("modes").children) button.ariaPressed = String(button.value === mode);
  $("legend").replaceChildren();
  if (scale) {
    const ramp = make("i", "");
    ramp.style.background = `linear-gradient(90deg, ${tint(scale.rgb, 0)}, ${tint(scale.rgb, 1)})`;
    $("legend").append(scale.ends[0], ramp, scale.ends[1]);
  }
  $("heading").textContent = group ? `Task ${group.label}` : "No rollout matches the filters";
  if (!group) return $("group").replaceChildren();
  const first = await episode(group.shown[0]), prompt = promptOf(first), cards = make("div", "cards");
  const others = await Promise.all(group.shown.slice(0, CARDS_AT_ONCE).map(episode));
  const fields = first.fields.filter((text) => others.every((one) => one.fields.includes(text)));
  await paged(cards, group.shown, CARDS_AT_ONCE, (row) => card(row, JSON.stringify(prompt), fields));
  if (!current()) return;
  const head = make("div", "head", make("b", "", "Prompt"), make("span", "note", first.settings));
  const body = asTokens(first) ? [tokens(prompt, 0)] : prompt.map(messageBox);
  $("group").replaceChildren(make("section", "card prompt", head, ...body, fieldBox(fields)), cards);
  $("group").scrollTop = 0;
}

function showTip({ target, clientX, clientY }) {
  const tip = $("tip");
  if ((tip.hidden = !tips.has(target))) return;
  tip.textContent = tips.get(target)();
  tip.style.left = `${Math.min(clientX + 12, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${clientY + tip.offsetHeight + 24 > innerHeight ? clientY - tip.offsetHeight - 12 : clientY + 18}px`;
}

async function start() {
  index = await unpack("index");
  document.title = $("title").textContent = index.title;
  $("subtitle").textContent = index.subtitle;
  mode = index.has.logprob && index.has.text ? "logprob" : "messages";
  for (const button of $("modes").children) {
    button.disabled = index.has[button.value] === false;
    if (button.disabled) button.title = button.value === "gap" ? "Needs view --model MODEL" : "Not in this file";
    button.onclick = () => ((mode = button.value), drawGroup());
  }
  $("filters").onsubmit = (event) => event.preventDefault();
  $("filters").onchange = ({ target }) => target.id !== "search" && drawTasks();
  $("search").oninput = search;
  document.onpointerover = showTip;
  buildGroups();
  drawSummary();
  await drawTasks();
  document.body.dataset.readyMs = Math.round(performance.now());
}

start().catch((error) => ($("title").textContent = `This page is damaged; run trueroll view again. (${error})`));
