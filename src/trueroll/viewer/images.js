// Images come only from the page's own data or its server, which give no SVG. No URL of a rollout is ever fetched.

// Among tokens, an image's first id is replaced by FIRST_IMAGE less its number, and its other ids by FOLDED.
const FOLDED = -1, FIRST_IMAGE = -2;

function picture(episode, number) {
  const source = imageUrl(episode, number), note = (text) => make("i", "picture note", `[${text}]`);
  if (!source) return note("an image that is not a PNG, JPEG, WebP or GIF file");
  const image = Object.assign(make("img", "picture"), { alt: "An image that the model saw", title: "Click to enlarge or shrink" });
  image.onerror = () => image.replaceWith(note("a damaged image"));
  image.onclick = () => image.classList.toggle("large");
  image.src = source;
  return image;
}

// The run of ids that stands for one image, from `atoms[first]` on, as one element.
function foldedImage(episode, piece, first) {
  let end = first + 1;
  while (piece.atoms[end] === FOLDED) end++;
  const atom = piece.atoms[first], ids = count(end - first, "id");
  const span = make("span", "folded", atom !== FOLDED && picture(episode, FIRST_IMAGE - atom), `⟨image, ${ids}⟩`);
  const tip = () => `an image of ${ids}\npositions ${piece.start + first} to ${piece.start + end - 1}, context`;
  tips.set(span, tip);
  return span;
}
