// The page that `trueroll view` writes. It holds an index of every episode, then their tokens in chunks that are
// unpacked when shown. live.js defines the same names for a server's page.

const IS_LIVE = false;
const CUT_SHORT = "This page is cut short or damaged, so some rollouts are missing. Run trueroll view again.";

const chunks = new Map();

const explain = () => CUT_SHORT;

async function unpack(id) {
  // A large page is usable while the browser is still reading its end.
  while (document.readyState === "loading" && !$(id)?.nextSibling) await sleep(20);
  const packed = atob($(id).textContent), bytes = new Uint8Array(packed.length);
  for (let i = 0; i < packed.length; i++) bytes[i] = packed.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function loadEpisode(row) {
  const chunk = Math.floor(row / index.chunk);
  const episodes = await cached(chunks, chunk, 64, () => unpack(`chunk-${chunk}`));
  return episodes[row % index.chunk];
}

function imageUrl(episode, number) {
  const source = $(`image-${number}`);
  return source && `data:${source.dataset.type};base64,${source.textContent}`;
}

// What a search finds. It gives up once `goesOn(done, total)` is false.
async function findRows({ scope }, goesOn) {
  const pattern = searchPattern(), rows = new Set(), total = index.task.length;
  for (let row = 0; row < total; row++) {
    if (row % index.chunk === 0 && !goesOn(row, total)) break;
    const episode = await loadEpisode(row).catch((error) => ({ messages: showDamage(error) }));
    const said = pieces(episode.messages).flatMap((piece) => piece.atoms.filter((message) => isSearched(piece.sampled && message[2])));
    const texts = [scope === "all" ? (episode.name ?? "") : "", ...said.map(([, text]) => text)];
    if (texts.some((text) => text.search(pattern) >= 0)) rows.add(row);
  }
  return { rows };
}

addEventListener("DOMContentLoaded", () => $("end") || showDamage());
unpack("index").then(start).catch(showDamage);
