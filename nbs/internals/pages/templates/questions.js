// The page: one question at a time, and an overview of all. No key that is typed into a name gives an answer.
const data = JSON.parse($("data").text), { questions } = data;
const answers = new Answers(data.key), catalog = data.products.map(searchable);
const byCell = new Map(catalog.map((each) => [each.cell, each]));
const NON_PRODUCTS = [
  { name: "Not in the catalog", cell: data.none, key: "0", also: [data.none, "none", "other"].map(plain) },
  { name: "Cannot tell", cell: "?", key: "?", also: ["?", "can't tell", "not sure", "unsure", "unknown"].map(plain) },
].map(searchable);
const MOST_FOUND = 48, MOST_RECENT = 4;
const holdClicks = clickGuard(document.querySelector("main"));

let asked = []; // The questions that the next answer goes to. In the overview there are none.
let left = questions.slice(0, 1); // Those that the overview was opened from.
let offered = []; // The options on the screen.
let marked = -1, probable = -1; // The place of the one that Enter gives, and of one that it would first mark.
let savedTable;

const unanswered = () => questions.filter((each) => !answers.of(each));
const number = (question) => questions.indexOf(question) + 1;
const called = (some) => (some.length > 1 ? `${some.length} photos` : `Photo ${number(some[0])}`);
const table = () => answers.table(data.header, questions);
const say = (text) => ($("last").textContent = text);

// What may be answered

// Returns the option that an answer stands for. A new product has the picture of its first photo.
function optionOf(cell) {
  const first = questions.find((each) => answers.of(each) === cell);
  const made = () => searchable({ name: cell.replace(NEW, ""), cell, picture: first.thumbnail, isNew: true });
  return byCell.get(cell) ?? NON_PRODUCTS.find((each) => each.cell === cell) ?? made();
}

function givenTo(some) {
  return [...new Set(some.map((each) => answers.of(each)))].filter(Boolean).map(optionOf);
}

function usualOptions() {
  const likeliest = asked[0].likeliest.map((index) => catalog[index]);
  const latest = answers.history.flatMap((step) => step.questions).reverse();
  const recent = [...givenTo(asked), ...givenTo([...latest, ...questions]).filter((each) => each.isNew)];
  const isFirst = (each, at) => recent.findIndex(({ cell }) => cell === each.cell) === at;
  const extra = recent.filter(isFirst).filter((each) => ![...likeliest, ...NON_PRODUCTS].includes(each));
  const keyed = (some, first) => some.map((each, at) => ({ ...each, key: `${first + at}` }));
  const all = [...keyed(likeliest, 1), ...keyed(extra.slice(0, MOST_RECENT), likeliest.length + 1), ...NON_PRODUCTS];
  // Where products are called 1, 2 and 3, a digit is a name.
  const haveKeys = !all.some(({ key }) => catalog.some(({ name }) => name === key));
  return all.map((each, at) => ({ ...each, key: haveKeys ? each.key : "", isTile: at < likeliest.length }));
}

// Returns the options for a typed text, with any that it names for sure, or probably.
function searchOptions(text) {
  // A new name that only these photos have is left out, so that its spelling can be corrected.
  const elsewhere = givenTo(questions.filter((each) => !asked.includes(each))).filter((each) => each.isNew);
  const products = [...catalog, ...elsewhere];
  const name = named(catalog, text).length ? text : text.replace(NEW, "");
  const same = [products, NON_PRODUCTS].map((some) => named(some, name)).find((some) => some.length) ?? [];
  const found = resembling(products, name), mayBeNew = data.numbered ? /^-?\d+$/.test(name) : plain(name);
  const fresh = mayBeNew && !same.length ? [{ name, cell: `new: ${name}`, isFresh: true }] : [];
  const tiles = found.slice(0, MOST_FOUND).map((each) => ({ ...each, isTile: true }));
  const meant = same.length === 1 ? same[0] : name === text ? undefined : fresh[0];
  const likely = found.length ? holding(products, name) : fresh;
  const options = [...tiles, ...fresh, ...NON_PRODUCTS.map((each) => ({ ...each, key: "" }))];
  return { options, found, meant, likely: likely.length === 1 ? likely[0] : undefined };
}

// Showing

function titleOf({ name, isNew, isFresh }) {
  return isFresh ? `Add “${name}” as a new product` : isNew ? `${name} (new)` : name;
}

function optionElement(option) {
  const isGiven = asked.every((each) => answers.of(each) === option.cell);
  const label = element("span", {}, option.key && element("kbd", {}, option.key), " ", titleOf(option));
  const properties = { className: "option", value: option.cell, "aria-pressed": isGiven, onclick: () => give(option) };
  option.button = element("button", properties, image(option.picture), label);
  if (!option.isTile) return option.button;
  const title = `Enlarge ${option.name} beside the photo`;
  const enlarge = element("button", { className: "enlarge", title, "aria-label": title, onclick: () => compare(option) });
  return element("div", { className: "tile" }, option.button, enlarge);
}

function mark(place, hint) {
  marked = place;
  offered.forEach(({ button }, at) => button.classList.toggle("marked", at === place));
  offered[place]?.button.scrollIntoView({ block: "nearest" });
  $("hint").textContent = offered[place] ? `Enter answers: ${titleOf(offered[place])}` : hint;
}

function searchHint({ length }) {
  if (!length) return `No product has such a name.${data.numbered ? " A new one needs a whole number." : ""}`;
  return length > MOST_FOUND ? `The best ${MOST_FOUND} of ${length} products. Type more.` : "Choose one with a click or ↓, or type more.";
}

function showOptions() {
  const text = $("search").value.normalize().replace(/\s+/g, " ").trim(), usual = usualOptions();
  const keyed = usual.find(({ key }) => key && key === text);
  const { options, found, meant, likely } = !text || keyed ? { options: usual, meant: keyed } : searchOptions(text);
  const placeOf = (option) => options.findIndex(({ cell }) => cell === option?.cell);
  offered = options;
  probable = placeOf(likely);
  $("products").classList.toggle("found", Boolean(found));
  $("products").replaceChildren(...offered.filter((each) => each.isTile).map(optionElement));
  $("others").replaceChildren(...offered.filter((each) => !each.isTile).map(optionElement));
  $("products").scrollTop = 0;
  const given = givenTo(asked).map(titleOf).join(", ");
  const keys = `, or press ${usual[0].key ? "its number" : "↓"} and then Enter`;
  const how = `Choose the product${matchMedia("(hover: none), (max-width: 40rem)").matches ? "" : keys}.`;
  $("clear").hidden = !given;
  mark(placeOf(meant), found ? searchHint(found) : given ? `Answered: ${given}` : how);
}

function showQuestion() {
  const [first] = asked, isOne = asked.length === 1;
  const notes = [
    first.row[0],
    first.isSmall && "only a small copy is left",
    first.isBoxed && "answer for the framed product",
    !first.known && "may not be in the catalog",
  ];
  $("title").textContent = isOne ? `${called(asked)} of ${questions.length}` : `One answer for ${called(asked)}`;
  $("caption").textContent = isOne ? notes.filter(Boolean).join(" · ") : `Photos ${asked.map(number).join(", ")}`;
  $("photos").replaceChildren(...asked.map((each) => zoomable(each.picture, called([each]))));
  $("previous").disabled = !isOne || number(first) === 1;
  $("next").disabled = !isOne || number(first) === questions.length;
  showOptions();
}

function groupElements(some, keyOf, describe, action) {
  const groups = new Map();
  for (const each of some) groups.set(keyOf(each), [...(groups.get(keyOf(each)) ?? []), each]);
  return [...groups].map(([key, group]) => {
    const [title, picture] = describe(key);
    const all = group.length > 1 && element("button", { onclick: () => show(group) }, action);
    const one = (each) => element("button", { onclick: () => show([each]) }, image(each.thumbnail), called([each]));
    return element("div", { className: "group" },
      element("div", { className: "bar" }, image(picture), element("h3", {}, title), all),
      element("div", { className: "thumbnails" }, ...group.map(one)));
  });
}

// The open questions are grouped by the model's guess, and the others by their answer.
function showOverview() {
  const open = unanswered(), done = questions.filter((each) => answers.of(each));
  const guess = (each) => (each.known ? catalog[each.likeliest[0]] : null);
  const seems = (product) => (product ? [`Perhaps ${product.name}`, product.picture] : ["Perhaps not in the catalog"]);
  const is = (cell) => [titleOf(optionOf(cell)), byCell.get(cell)?.picture];
  const part = (title, groups) => (groups.length ? [element("h2", {}, title), ...groups] : []);
  $("overview").replaceChildren(
    ...part("Not answered yet", groupElements(open, guess, seems, "Name them all")),
    ...part(open.length ? "Answered" : "All are answered. Check them, and save.",
      groupElements(done, (each) => answers.of(each), is, "Change them all")));
}

function showProgress() {
  const count = questions.length - unanswered().length;
  $("count").textContent = `${count} of ${questions.length} answered`;
  $("undo").disabled = !answers.history.length;
  $("unkept").hidden = answers.areKept;
  $("saved").hidden = table() !== savedTable; // The command would name a file that lacks the latest answers.
}

// Shows some questions or, given none, the overview. The focus leaves any button, where Enter would press it.
function show(some, takesFocus = true) {
  if (asked.length) left = asked;
  asked = some;
  $("compare").close();
  $("search").value = "";
  $("question").hidden = !asked.length;
  $("overview").hidden = Boolean(asked.length);
  $("all").firstChild.data = asked.length ? "Overview " : "Back ";
  (asked.length ? showQuestion : showOverview)();
  showProgress();
  if (takesFocus) $(asked.length ? "title" : "overview").focus({ preventScroll: true });
  holdClicks();
}

function compare({ name, picture }) {
  $("compared").textContent = `${called(asked.slice(0, 1))} beside ${name}`;
  $("pair").replaceChildren(zoomable(asked[0].picture, "The photo"), zoomable(picture, name));
  $("compare").showModal();
}

// Acting

function nextOpen() {
  const open = asked.length > 1 ? [] : unanswered();
  return [...open.filter((each) => number(each) > number(asked[0])), ...open].slice(0, 1);
}

function give({ name, cell }) {
  answers.give(asked, cell);
  say(`${called(asked)}: ${name}`);
  show(nextOpen());
}

function undo() {
  if (!answers.history.length) return;
  show(answers.undo());
  say(`${called(asked)}: undone`);
}

function step(by) {
  const next = asked.length === 1 && questions[number(asked[0]) - 1 + by];
  if (next) show([next]);
}

function save() {
  followOtherTabs();
  if (unanswered().length === questions.length) return say("There is no answer to save yet.");
  const download = fileName((savedTable = table())), path = `~/Downloads/${download}`;
  element("a", { download, href: URL.createObjectURL(new Blob([savedTable], { type: "text/csv" })) }).click();
  $("command").textContent = data.model ? `abc-cct update ${data.model} --answers ${path}` : `model.update(answers="${path}")`;
  showProgress();
}

function followOtherTabs() {
  const before = table(), wasOpen = asked.length === 1 && !answers.of(asked[0]);
  answers.load();
  if (table() === before) return;
  say("Answers from another tab were taken in.");
  show(wasOpen && answers.of(asked[0]) ? nextOpen() : asked, false);
}

function zoomBy(factor) {
  for (const frame of $("photos").children) frame.zoomTo(frame.scale * factor);
  $("photos").firstChild.focus({ preventScroll: true });
}

function startSearch() {
  if (!asked.length) show(left);
  $("search").focus({ preventScroll: true });
}

function back() {
  const isBusy = asked.length && ($("search").value || marked >= 0 || $("photos").firstChild.scale > 1);
  show(isBusy ? asked : asked.length ? [] : left);
}

function moveMark(by) {
  mark((marked < 0 ? Math.min(by, 0) + offered.length : marked + by + offered.length) % offered.length);
  $("search").focus({ preventScroll: true });
}

// Enter gives what is marked. After a part of a name, or a new one, it only marks, for a second Enter to give.
function enter() {
  if (marked >= 0) give(offered[marked]);
  else if (probable >= 0) mark(probable);
}

// Returns what a key does, if the page and not the browser handles it.
function actionOf({ key, target, repeat, shiftKey, altKey, ctrlKey, metaKey }) {
  const isTyping = $("search").value !== "", isInBox = target === $("search");
  if ((ctrlKey || metaKey) && !altKey) {
    const action = !shiftKey && { s: save, z: isInBox && isTyping ? null : undo }[key.toLowerCase()];
    return action && repeat ? () => {} : action;
  }
  if (key === "Escape") return back;
  if (key === "/" && !isTyping && !isInBox) return startSearch;
  if (!asked.length || altKey || (key.startsWith("Arrow") && target.scale > 1)) return null;
  if (key === "Enter") return repeat ? () => {} : !target.closest("button") && enter;
  return {
    ArrowDown: () => moveMark(1),
    ArrowUp: () => moveMark(-1),
    ...(!isTyping && { ArrowLeft: () => step(-1), ArrowRight: () => step(1) }),
    ...(!isInBox && { "+": () => zoomBy(2), "-": () => zoomBy(0.5) }),
  }[key];
}

function onKey(event) {
  if ($("compare").open || event.isComposing || event.keyCode === 229) return; // Safari ends a composition so.
  const action = actionOf(event), isShortcut = (event.ctrlKey || event.metaKey) && !event.altKey;
  const isText = /^(\S|Dead|Backspace)$/u.test(event.key) && !isShortcut;
  if (action) {
    event.preventDefault();
    action();
  } else if (isText && asked.length) startSearch();
}

$("search").oninput = showOptions;
$("undo").onclick = undo;
$("save").onclick = save;
$("all").onclick = () => show(asked.length ? [] : left);
$("previous").onclick = () => step(-1);
$("next").onclick = () => step(1);
$("zoom").onclick = () => [...$("photos").children].forEach((frame) => frame.zoomOn());
$("clear").onclick = () => {
  answers.give(asked);
  say(`${called(asked)}: cleared`);
  show(asked);
};
$("compare").onsubmit = holdClicks;
window.onbeforeunload = (event) => {
  if (!answers.areKept && answers.history.length && table() !== savedTable) event.preventDefault();
};

for (const key of document.querySelectorAll("[data-with-control]")) {
  key.textContent = (/Mac|iP/.test(navigator.platform) ? "⌘" : "Ctrl+") + key.dataset.withControl;
}

// Nothing may touch the storage before the first frame. Until then, Chromium sometimes gives a local file
// a storage that reads as empty, and that drops what is written without an error.
requestAnimationFrame(() => {
  answers.load();
  window.onstorage = window.onfocus = followOtherTabs;
  document.onkeydown = onKey;
  show(unanswered().slice(0, 1), false); // In a notebook, the focus stays in its cell.
});
