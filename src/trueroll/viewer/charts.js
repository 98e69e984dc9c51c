// A run over time: reward and length by weight version, and forks by cause.

const MOST_DOTS = 60, CAUSES_SHOWN = 4;
const noValues = () => ({ sum: 0, count: 0 });
const average = ({ sum, count }) => (count ? sum / count : null);

// In the order in which they first sampled. An episode counts under the version of its first token.
function versionsOf(rows) {
  const versions = new Map();
  for (const row of rows) {
    const name = index.version[row], age = index.number?.[row] ?? row;
    if (name === null || !index.counted[row]) continue;
    if (!versions.has(name)) versions.set(name, { name, age, reward: noValues(), tokens: noValues() });
    const version = versions.get(name);
    version.age = Math.min(version.age, age);
    for (const column of ["reward", "tokens"]) {
      version[column].sum += index[column][row] ?? 0;
      version[column].count += index[column][row] !== null;
    }
  }
  return [...versions.values()].sort((a, b) => a.age - b.age);
}

// Gives a select these further options, as [value, text] pairs.
function offer(select, options) {
  const signature = JSON.stringify(options), chosen = select.value;
  if (select.dataset.offered === signature) return;
  select.dataset.offered = signature;
  select.querySelectorAll(".offered").forEach((option) => option.remove());
  for (const [value, text] of options) select.append(Object.assign(make("option", "offered", text), { value }));
  select.value = chosen;
}

function drawLine(column, versions) {
  const figure = $(`${column}-chart`), part = (selector) => figure.querySelector(selector);
  const points = versions.map((version, place) => ({ ...version[column], name: version.name, place })).filter((point) => point.count);
  const values = points.map(average), [low, high] = [smallest(values), largest(values)];
  const x = (point) => (versions.length > 1 ? (100 * point.place) / (versions.length - 1) : 50);
  const y = (point) => (high > low ? (100 * (high - average(point))) / (high - low) : 50);
  const dots = (some) => some.map((point) => `M${x(point)} ${y(point)}h0`).join("");
  const tell = (point) => {
    part(".value").textContent = point ? number(average(point)) : "none yet";
    part(".where").textContent = point ? `weights ${point.name}, ${count(point.count, "rollout")}` : "";
    part(".chosen").setAttribute("d", dots(point ? [point] : []));
  };
  const nearest = ({ clientX }) => {
    const { left, width } = part("svg").getBoundingClientRect(), distance = (point) => Math.abs(x(point) - (100 * (clientX - left)) / width);
    return points.reduce((best, point) => (distance(point) < distance(best) ? point : best), points[0]);
  };
  part("polyline").setAttribute("points", points.map((point) => `${x(point)},${y(point)}`).join(" "));
  part(".dots").setAttribute("d", dots(points.length <= MOST_DOTS ? points : []));
  const labels = (texts) => [...new Set(texts)].map((text) => make("span", "", text));
  part(".y").replaceChildren(...labels(points.length ? [high, low].map(number) : []));
  part(".x").replaceChildren(...labels(versions.length ? [versions[0].name, versions.at(-1).name] : []));
  part("svg").onpointermove = (event) => tell(nearest(event));
  part("svg").onpointerleave = () => tell(points.at(-1));
  part("svg").onclick = (event) => points.length && go({ version: nearest(event).name, task: "" });
  tell(points.at(-1));
}

function drawCauses(causes) {
  const bars = causes.slice(0, CAUSES_SHOWN).map(([cause, forks]) => {
    const bar = make("i", ""), button = make("button", "", make("span", "", causeText(cause)), make("span", "", bar), make("b", "", forks.toLocaleString("en")));
    bar.style.width = `${(100 * forks) / causes[0][1]}%`;
    return Object.assign(button, { onclick: () => go({ show: `fork:${cause}`, task: "" }) });
  });
  const others = causes.slice(CAUSES_SHOWN).map(([cause, forks]) => `${causeText(cause)} ${forks.toLocaleString("en")}`);
  $("causes").replaceChildren(...bars, make("div", "note", causes.length ? others.join(" · ") : "none"));
}

function drawCharts(rows) {
  const versions = versionsOf(rows), forks = new Map();
  for (const row of rows) for (const cause of index.forks[row]) forks.set(cause, (forks.get(cause) ?? 0) + 1);
  const causes = [...forks].sort((a, b) => b[1] - a[1]);
  const hasVersions = IS_LIVE || (versions.length > 1 && !twoRuns()), hasCauses = IS_LIVE || (causes.length > 0 && !twoRuns());
  $("reward-chart").hidden = $("tokens-chart").hidden = $("version").hidden = !hasVersions;
  $("causes").parentElement.hidden = !hasCauses;
  $("summary").classList.toggle("charted", hasVersions);
  offer($("version"), versions.map(({ name }) => [name, `Weights ${name}`]));
  offer($("show"), [...forks.keys()].sort().map((cause) => [`fork:${cause}`, `Fork: ${causeText(cause)}`]));
  for (const column of ["reward", "tokens"]) drawLine(column, versions);
  drawCauses(causes);
}
