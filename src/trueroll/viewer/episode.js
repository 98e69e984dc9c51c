// One task: what its episodes share, then each of them as a tree.

const CARDS_AT_ONCE = 32;
const CUTS = { length: "cut at the token limit", abort: "cut by an abort" }; // By finish reason.
const NO_EPISODE = "Each call to a chat route is a turn of an episode, and appears here. Routes that take token ids record nothing.";

let drawnTask = {};

const asTokens = (episode) => state.mode !== "messages" && episode.turns.length > 0;
const outlineOf = (episode) => (asTokens(episode) ? episode.tokens : episode.messages);
const badges = (...texts) => texts.filter(Boolean).map((text) => make("span", "badge", text));
const fieldBox = (fields) => fields.length > 0 && make("div", "fields", ...fields.map((text) => make("span", "", text)));

// The first prompt, unless a fork lies inside it.
function promptOf(episode) {
  const [first, ...rest] = outlineOf(episode);
  const whole = first && !first.branch && !first.sampled && !pieces(rest).some((piece) => piece.turn === 0 && !piece.sampled);
  return whole ? first : null;
}

// Where the search's text occurs, as [start, end] pairs.
function hits(text, isReply) {
  return state.q && isSearched(isReply) ? [...text.matchAll(searchPattern())].map((hit) => [hit.index, hit.index + hit[0].length]) : [];
}

// `changed` is the place of the first character that another branch does not have.
function appendMarked(body, text, isReply, changed) {
  const found = hits(text, isReply);
  let shown = 0;
  if (!found.length && changed !== null) body.append(text.slice(0, (shown = changed)), make("span", "changed"));
  for (const [start, end] of found) {
    body.append(text.slice(shown, start), make("mark", "", text.slice(start, end)));
    shown = end;
  }
  body.append(text.slice(shown));
}

// Each of the `parts` is a text, or the number of an image. `rival` is the text that another branch has here.
function messageBox(episode, [role, text, byModel, parts = [text]], sampled, rival) {
  const body = make("p", ""), isReply = byModel && sampled;
  let changed = null;
  if (rival !== undefined && parts.length === 1) {
    for (changed = 0; changed < text.length && text[changed] === rival[changed]; ) changed++;
    changed = text.slice(0, changed).search(/\S{0,30}$/u); // The start of its word.
  }
  for (const part of parts) typeof part === "string" ? appendMarked(body, part, isReply, changed) : body.append(picture(episode, part));
  return make("div", isReply ? "message model" : "message", make("div", "note", role), body);
}

function turnLabel(turn) {
  const reward = turn.reward !== null && `its own reward ${number(turn.reward)}`;
  return make("div", "note turn", [`turn ${turn.id}`, reward, turn.unused && "unused"].filter(Boolean).join(" · "));
}

function forkLabel({ fork, start }) {
  return make("div", "fork", `Fork: ${fork === "unrecorded" ? `its history leaves the earlier one at position ${start}` : causeText(fork)}`);
}

// `rival` is the piece that another branch has in this one's place.
function drawPiece(episode, piece, parting, rival) {
  const turn = piece.sampled ? episode.turns[piece.turn] : undefined;
  const labelled = turn && piece.offset === 0 && (episode.turns.length > 1 || turn.reward !== null);
  const isEdit = Boolean(rival) && !piece.sampled;
  const body = asTokens(episode)
    ? [tokens(episode, piece, turn, turn && parting?.turn === piece.turn ? parting.place : null)]
    : piece.atoms.map((message, place) => messageBox(episode, message, piece.sampled, isEdit && !place ? rival.atoms[0][1] : undefined));
  if (isEdit && asTokens(episode)) body[0].firstChild.classList.add("changed");
  const isCut = piece.ends_turn && Object.hasOwn(CUTS, turn?.finish);
  return [piece.fork && forkLabel(piece), labelled && turnLabel(turn), ...body, isCut && make("div", "cut", CUTS[turn.finish])];
}

// `parting` is {turn, place}: the first token that differs from the other run's episode of this seed.
function drawOutline(episode, outline, parting, firstRival) {
  return outline.flatMap((part, place) => {
    if (part.branch) return drawBranch(episode, part, parting, part.sub_agent ? undefined : outline.slice(place).find((next) => !next.branch));
    const before = outline[place - 1];
    return drawPiece(episode, part, parting, !before ? firstRival : before.sub_agent ? undefined : before.branch?.[0]);
  });
}

function drawBranch(episode, { branch, sub_agent }, parting, rival) {
  const turns = [...new Set(pieces(branch).map((piece) => piece.turn))].map((place) => episode.turns[place]);
  const names = `${turns.length > 1 ? "turns" : "turn"} ${turns.map((turn) => turn.id).join(", ")}`;
  const title = `${sub_agent ? "Sub-agent" : "Branch"} with ${names}${turns.every((turn) => turn.unused) ? " · unused" : ""}`;
  return Object.assign(make("details", "branch", make("summary", "", title), ...drawOutline(episode, branch, parting, rival)), { open: true });
}

function partingOf(episode, other) {
  if (!episode.turns[0]?.seed || episode.turns[0].seed !== other.turns[0]?.seed) return null;
  const ofTurn = (side, turn, sampled) =>
    pieces(side.tokens).filter((piece) => piece.turn === turn && piece.sampled === sampled).sort((a, b) => a.start - b.start).flatMap((piece) => piece.atoms);
  for (let turn = 0; turn < Math.max(episode.turns.length, other.turns.length); turn++) {
    if (!episode.turns[turn] || !other.turns[turn]) return { note: `only one run has turn ${turn}` };
    if (String(ofTurn(episode, turn, false)) !== String(ofTurn(other, turn, false))) return { note: `the prompts of turn ${turn} differ` };
    const [a, b] = [ofTurn(episode, turn, true), ofTurn(other, turn, true)];
    const place = (a.length > b.length ? a : b).findIndex((_, i) => a[i] !== b[i]);
    if (place >= 0) return { turn, place, note: `parts at ${turn ? `turn ${turn}, ` : ""}token ${place}` };
  }
  return { note: "same tokens" };
}

function leastLikelyButton(row, episode) {
  const { turn, logprob } = leastLikely(episode);
  return turn && Object.assign(make("button", "badge jump", `least likely ${number(logprob)}`), { onclick: () => showLeastLikely(row) });
}

function card(row, episode, shared, parting) {
  if (!episode) return [];
  const reward = index.reward[row], outline = outlineOf(episode), forks = index.forks[row].length;
  const size = episode.turns.length ? count(index.tokens[row], "token") : "no token ids";
  const versions = [...new Set(episode.turns.flatMap((turn) => turn.versions.map(([name]) => name)))];
  const weights = versions.length > 0 && !$("version").hidden && `weights ${[...new Set([versions[0], versions.at(-1)])].join(" to ")}`;
  const head = make(
    "div", "head",
    make("b", "", `${twoRuns() ? `${"AB"[index.run[row]]} ` : ""}#${index.repeat[row]}`),
    episode.name && make("span", "name", episode.name),
    rewardTint(make("span", "badge", reward === null ? "unscored" : `reward ${number(reward)}`), reward),
    ...badges(index.open?.[row] && "open", index.truncated[row] && "truncated", forks && count(forks, "fork")),
    ...badges(episode.interrupted && "interrupted", !index.counted[row] && "more of another episode", parting?.note),
    leastLikelyButton(row, episode),
    make("span", "note", [size, weights, episode.line && `line ${episode.line}`].filter(Boolean).join(" · ")),
  );
  const ownPrompt = !shared.prompt || JSON.stringify(promptOf(episode)?.atoms) !== shared.prompt;
  const settings = String(episode.settings) !== shared.settings && make("div", "note settings", episode.settings.join("; "));
  const body = drawOutline(episode, ownPrompt ? outline : outline.slice(1), parting);
  const section = make("section", "card episode", head, settings, ...body, fieldBox(episode.fields.filter((text) => !shared.fields.includes(text))));
  section.dataset.row = row;
  return section;
}

async function pairOfCards(rows, shared) {
  const both = await Promise.all(rows.map((row) => (row === null ? null : loadEpisode(row))));
  const parting = both.every(Boolean) ? partingOf(...both) : null;
  return rows.map((row, side) => (row === null ? make("div", "absent") : card(row, both[side], shared, parting)));
}

async function taskParts(task, cardCount) {
  const episodes = (await Promise.all(task.shown.slice(0, CARDS_AT_ONCE).map(loadEpisode))).filter(Boolean), [first] = episodes;
  if (!first) return [];
  const allShare = (text) => episodes.every((episode) => text(episode) === text(first)) && text(first);
  const shared = {
    prompt: allShare((episode) => JSON.stringify(promptOf(episode)?.atoms)),
    settings: allShare((episode) => String(episode.settings)),
    fields: first.fields.filter((text) => episodes.every((episode) => episode.fields.includes(text))),
  };
  const trees = episodes.some((episode) => episode.turns.length > 2 || outlineOf(episode).some((part) => part.branch));
  const cards = make("div", `cards${twoRuns() ? " paired" : ""}${trees ? " trees" : ""}`);
  if (twoRuns()) await paged(cards, shownPairs(task), CARDS_AT_ONCE / 2, (rows) => pairOfCards(rows, shared));
  else await paged(cards, task.shown, CARDS_AT_ONCE, async (row) => card(row, await loadEpisode(row), shared), 0, cardCount);
  if (!shared.prompt && !shared.settings && !shared.fields.length) return [cards];
  const title = make("b", "", shared.prompt ? "Prompt" : "In all of them");
  const head = make("div", "head", title, shared.settings && make("span", "note settings", first.settings.join("; ")));
  const prompt = shared.prompt ? drawOutline(first, [promptOf(first)]) : [];
  return [make("section", "card prompt", head, ...prompt, fieldBox(shared.fields)), cards];
}

// On a refresh, the task is drawn only if its episodes have changed, and the reader keeps their place.
async function drawTask(task, isRefresh = false) {
  const view = JSON.stringify({ ...state, task: task?.label }), keepsPlace = isRefresh && view === drawnTask.view;
  const cardCount = Math.max(CARDS_AT_ONCE, keepsPlace ? document.querySelectorAll(".episode").length : 0);
  const content = String([task?.shown.length, task?.shown.slice(0, cardCount).map((row) => `${row}/${index.edition?.[row]}`)]);
  if (keepsPlace && content === drawnTask.content) return;
  const current = begin("task"), scale = SCALES[state.mode];
  let failure;
  const parts = task ? await taskParts(task, cardCount).catch((error) => (showDamage((failure = error)), [make("p", "error", explain(error))])) : [];
  // The boxes are scrolled below, which needs the images' sizes.
  await Promise.allSettled(parts.flatMap((part) => [...part.querySelectorAll("img")].map((image) => image.decode())));
  if (!current()) return;
  drawnTask = { view, content: failure ? null : content };
  $("legend").replaceChildren();
  if (scale) {
    const ramp = make("i", "");
    ramp.style.background = `linear-gradient(90deg, ${tint(scale.rgb, 0)}, ${tint(scale.rgb, 1)})`;
    $("legend").append(scale.ends[0], ramp, scale.ends[1]);
  }
  const returnToPlace = keepsPlace ? notePlace() : scrollToHit;
  $("heading").textContent = task ? `Task ${task.label}` : tasks.length ? "No rollout matches the filters" : "No episode yet";
  $("group").replaceChildren(...(tasks.length ? parts : [make("p", "note", NO_EPISODE)]));
  $("tip").hidden = true;
  scrollBoxes();
  returnToPlace();
}
