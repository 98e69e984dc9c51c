// The index has a few numbers for each episode, in columns. It and the episodes come from written.js or live.js.
// Whatever came from a rollout reaches the page as a text node or a property, never as markup.

let index;
const latest = {};

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => -largest(values.map((x) => -x));
const number = (x) => (x === null ? "–" : String(Number(x.toPrecision(4))));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const countedOf = (rows) => rows.filter((row) => index.counted[row]);
const rewardsOf = (rows) => countedOf(rows).map((row) => index.reward[row]).filter((x) => x !== null);
const allRows = () => [...index.task.keys()].filter((row) => index.task[row] !== null);
const causeText = (cause) => cause.replaceAll("_", " ");
const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));
const twoRuns = () => index.runs.length > 1;
const byRun = (rows) => (twoRuns() ? [0, 1].map((run) => rows.filter((row) => index.run[row] === run)) : [rows]);

function percent(part, whole) {
  if (!whole) return "–";
  const rounded = Math.round((100 * part) / whole);
  if (rounded === 0 && part > 0) return "<1%";
  return rounded === 100 && part < whole ? ">99%" : `${rounded}%`;
}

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

// Keeps the promises of the latest `size` keys, but none that fails.
function cached(promises, key, size, load) {
  if (!promises.has(key)) {
    promises.set(key, load());
    promises.get(key).catch(() => promises.delete(key));
  }
  const promise = promises.get(key);
  if (promises.size > size) promises.delete(promises.keys().next().value);
  return promise;
}

// The pieces of a tree's outline, branches included.
const pieces = (outline) => outline.flatMap((part) => (part.branch ? pieces(part.branch) : [part]));

// Fills `parent` a page at a time, with a button for the next page. `draw` gives one element or several.
async function paged(parent, items, size, draw, start = 0, end = start + size) {
  const drawn = (await Promise.all(items.slice(start, end).map(draw))).flat();
  parent.append(...drawn);
  if (end < items.length) {
    const more = make("button", "more", `Show more (${items.length - end} left)`);
    more.onclick = async () => {
      const [next] = await paged(parent, items, size, draw, end).catch(showDamage);
      more.remove();
      if (next) Object.assign(next, { tabIndex: next.tabIndex }).focus();
    };
    parent.append(more);
  }
  return drawn;
}

function showDamage(error) {
  Object.assign($("damage"), { hidden: false, textContent: explain(error), title: error ?? "" });
  return [];
}
