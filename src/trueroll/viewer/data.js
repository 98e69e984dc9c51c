// The page holds an index of every episode, then their tokens in chunks that are unpacked when shown.
// Whatever came from the file reaches the page as a text node or a property, never as markup.

const CUT_SHORT = "This page is cut short or damaged, so some rollouts are missing. Run trueroll view again.";

let index;
const chunks = new Map(), latest = {};

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const mean = (values) => (values.length ? sum(values) / values.length : null);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (values) => -largest(values.map((x) => -x));
const number = (x) => (x === null ? "–" : String(Number(x.toPrecision(4))));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const countedOf = (rows) => rows.filter((row) => index.counted[row]);
const rewardsOf = (rows) => countedOf(rows).map((row) => index.reward[row]).filter((x) => x !== null);
const twoRuns = () => index.runs.length > 1;
const byRun = (rows) => index.runs.map((_, run) => rows.filter((row) => index.run[row] === run));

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

async function unpack(id) {
  // A large page is usable while the browser is still reading its end.
  while (document.readyState === "loading" && !$(id)?.nextSibling) await new Promise((go) => setTimeout(go, 20));
  const packed = atob($(id).textContent), bytes = new Uint8Array(packed.length);
  for (let i = 0; i < packed.length; i++) bytes[i] = packed.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function loadEpisode(row) {
  const chunk = Math.floor(row / index.chunk);
  if (!chunks.has(chunk)) chunks.set(chunk, unpack(`chunk-${chunk}`));
  const episodes = chunks.get(chunk);
  if (chunks.size > 64) chunks.delete(chunks.keys().next().value);
  return (await episodes)[row % index.chunk];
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
      Object.assign(next, { tabIndex: next.tabIndex }).focus();
    };
    parent.append(more);
  }
  return drawn;
}

function showDamage(error) {
  Object.assign($("damage"), { hidden: false, textContent: CUT_SHORT, title: error ?? "" });
  return [];
}
