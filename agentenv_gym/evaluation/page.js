// Shows the runs that page.py has put into this file. All of their text goes in through `element`.
"use strict";

const { runs, blockSize } = JSON.parse(document.getElementById("index").textContent);
const ROWS_AT_A_TIME = 100;
// Control characters, and those that reorder text, which could make a command look like another.
const INVISIBLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** Make an element. A child that is not a node becomes text, and an empty one is left out. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    if (child instanceof Node) node.append(child);
    else if (child || child === 0) node.append(visible(String(child)));
  }
  return node;
}

function visible(text) {
  return text.replaceAll("\r\n", "\n").replace(INVISIBLE, (character) => {
    const code = character.charCodeAt(0);
    return code < 0x20 ? String.fromCharCode(0x2400 + code) : `\\u{${code.toString(16)}}`;
  });
}

const faint = (...children) => element("span", { className: "faint" }, ...children);
const percent = (rate) => `${(100 * rate).toFixed(1)}%`;
const interval = (estimate) => `${percent(estimate.low)} to ${percent(estimate.high)}`;
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 3 });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const words = (name) => name.replaceAll("_", " ");

/** Fill `parent` with a row for each item, some at a time. Return the button that adds more. */
function showInParts(parent, items, rowOf) {
  let shown = 0;
  const more = element("button", { className: "more", onclick: add });
  function add() {
    parent.append(...items.slice(shown, (shown += ROWS_AT_A_TIME)).map(rowOf));
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${number(items.length - shown)} left)`;
  }
  add();
  return more;
}

function choose(node, within) {
  within.querySelector(".chosen")?.classList.remove("chosen");
  node.classList.add("chosen");
}

function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

// The scores of a whole run

function summary(run) {
  const all = run.overall;
  const figure = (name, value, note) => element("div", {}, faint(name), element("b", {}, value), faint(note));
  const rate = (name, estimate) => estimate && figure(name, percent(estimate.value), interval(estimate));
  const endings = Object.entries(run.endings).map(([name, count]) => `${number(count)} ${words(name)}`);
  return element("section", { className: "card summary" },
    element("h1", {}, run.name, " ", faint(run.model)),
    element("div", { className: "figures" },
      rate("pass@1", all["pass@1"]),
      run.k > 1 && rate(`pass@${run.k}`, all["pass@k"]),
      all.mean_reward !== null && figure("mean reward", number(all.mean_reward), counted(run.tasks.length, "task")),
      figure("episodes", number(all.episodes), `and ${number(all.lost)} lost`),
      all.completion_tokens > 0 && figure("tokens written", number(all.completion_tokens), `${number(all.prompt_tokens)} read`)),
    element("p", { className: "faint" }, `Endings: ${endings.join(", ") || "none yet"}`),
    run.warnings.map((warning) => element("p", { className: "lost" }, warning)));
}

// The table of tasks

const rateOf = (figures) => figures?.["pass@1"]?.value;
const changeOf = (task) => rateOf(task.figures[1]) - rateOf(task.figures[0]);
const ORDERS = new Map([
  ["By name", () => 0],
  ["Lowest first", (task) => rateOf(task.figures[0]) ?? 2],
  ["Highest first", (task) => -(rateOf(task.figures[0]) ?? -1)],
  ...(runs.length > 1 ? [["Largest change", (task) => -Math.abs(changeOf(task) || 0)]] : []),
]);

function taskRow(task, open) {
  const cells = task.figures.map((figures) => {
    const estimate = figures?.["pass@1"];
    if (!estimate) return element("td", {}, faint("no score"));
    return element("td", { title: `pass@1: ${interval(estimate)}` },
      element("meter", { value: estimate.value }), `${figures.passed}/${figures.episodes}`);
  });
  const change = Math.round(100 * changeOf(task));
  if (runs.length > 1) {
    const text = change ? `${change > 0 ? "+" : ""}${change}` : "";
    cells.push(element("td", { className: change > 0 ? "passed" : "failed" }, text));
  }
  const row = element("tr", { onclick: () => open(task, row) }, element("td", {}, element("button", {}, task.id)), cells);
  return row;
}

function taskTable(details) {
  const byRun = runs.map((run) => new Map(run.tasks.map((figures) => [figures.id, figures])));
  const ids = [...new Set(byRun.flatMap((figures) => [...figures.keys()]))].sort();
  const tasks = ids.map((id) => ({ id, figures: byRun.map((figures) => figures.get(id)) }));
  const filter = element("input", { type: "search", placeholder: "Find a task", ariaLabel: "Find a task", oninput: show });
  const order = element("select", { ariaLabel: "Order", onchange: show }, [...ORDERS.keys()].map((name) => element("option", {}, name)));
  const titles = ["Task", ...runs.map((run) => run.name), ...(runs.length > 1 ? ["Change"] : [])];
  const body = element("tbody", {});
  const footer = element("div", {});

  function open(task, row) {
    choose(row, body);
    details.replaceChildren(...runs.map((run, side) => taskColumn(run, side, task)));
  }
  function show() {
    const key = ORDERS.get(order.value);
    const found = tasks.filter((task) => task.id.toLowerCase().includes(filter.value.toLowerCase()));
    body.replaceChildren();
    footer.replaceChildren(showInParts(body, found.sort((a, b) => key(a) - key(b)), (task) => taskRow(task, open)));
  }
  show();
  body.firstChild?.click();
  return element("section", { className: "card tasks" },
    element("div", { className: "controls" }, filter, order),
    element("table", {}, element("thead", {}, element("tr", {}, titles.map((title) => element("th", {}, title)))), body),
    footer);
}

// One task in one run: the tree of its episodes, and the chosen one

function verdict(run, episode) {
  if (episode.reward === null) return element("b", { className: "lost" }, "lost");
  const hasPassed = episode.reward >= run.threshold;
  return element("b", { className: hasPassed ? "passed" : "failed" }, `${hasPassed ? "✓" : "✗"} ${number(episode.reward)}`);
}

function taskColumn(run, side, task) {
  const figures = task.figures[side];
  const episodes = run.byTask.get(task.id) ?? [];
  const ids = new Set(episodes.map((episode) => episode.id));
  const forksOf = groupedBy(episodes, (episode) => (ids.has(episode.parent) ? episode.parent : null));
  const tree = element("div", { className: "tree" });
  const shown = element("div", {});

  function branch(episode) {
    const origin = episode.parent && `forked after ${counted(episode.forked_at, "turn")}, `;
    const button = element("button", { onclick: open }, verdict(run, episode), " ",
      faint(origin, `${words(episode.ending)}, ${counted(episode.turns, "turn")}`));
    async function open() {
      choose(button, tree);
      const details = await detailsOf(side, episode.place);
      if (button.classList.contains("chosen")) shown.replaceChildren(transcript(episode, details));
    }
    return element("li", {}, button, forksOf.has(episode.id) && list(forksOf.get(episode.id)));
  }
  function list(members) {
    const items = element("ul", {});
    return [items, showInParts(items, members, branch)];
  }
  tree.append(...list(forksOf.get(null) ?? []));
  tree.querySelector("li > button")?.click();
  const rates = [[1, figures?.["pass@1"]], [run.k, run.k > 1 && figures?.["pass@k"]]].filter(([, estimate]) => estimate);
  return element("section", { className: "card run" },
    element("h2", {}, task.id, " ", faint(run.name)),
    rates.map(([k, estimate]) => element("p", { className: "faint" }, `pass@${k} ${percent(estimate.value)} (${interval(estimate)})`)),
    episodes.length ? [tree, shown] : faint("This run has no episode of the task."));
}

async function detailsOf(side, place) {
  const packed = document.getElementById(`block-${side}-${Math.floor(place / blockSize)}`).textContent;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(unpacked).json())[place % blockSize];
}

function transcript(episode, details) {
  const section = (title, className, text) => text && [element("h3", {}, title), element("pre", { className }, text)];
  let turns = 0;
  const messages = details.messages.flatMap(({ role, parts }) => {
    const texts = parts.map(([className, text]) => element("pre", { className }, text));
    if (role === "system") return element("details", {}, element("summary", { className: "faint" }, "System prompt"), texts);
    if (role !== "assistant") return element("div", {}, !turns && element("h3", {}, "Instruction"), texts);
    const isFirstOwn = episode.parent && turns === episode.forked_at;
    return [
      isFirstOwn && element("p", { className: "fork" }, "Forked here"),
      element("div", { className: "assistant" }, element("h3", {}, `Turn ${++turns}`), texts),
    ];
  });
  const rewards = Object.entries(details.rewards).map(([name, value]) => `${name} = ${value}`);
  return element("article", { className: "episode" },
    element("p", { className: "faint" },
      `${episode.id}: ${counted(details.commands, "command")}, ${details.seconds.toFixed(1)} s`,
      details.completion_tokens > 0 && `, ${counted(details.completion_tokens, "token")} written`),
    section("Open a shell in this episode's VM", "shell", details.shell),
    messages,
    section("Error", "malformed", details.error),
    section("The grader's output", "grader", details.grader_output),
    section("Rewards", "rewards", rewards.join("\n")),
    section("Undone before grading", "undone", details.undone.join("\n")));
}

for (const run of runs) {
  run.byTask = groupedBy(run.list.map((episode, place) => ({ ...episode, place })), (episode) => episode.task_id);
}
document.title = visible(runs.map((run) => run.name).join(" and "));
const details = element("div", { className: "columns" });
document.body.append(
  element("header", { className: "columns" }, runs.map(summary)),
  element("main", {}, taskTable(details), details));
