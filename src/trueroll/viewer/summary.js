// The figures at the top: of one run, or of two and their difference.

const BINS = 20, OUTSIDE_GAP = 1e30;

let rewardRange;

function rewardTint(element, reward) {
  const [low, high] = rewardRange;
  if (reward === null) element.classList.add("unscored");
  else element.style.background = `rgb(50 135 230 / ${(reward - low) / (high - low) / (element.textContent ? 3 : 1)})`;
  return element;
}

function statistics(rows, run) {
  const rewards = rewardsOf(rows), counted = countedOf(rows), gap = largest(rows.map((row) => index.gap?.[row] ?? 0));
  const compared = tasks.filter((task) => task.mixed[run] || task.flat[run]);
  const total = (column) => sum(rows.map((row) => index[column][row]));
  return {
    Rollouts: counted.length.toLocaleString("en"),
    Open: rows.filter((row) => index.open?.[row]).length.toLocaleString("en"),
    Tasks: new Set(rows.map((row) => index.task[row])).size.toLocaleString("en"),
    "Mean reward": number(mean(rewards)),
    "No variance": percent(compared.filter((task) => task.flat[run]).length, compared.length),
    Truncated: percent(counted.filter((row) => index.truncated[row]).length, counted.length),
    "Sampled tokens": index.has.logprob ? total("tokens").toLocaleString("en") : "no ids",
    Forks: sum(rows.map((row) => index.forks[row].length)).toLocaleString("en"),
    Unscored: (counted.length - rewards.length).toLocaleString("en"),
    "Largest gap": gap === OUTSIDE_GAP ? "outside a mask" : number(gap),
  };
}

function drawSummary() {
  const rows = allRows(), rewards = rewardsOf(rows), runs = byRun(rows).map(statistics);
  const hidden = {
    Unscored: runs.every((run) => run.Unscored === "0"),
    Open: !IS_LIVE,
    "Largest gap": !index.has.gap,
    "Mean reward": twoRuns(), // The comparison has these two, over the tasks of both runs.
    Truncated: twoRuns(),
  };
  $("stats").replaceChildren();
  for (const name of Object.keys(runs[0]).filter((name) => !hidden[name]))
    $("stats").append(make("div", "", make("dt", "", name), make("dd", "", runs.map((run) => run[name]).join(" → "))));
  rewardRange = [Math.min(0, smallest(rewards)), Math.max(1, largest(rewards))];
  if (index.comparison) drawComparison(index.comparison);
  else drawHistogram(rewards);
  drawCharts(rows);
}

function drawComparison({ headline, table }) {
  const cell = (text, row, column) => make(row && column ? "td" : "th", "", text);
  const lines = table.map((texts, row) => make("tr", "", ...texts.map((text, column) => cell(text, row, column))));
  $("comparison").append(make("caption", "", headline), ...lines);
  $("comparison").hidden = false;
  $("histogram").parentElement.hidden = true;
}

function drawHistogram(rewards) {
  const [low, high] = rewardRange, bins = Array.from({ length: BINS }, () => []);
  for (const x of rewards) bins[Math.min(BINS - 1, Math.floor(((x - low) / (high - low)) * BINS))].push(x);
  const tallest = largest(bins.map((bin) => bin.length));
  $("histogram").replaceChildren();
  for (const bin of bins) {
    const bar = make("i", ""), button = make("button", "", bar);
    $("histogram").append(button);
    if ((button.disabled = !bin.length)) continue;
    const from = smallest(bin), to = largest(bin);
    bar.style.height = `max(2px, ${(100 * bin.length) / tallest}%)`;
    button.title = `${count(bin.length, "rollout")} with reward ${number(from)}${to > from ? ` to ${number(to)}` : ""}`;
    button.onclick = () => go({ low: String(from), high: String(to) });
  }
  $("axis").replaceChildren(...[number(low), "Reward", number(high)].map((text) => make("span", "", text)));
}
