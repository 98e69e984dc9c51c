// One task: what its episodes share, then each of them as a tree.

const CARDS_AT_ONCE = 32;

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
const hits = (text) => (state.q ? [...text.matchAll(searchPattern())].map((hit) => [hit.index, hit.index + hit[0].length]) : []);

function appendMarked(body, text) {
  let shown = 0;
  for (const [start, end] of hits(text)) {
    body.append(text.slice(shown, start), make("mark", "", text.slice(start, end)));
    shown = end;
  }
  body.append(text.slice(shown));
}

// Each of the `parts` is a text, or the number of an image.
function messageBox([role, text, byModel, parts = [text]], sampled) {
  const body = make("p", "");
  for (const part of parts) typeof part === "string" ? appendMarked(body, part) : body.append(picture(part));
  return make("div", byModel && sampled ? "message model" : "message", make("div", "note", role), body);
}

function turnLabel(turn) {
  const reward = turn.reward !== null && `its own reward ${number(turn.reward)}`;
  return make("div", "note turn", [`turn ${turn.id}`, reward, turn.unused && "unused"].filter(Boolean).join(" · "));
}

// `parting` is {turn, place}: the first token that differs from the other run's episode of this seed.
function drawOutline(episode, outline, parting) {
  return outline.flatMap((part) => {
    if (part.branch) return drawBranch(episode, part.branch, parting);
    const turn = part.sampled ? episode.turns[part.turn] : undefined;
    const labelled = turn && part.offset === 0 && (episode.turns.length > 1 || turn.reward !== null);
    const body = asTokens(episode)
      ? [tokens(part, episode.run, turn, turn && parting?.turn === part.turn ? parting.place : null)]
      : part.atoms.map((message) => messageBox(message, part.sampled));
    return [part.fork && make("div", "fork", `Fork: ${part.fork}`), labelled && turnLabel(turn), ...body];
  });
}

function drawBranch(episode, outline, parting) {
  const turns = [...new Set(pieces(outline).map((piece) => piece.turn))].map((place) => episode.turns[place]);
  const names = `${turns.length > 1 ? "turns" : "turn"} ${turns.map((turn) => turn.id).join(", ")}`;
  const summary = make("summary", "", `Branch with ${names}${turns.every((turn) => turn.unused) ? " · unused" : ""}`);
  return Object.assign(make("details", "branch", summary, ...drawOutline(episode, outline, parting)), { open: true });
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

function card(row, episode, shared, parting) {
  const reward = index.reward[row], outline = outlineOf(episode);
  const size = episode.turns.length ? count(index.tokens[row], "token") : "no token ids";
  const head = make(
    "div", "head",
    make("b", "", `${twoRuns() ? `${"AB"[index.run[row]]} ` : ""}#${index.repeat[row]}`),
    episode.name && make("span", "name", episode.name),
    rewardTint(make("span", "badge", reward === null ? "unscored" : `reward ${number(reward)}`), reward),
    ...badges(index.truncated[row] && "truncated", index.forks[row] && count(index.forks[row], "fork")),
    ...badges(episode.interrupted && "interrupted", !index.counted[row] && "more of an episode above", parting?.note),
    make("span", "note", `${size} · line ${episode.line}`),
  );
  const ownPrompt = !shared.prompt || JSON.stringify(promptOf(episode)?.atoms) !== shared.prompt;
  const settings = String(episode.settings) !== shared.settings && make("div", "note settings", episode.settings.join("; "));
  const body = drawOutline(episode, ownPrompt ? outline : outline.slice(1), parting);
  return make("section", "card episode", head, settings, ...body, fieldBox(episode.fields.filter((text) => !shared.fields.includes(text))));
}

// The rows of two runs as [A's, B's], with equal numbers side by side.
function pairs(rows) {
  const [a, b] = byRun(rows), found = [];
  while (a.length || b.length) {
    const next = Math.min(...[a, b].map((side) => index.repeat[side[0]] ?? Infinity));
    found.push([a, b].map((side) => (index.repeat[side[0]] === next ? side.shift() : null)));
  }
  return found;
}

async function pairOfCards(rows, shared) {
  const both = await Promise.all(rows.map((row) => (row === null ? null : loadEpisode(row))));
  const parting = both.every(Boolean) ? partingOf(...both) : null;
  return rows.map((row, side) => (row === null ? make("div", "absent") : card(row, both[side], shared, parting)));
}

async function taskParts(task) {
  const episodes = await Promise.all(task.shown.slice(0, CARDS_AT_ONCE).map(loadEpisode)), [first] = episodes;
  const allShare = (text) => episodes.every((episode) => text(episode) === text(first)) && text(first);
  const shared = {
    prompt: allShare((episode) => JSON.stringify(promptOf(episode)?.atoms)),
    settings: allShare((episode) => String(episode.settings)),
    fields: first.fields.filter((text) => episodes.every((episode) => episode.fields.includes(text))),
  };
  const trees = episodes.some((episode) => episode.turns.length > 2 || outlineOf(episode).some((part) => part.branch));
  const cards = make("div", `cards${twoRuns() ? " paired" : ""}${trees ? " trees" : ""}`);
  if (twoRuns()) await paged(cards, pairs(task.shown), CARDS_AT_ONCE / 2, (rows) => pairOfCards(rows, shared));
  else await paged(cards, task.shown, CARDS_AT_ONCE, async (row) => card(row, await loadEpisode(row), shared));
  if (!shared.prompt && !shared.settings && !shared.fields.length) return [cards];
  const title = make("b", "", shared.prompt ? "Prompt" : "In all of them");
  const head = make("div", "head", title, shared.settings && make("span", "note settings", first.settings.join("; ")));
  const prompt = shared.prompt ? drawOutline(first, [promptOf(first)]) : [];
  return [make("section", "card prompt", head, ...prompt, fieldBox(shared.fields)), cards];
}

async function drawTask(task) {
  const current = begin("task"), scale = SCALES[state.mode];
  const parts = task ? await taskParts(task).catch((error) => (showDamage(error), [make("p", "error", CUT_SHORT)])) : [];
  // The boxes are scrolled below, which needs the images' sizes.
  await Promise.allSettled(parts.flatMap((part) => [...part.querySelectorAll("img")].map((image) => image.decode())));
  if (!current()) return;
  $("legend").replaceChildren();
  if (scale) {
    const ramp = make("i", "");
    ramp.style.background = `linear-gradient(90deg, ${tint(scale.rgb, 0)}, ${tint(scale.rgb, 1)})`;
    $("legend").append(scale.ends[0], ramp, scale.ends[1]);
  }
  $("heading").textContent = task ? `Task ${task.label}` : "No rollout matches the filters";
  $("group").replaceChildren(...parts);
  $("group").scrollTop = 0;
  $("tip").hidden = true;
  // A long context shows its end, which is what the next tokens answer, unless the search found something.
  for (const box of document.querySelectorAll(".context, .message p")) {
    const hit = box.querySelector(".hit, mark");
    if (hit) box.scrollTop = hit.offsetTop - box.offsetTop - box.clientHeight / 3;
    else if (box.matches(".context")) box.scrollTop = box.scrollHeight;
  }
}
