// The page that a server sends. It fetches the index in blocks, the newest first, and is drawn after the first ones.
// From then on it asks which episodes have changed. An episode's tokens are fetched when they are shown.
// written.js defines the same names for a page that holds its data.

const IS_LIVE = true;
const ENTRY = ["number", "task", "reward", "counted", "open", "tokens", "truncated", "forks", "version", "masked", "title"];
const KEY_ITEM = "trueroll-api-key"; // In this tab's session storage. The key travels only in a header.
const POLL_MS = 1000, BLOCKS_AT_ONCE = 4, READING_MS = 1000;

// An episode keeps its row in the index. The task of one that is gone, or not read yet, is null.
const rowsByNumber = new Map(), tasksByLabel = new Map(), loadedEpisodes = new Map(), loadedImages = new Map();
let instance, servedVersion, revision, unreadBlocks = [], blockCount = 0, isPaused = false;

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const explain = (error) => (error instanceof Refusal ? error.message : "The server does not answer. This page keeps trying.");

async function ask(path, query = {}) {
  const key = sessionStorage.getItem(KEY_ITEM);
  // A header's characters stand for bytes.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const response = await fetch(`view/${path}?${new URLSearchParams(query)}`, { headers });
  const body = await response.json();
  if (!response.ok) throw new Refusal(response.status, body.error.message);
  const answering = response.headers.get("Trueroll-Instance");
  if ((instance ??= answering) !== answering) {
    location.reload(); // The server has restarted, and may have another store.
    throw new Refusal(503, "The server has restarted.");
  }
  servedVersion = decodeURIComponent(response.headers.get("Trueroll-Weight-Version"));
  return body;
}

function rowOf(number) {
  if (!rowsByNumber.has(number)) {
    rowsByNumber.set(number, index.task.length);
    for (const column of [...ENTRY, "repeat"]) index[column].push(null);
    index.run.push(0);
    index.edition.push(0);
  }
  return rowsByNumber.get(number);
}

function enter(entries) {
  const columns = ENTRY.map((name) => index[name]);
  for (const entry of entries) {
    const row = rowOf(entry[0]);
    columns.forEach((column, place) => (column[row] = entry[place]));
    const label = index.task[row];
    if (!tasksByLabel.has(label)) tasksByLabel.set(label, tasksByLabel.size);
    index.task[row] = tasksByLabel.get(label);
    index.tasks[index.task[row]] = [label, index.title[row]];
    index.has.mask ||= Boolean(index.masked[row]);
  }
}

function forget(row) {
  index.task[row] = null;
  index.edition[row]++;
  loadedEpisodes.delete(row);
}

// Null if the server has evicted it.
const loadEpisode = (row) =>
  cached(loadedEpisodes, row, 256, async () => {
    const episode = await ask(`episodes/${index.number[row]}`);
    for (const [number, digest] of Object.entries(episode?.images ?? {}))
      episode.images[number] = await cached(loadedImages, digest, 256, () => loadImage(digest));
    return episode;
  });

async function loadImage(digest) {
  const image = await ask(`images/${digest}`);
  return image && `data:${image.type};base64,${image.data}`;
}

const imageUrl = (episode, number) => episode.images[number];

async function findRows({ q, scope }, goesOn) {
  const { blocks, revision } = await ask("opening"), rows = new Set();
  for (const [done, block] of blocks.entries()) {
    if (!goesOn(done, blocks.length)) break;
    for (const number of await ask(`blocks/${block}`, { q, scope })) rows.add(rowOf(number));
  }
  return { rows, revision, query: { q, scope } };
}

// Returns whether any episode has changed.
async function updateSearch() {
  const search = searched;
  if (!search.rows || search.revision === revision) return false;
  const news = await ask("changes", { since: search.revision, ...search.query });
  if (!news) search.key = null; // It is run again.
  for (const number of news?.changed ?? []) search.rows.delete(rowOf(number));
  for (const number of news?.found ?? []) search.rows.add(rowOf(number));
  search.revision = news?.revision;
  return true;
}

async function startReading() {
  const opening = await ask("opening");
  [revision, unreadBlocks, blockCount] = [opening.revision, opening.blocks, opening.blocks.length];
  index.task.forEach((_, row) => forget(row));
  index.runs = [opening.model];
  index.subtitle = opening.subtitle;
}

async function readBlocks(count) {
  const blocks = unreadBlocks.slice(0, count);
  (await Promise.all(blocks.map((block) => ask(`blocks/${block}`)))).forEach(enter);
  unreadBlocks = unreadBlocks.slice(blocks.length);
}

// Returns whether the index has changed.
async function update() {
  const news = await ask("changes", { since: revision }), deadline = performance.now() + READING_MS;
  if (news) {
    news.changed.map(rowOf).forEach(forget);
    enter(news.entries);
    revision = news.revision;
  } else await startReading();
  const hasChanged = !news || news.changed.length > 0 || unreadBlocks.length > 0;
  while (unreadBlocks.length && performance.now() < deadline) await readBlocks(BLOCKS_AT_ONCE);
  return (await updateSearch()) || hasChanged;
}

function showStatus(word) {
  const reading = unreadBlocks.length > 0 && `these figures cover the newest ${percent(blockCount - unreadBlocks.length, blockCount)}`;
  $("status").textContent = [word, `weights ${servedVersion}`, reading].filter(Boolean).join(" · ");
  $("status").className = word === "Live" ? "live" : "";
  if (!reading) document.body.dataset.wholeMs ??= Math.round(performance.now());
}

async function follow() {
  for (let isStale = false; ; ) {
    const started = performance.now();
    if (!isPaused && !document.hidden)
      try {
        isStale = (await update()) || isStale || !$("damage").hidden;
        $("damage").hidden = true;
        // A button that is replaced while it is pressed gets no click.
        if (isStale && !document.querySelector("body:active")) await refresh().then(() => (isStale = false));
        showStatus(isPaused ? "Paused" : "Live");
      } catch (error) {
        if (error.status === 401) return askForKey();
        showDamage(error);
        showStatus("Offline");
      }
    // The page leaves the server and the browser idle for most of the time.
    const isReading = unreadBlocks.length && $("damage").hidden && !isPaused && !document.hidden;
    await sleep(isReading ? 0 : Math.max(POLL_MS, Math.min(3 * (performance.now() - started), 10 * POLL_MS)));
  }
}

function askForKey() {
  $("title").textContent = "This server needs its API key";
  $("refused").hidden = sessionStorage.getItem(KEY_ITEM) === null;
  sessionStorage.removeItem(KEY_ITEM);
  document.body.className = "locked";
  $("key").focus();
  $("login").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY_ITEM, $("key").value.trim());
    location.reload();
  };
}

async function connect() {
  index = { tasks: [], has: { logprob: true, text: true, mask: false, gap: false } };
  for (const column of [...ENTRY, "repeat", "run", "edition"]) index[column] = [];
  $("title").textContent = "Connecting…";
  try {
    await startReading();
    await readBlocks(2); // The newest block may have only just begun.
  } catch (error) {
    if (error.status === 401) return askForKey();
    document.body.className = "refused";
    showDamage(error);
    return error.status >= 400 && error.status < 500 ? ($("title").textContent = "No episodes to show") : setTimeout(connectAgain, POLL_MS);
  }
  $("pause").hidden = false;
  $("pause").onclick = () => {
    isPaused = !isPaused;
    $("pause").textContent = isPaused ? "Resume" : "Pause";
    showStatus(isPaused ? "Paused" : "Live");
  };
  await start(index);
  showStatus("Live");
  follow();
}

function connectAgain() {
  rowsByNumber.clear();
  tasksByLabel.clear();
  [document.body.className, $("damage").hidden] = ["", true];
  connect();
}

connect();
