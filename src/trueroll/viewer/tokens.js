// Tokens: their colours, their details, and moving through them by keyboard.

const SCALES = {
  logprob: { rgb: "240 130 30", ends: ["0", "−6"], field: "logprobs", heat: (x) => Math.sqrt(-x / 6) },
  mask: { rgb: "130 90 240", ends: ["1 id", "256"], field: "widths", heat: (x) => Math.log2(x) / 8 },
  gap: { rgb: "230 50 70", ends: ["0", "1"], field: "gaps", heat: (x) => x && 0.1 + Math.sqrt(Math.abs(x)) },
};
const STEPS = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -10, ArrowDown: 10, Home: -Infinity, End: Infinity };

const tips = new WeakMap();
const tint = (rgb, heat) => `rgb(${rgb} / ${0.75 * Math.min(1, heat || 0)})`;

// One span per token. A character that is split over several tokens appears with the last of them.
// `turn` is given for sampled tokens, and `parting` is the place in its output where the other run differs.
function tokens(episode, piece, turn, parting) {
  const box = make("div", `tokens ${turn ? "sampled" : "context"}`), scale = SCALES[state.mode];
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true }), vocabulary = episode.vocabulary ?? index.vocabularies[episode.run];
  const texts = piece.atoms.map((id) => {
    if (id < 0) return "";
    const bytes = vocabulary[id];
    return bytes ? decoder.decode(Uint8Array.from(bytes, (c) => c.charCodeAt(0)), { stream: true }) : `${id} `;
  });
  const found = hits(texts.join(""), Boolean(turn)), least = turn && leastLikely(episode);
  let end = 0;
  texts.forEach((text, i) => {
    if (piece.atoms[i] === FOLDED && i > 0) return;
    if (piece.atoms[i] < 0) return box.append(foldedImage(episode, piece, i));
    const span = make("span", "", turn ? text.replaceAll("\n", "↵\n") || "·" : text), place = piece.offset + i;
    const value = turn?.[scale.field]?.[place];
    if (value !== undefined && value !== null) span.style.background = tint(scale.rgb, scale.heat(value));
    while (found.length && found[0][1] <= end) found.shift();
    end += text.length;
    if (found.length && found[0][0] < end) span.classList.add("hit");
    if (turn && turn === least.turn && place === least.place) span.classList.add("least");
    if (place === parting) span.classList.add("parting");
    tips.set(span, () => describe(piece.atoms[i], text, piece.start + i, turn, place, place === parting));
    box.append(span);
  });
  const label = `${count(texts.length, turn ? "sampled token" : "context token")}; the arrow keys read them`;
  return Object.assign(box, { tabIndex: 0, role: "group", ariaLabel: label, onfocus: enterTokens, onkeydown: stepTokens });
}

// The sampled token with the lowest logprob, as {turn, place, logprob}. The turn is null if there is none.
function leastLikely(episode) {
  if (!episode.least) {
    episode.least = { turn: null, logprob: Infinity };
    for (const turn of episode.turns)
      turn.logprobs.forEach((logprob, place) => logprob !== null && logprob < episode.least.logprob && (episode.least = { turn, place, logprob }));
  }
  return episode.least;
}

async function showLeastLikely(row) {
  if (state.mode === "messages") await go({ mode: "logprob" });
  const span = document.querySelector(`.episode[data-row="${row}"] .least`);
  if (!span) return;
  for (let box = span.closest("details"); box; box = box.parentElement.closest("details")) box.open = true;
  span.parentElement.focus({ preventScroll: true });
  span.scrollIntoView({ block: "center" });
  moveCursor(span.parentElement, span);
}

function describe(id, text, position, turn, i, parts) {
  const lines = [`${JSON.stringify(text)}  id ${id}`, `position ${position}, ${turn ? "sampled" : "context"}`];
  const [logprob, width, gap] = ["logprobs", "widths", "gaps"].map((field) => turn?.[field]?.[i] ?? null);
  if (logprob !== null) lines.push(`logprob ${number(logprob)}, p = ${number(Math.exp(logprob))}`);
  if (width !== null) lines.push(`mask of ${count(width, "id")}`);
  if (gap !== null) lines.push(gap === OUTSIDE_GAP ? "outside the recomputed mask" : `gap ${number(gap)}`);
  const span = turn?.versions.find(([, start, end]) => start <= i && i < end);
  if (span) lines.push(`weights ${span[0]}`);
  if (parts) lines.push("the first token that differs from the other run");
  return lines.join("\n");
}

function showTip(target) {
  const tip = $("tip");
  target = target.closest(".folded") ?? target;
  if ((tip.hidden = !tips.has(target))) return;
  tip.textContent = tips.get(target)();
  const { left, top, bottom } = target.getBoundingClientRect();
  tip.style.left = `${Math.max(0, Math.min(left, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${bottom + tip.offsetHeight + 12 > innerHeight ? top - tip.offsetHeight - 6 : bottom + 6}px`;
}

function moveCursor(box, span) {
  box.querySelector(".cursor")?.classList.remove("cursor");
  span.classList.add("cursor");
  span.scrollIntoView({ block: "nearest" });
  showTip(span);
}

function enterTokens({ target: box }) {
  const marked = [":hover", ".cursor", ".hit", ".parting"].map((kind) => box.querySelector(kind));
  const byKeyboard = box.matches(":focus-visible");
  moveCursor(box, marked.slice(byKeyboard ? 1 : 0).find(Boolean) ?? box.firstChild);
}

function stepTokens(event) {
  if (!(event.key in STEPS) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const box = event.target, spans = [...box.children];
  const place = spans.indexOf(box.querySelector(".cursor")) + STEPS[event.key];
  moveCursor(box, spans[Math.max(0, Math.min(place, spans.length - 1))]);
}
