// The reader's place in a task: where it begins, and how it is kept while the task's episodes grow.

const BOXES = ".context, .message p";
const KEPT = [".context", ".sampled", ".message p", "details", "img"];

const offsetIn = (element, box) => element.getBoundingClientRect().top - box.getBoundingClientRect().top;

function scrollBox(box, target) {
  box.scrollTop += offsetIn(target, box) - box.clientHeight / 3;
}

// A long context shows its end, which is what the next tokens answer. After a fork it shows what has changed.
function scrollBoxes() {
  for (const box of $("group").querySelectorAll(BOXES)) {
    const target = box.querySelector(".hit, mark") ?? box.querySelector(".changed");
    if (target) scrollBox(box, target);
    else if (box.matches(".context")) box.scrollTop = box.scrollHeight;
  }
}

// The window stays where it is, since the reader may be typing in the search box.
function scrollToHit() {
  const hit = $("group").querySelector(".hit, mark");
  $("group").scrollTop = 0;
  if (hit && offsetIn(hit, $("group")) > $("group").clientHeight - 40) scrollBox($("group"), hit);
}

// Each element whose state is kept, with a name that it also has after the task is drawn again.
function namedElements() {
  return [...$("group").querySelectorAll(".card")].flatMap((card) => {
    const inside = KEPT.flatMap((kind) => [...card.querySelectorAll(kind)].map((element, place) => [`${kind} ${place}`, element]));
    return [["", card], ...inside].map(([name, element]) => [`${card.dataset.row} ${name}`, element]);
  });
}

// The first of these elements that is in sight in a box that has been scrolled. New ones may come above it.
function anchorIn(box, elements) {
  const element = box.scrollTop > 0 && elements.find((element) => offsetIn(element, box) + element.offsetHeight > 0);
  return element ? { element, offset: offsetIn(element, box) } : null;
}

// Returns a function that brings the reader back to this place.
function notePlace() {
  const group = $("group"), { scrollTop } = group, anchor = anchorIn(group, [...group.querySelectorAll(".card")]);
  const states = new Map();
  for (const [name, element] of namedElements()) {
    const cursor = element === document.activeElement ? [...element.children].indexOf(element.querySelector(".cursor")) : null;
    states.set(name, { scrollTop: element.scrollTop, open: element.open, isLarge: element.matches(".large"), cursor });
  }
  return () => {
    const kept = namedElements().filter(([name]) => states.has(name)).map(([name, element]) => [element, states.get(name)]);
    for (const [element, { open, isLarge, cursor }] of kept) {
      if (element.matches("details")) element.open = open;
      element.classList.toggle("large", isLarge);
      if (cursor === null) continue;
      element.children[cursor]?.classList.add("cursor");
      element.focus({ preventScroll: true });
    }
    for (const [element, was] of kept) element.scrollTop = was.scrollTop;
    const card = anchor && [...group.querySelectorAll(".card")].find((card) => card.dataset.row === anchor.element.dataset.row);
    group.scrollTop = scrollTop;
    if (card) group.scrollTop += offsetIn(card, group) - anchor.offset;
  };
}
